"""The public function `serve`.

The modules that load a model import torch, which is slow. They are imported after the settings
have been checked and the port has been taken.
"""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath
from treadle.config.recipe import ServeRecipe, ServeSettings
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.domains.language.model_names import model_name
from treadle.domains.language.usage import for_serving, limits_of_run, usage_of
from treadle.gateway.server import Endpoint, Gateway
from treadle.launch.first_checks import refuse_a_run_within_a_run
from treadle.launch.single_run import OnStep
from treadle.lm.model.usage import Usage
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import TOKEN_VARIABLE, omit, pick
from treadle.runtime.system.signals import StopRequest

# The most tokens that a client may ask for, unless the model was trained with more.
MAX_TOKENS = 2048


def serve(model: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> None:
    """Serve a model or a run through OpenAI's and Anthropic's APIs.

    It goes on until Ctrl-C or SIGTERM raises `Interrupted`. With `learn` it also takes training's
    settings, and `on_step`.
    """
    refuse_a_run_within_a_run()
    serve_settings = validate(ServeSettings, pick(settings, ServeSettings.model_fields))
    refuse_conflicts(settings | {"learn": serve_settings.learn}, Scope.SERVING)
    # This refuses a model whose folder does not exist.
    model_name(os.fspath(model))
    token = server_token(serve_settings.host)

    values = limits_of_run(model) | omit(settings, ServeSettings.model_fields) | {"model": model}
    usage = usage_of(model)
    trained_tokens = usage.max_tokens if usage else 0
    values.setdefault("max_tokens", max(MAX_TOKENS, trained_tokens))

    with (
        Terminal() as terminal,
        closing(Gateway(serve_settings.host, serve_settings.port)) as gateway,
    ):

        def open_endpoint(endpoint: Endpoint) -> None:
            gateway.endpoints[""] = replace(endpoint, key=token, model=os.fspath(model))
            key = f"the key in {TOKEN_VARIABLE}" if token else "any key"
            terminal.say(
                f"Serving {model} at {gateway.url}/v1, for {key}. "
                "Anthropic's clients leave out /v1."
            )

        if serve_settings.learn:
            from treadle.launch.serving.live import serve_and_learn

            serve_and_learn(values, usage, serve_settings, open_endpoint, terminal, on_step)
            return

        recipe = validate(ServeRecipe, values)
        if usage and "max_tokens" in settings:
            usage = usage.model_copy(update={"max_tokens": recipe.max_tokens})
        _serve(recipe, usage, open_endpoint, terminal)


def _serve(
    recipe: ServeRecipe,
    usage: Usage | None,
    open_endpoint: Callable[[Endpoint], None],
    terminal: Terminal,
) -> None:
    """Load the model, and answer clients with it until the command is stopped."""
    terminal.show_activity("loading the model")
    from treadle.domains.language.build import ModelPlan, RunSetup
    from treadle.lm.engine.requests import Sampling
    from treadle.runtime.system.machine import ProcessRole
    from treadle.runtime.weights import Weights
    from treadle.serving.server import Defaults, Server

    plan = ModelPlan(for_serving(recipe, terminal.warn), {}, terminal.warn)
    defaults = Defaults(plan.prompt_settings)
    if usage:
        sampling = Sampling(usage.temperature, usage.top_p, usage.top_k)
        defaults = Defaults(plan.prompt_settings, sampling, usage.max_tokens, usage.prompt_template)

    with ExitStack() as stack:
        loaded = plan.load(ProcessRole(), RunSetup(), terminal.warn, stack)
        terminal.say(loaded.info.describe_compute_paths())
        weights = Weights.as_loaded(loaded.dtype)
        server = Server(loaded.build_sampler_for_clients(weights), terminal.warn, defaults=defaults)
        stack.enter_context(closing(server))
        stop_request = stack.enter_context(StopRequest(terminal.show_stopping))
        server.start()
        open_endpoint(Endpoint(None, server.ask))
        terminal.show_activity("serving")
        while True:
            stop_request.check()
            server.check()
            time.sleep(0.1)
