"""`serve`."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from treadle.config.files import StrPath, read_recipe
from treadle.config.recipe import ServeRecipe, ServeSettings, is_control
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.domains.language.inputs import model_name
from treadle.domains.language.usage import for_serving, usage_of
from treadle.errors import UserError
from treadle.gateway.server import Endpoint, Gateway
from treadle.launch.conflicts import refuse_a_run_within_a_run
from treadle.lm.model.usage import PROMPT_KEYS, Usage
from treadle.lm.settings import PromptSettings
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import TOKEN_VARIABLE, user_path
from treadle.runtime.signals import StopRequest
from treadle.runtime.tokens import server_token

if TYPE_CHECKING:
    from treadle.launch.training import OnStep

MAX_TOKENS = 2048  # the most that a client may ask for, unless the model was trained with more

Open = Callable[[Endpoint], None]  # puts a desk behind the server's address


def serve(model: StrPath, *, on_step: "OnStep | None" = None, **settings: Any) -> None:
    """Serve a model or a run through OpenAI's and Anthropic's APIs, until Ctrl-C or SIGTERM raises `Interrupted`.

    With `learn` it also takes training's settings, and `on_step`.
    """
    refuse_a_run_within_a_run()
    own = validate(
        ServeSettings,
        {key: settings.pop(key) for key in settings.keys() & ServeSettings.model_fields},
    )
    if own.learn and not settings.get("out"):
        raise UserError("--learn needs a folder for its checkpoints and its log. Pass --out DIR.")
    model_name(os.fspath(model))
    token = server_token(own.host)
    values = {**_limits_of_run(model), **settings, "model": model}
    usage = usage_of(model)
    values.setdefault("max_tokens", max(MAX_TOKENS, usage.max_tokens) if usage else MAX_TOKENS)
    with Terminal() as terminal, closing(Gateway(own.host, own.port)) as gateway:

        def open_endpoint(endpoint: Endpoint) -> None:
            gateway.desks[""] = endpoint._replace(key=token, model=os.fspath(model))
            key = f"the key in {TOKEN_VARIABLE}" if token else "any key"
            terminal.say(
                f"Serving {model} at {gateway.url}/v1, for {key}. Anthropic's clients leave out /v1."
            )

        if own.learn:
            from treadle.launch.serving.live import serve_and_learn

            serve_and_learn(values, usage, own, open_endpoint, terminal, on_step)
        else:
            for key in own.model_fields_set & {"log_traffic", "tolerance"}:
                raise UserError(f"'{key}' applies only with --learn. Without it nothing is logged.")
            recipe = validate(ServeRecipe, values)
            if usage and "max_tokens" in settings:
                usage = usage.model_copy(update={"max_tokens": recipe.max_tokens})
            _serve(recipe, usage, open_endpoint, terminal)


def _limits_of_run(model: StrPath) -> dict[str, Any]:
    """Return the settings that a run brings, but that a model does not carry."""
    folder = RunFolder(user_path(model))
    stored = read_recipe(folder.recipe) if folder.is_run() else {}
    if is_control(stored):
        raise UserError(
            f"{model} is a control run. Use its policy through treadle.load, or treadle export."
        )
    keys = PromptSettings.model_fields.keys() - {*PROMPT_KEYS, "max_tokens", "max_calls"}
    return {key: stored[key] for key in stored.keys() & keys}


def _serve(
    recipe: ServeRecipe, usage: Usage | None, open_endpoint: Open, terminal: Terminal
) -> None:
    terminal.show_activity("loading the model")
    from treadle.domains.language.build import ModelPlan  # slow
    from treadle.lm.engine.requests import Sampling
    from treadle.runtime.weights import Weights
    from treadle.serving.server import Defaults, Server

    policy = ModelPlan(for_serving(recipe, terminal.warn), {}, terminal.warn)
    defaults = Defaults(policy.prompts)
    if usage:
        sampling = Sampling(usage.temperature, usage.top_p, usage.top_k)
        defaults = Defaults(policy.prompts, sampling, usage.max_tokens)
    with ExitStack() as stack:
        loaded = policy.load(0, terminal.warn, stack)
        weights = Weights(policy.hardware.dtype)
        weights.publish(0, {})
        server = Server(loaded.sampler_for_clients(weights), terminal.warn, defaults=defaults)
        stack.enter_context(closing(server))
        stop = stack.enter_context(StopRequest(terminal.show_stopping))
        server.start()
        open_endpoint(Endpoint(None, server.ask))
        terminal.show_activity("serving")
        while True:
            stop.check()
            server.check()
            time.sleep(0.1)
