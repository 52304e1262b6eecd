"""Starts `treadle serve --learn`, which is a run of the domain in `domains/language/live.py`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from treadle.config.recipe import LanguageRecipe, ServeSettings
from treadle.config.validation import validate
from treadle.console.terminal import ENDLESS, Terminal
from treadle.domains.language.inputs import checked_inputs, row_sets
from treadle.domains.language.live import LiveDomain
from treadle.domains.language.usage import for_training
from treadle.errors import Interrupted
from treadle.gateway.server import Endpoint
from treadle.launch.first_checks import check_run_settings
from treadle.launch.running import run_domain
from treadle.launch.single_run import OnStep
from treadle.lm.model.pins import pinning_models
from treadle.lm.model.usage import Usage
from treadle.lm.settings import MIN_TEMPERATURE
from treadle.provenance.run_folder import choose_folder
from treadle.runtime.groups import TRAIN

# Rewards come when clients send them, so the run has no end, and waits for as long as it takes.
DEFAULTS = {
    "steps": ENDLESS,
    # Live traffic has no groups to widen, and no answers to imitate.
    "algorithm": "grpo",
    "prompts_per_step": 16,
    "staleness": 8,
    "checkpoint_every": 1,
    "group_timeout": 1e9,
}


def serve_and_learn(
    values: Mapping[str, Any],
    usage: Usage | None,
    serve_settings: ServeSettings,
    open_endpoint: Callable[[Endpoint], None],
    terminal: Terminal,
    on_step: OnStep | None,
) -> None:
    """Serve a model, and train it on the replies that clients reward."""
    recipe = _live_recipe(values, usage, serve_settings)
    folder = choose_folder(recipe)
    check_run_settings(recipe)
    recipe = for_training(recipe, folder, terminal.warn)
    if recipe.eval_data is None:
        terminal.warn(
            "Without --eval-data every new version is served, however bad the rewards have made it."
        )

    held_out = [rows for rows in row_sets(recipe) if rows.split != TRAIN]
    with ExitStack() as stack:
        stack.enter_context(pinning_models(folder.model_revisions()))
        examples, code = stack.enter_context(checked_inputs(recipe, held_out))
        for notice in examples.notices:
            terminal.warn(notice)
        domain = LiveDomain(
            recipe,
            examples,
            code,
            terminal.warn,
            stack,
            serve_settings=serve_settings,
            folder=folder,
            open_endpoint=open_endpoint,
        )
        try:
            run_domain(domain, folder, terminal, on_step)
        except Interrupted:
            terminal.say(
                f"Saved step {folder.steps_saved()} and {folder.model}. "
                "The same command goes on from there."
            )
            raise


def _live_recipe(
    given: Mapping[str, Any], usage: Usage | None, serve_settings: ServeSettings
) -> LanguageRecipe:
    values: dict[str, Any] = dict(DEFAULTS)
    # A greedy model's temperature is not taken over, since nothing is learned from greedy replies.
    if usage and usage.temperature >= MIN_TEMPERATURE:
        values["temperature"] = usage.temperature
    if usage and usage.prompt_template and not (given.get("prompt_column") or given.get("task")):
        values["prompt_template"] = usage.prompt_template
    values |= given
    if not serve_settings.log_traffic:
        values["keep_episodes"] = 0
    values["resume"] = True
    return validate(LanguageRecipe, values)
