"""The command `tune`."""

from typing import Any

import click

import treadle
from treadle.cli.flags import field_option, recipe_options, recipe_settings
from treadle.cli.reports import finished_run
from treadle.cli.subcommand import CommandOutput, TopicOption
from treadle.cli.training import TRAINING_RECIPES, TrainingCommand
from treadle.config.tuning import ControllerSettings, SearchSettings
from treadle.errors import UserError

TOPIC = "The search"


def search_options() -> list[click.Parameter]:
    """Return the flags of the settings that only tuning has."""
    search = TopicOption(
        ["--search", "searched"],
        topic=TOPIC,
        multiple=True,
        metavar="NAME=VALUES",
        help=(
            "What to try for one setting or number: lr=1e-4:1e-2:log, gamma=0.9:0.999 or "
            "n_step=1,3,5. May be repeated. By default each algorithm has a space of its own."
        ),
    )
    fields = SearchSettings.model_fields | ControllerSettings.model_fields
    names = ("trials", "minutes", "prune", "episodes")
    return [search, *(field_option(name, fields[name], topic=TOPIC) for name in names)]


@click.command(cls=TrainingCommand, params=[*search_options(), *recipe_options(TRAINING_RECIPES)])
@click.argument("recipe_or_controller", required=False)
def tune(
    recipe_or_controller: str | None,
    searched: tuple[str, ...],
    assignments: tuple[str, ...],
    **flags: Any,
) -> CommandOutput:
    """Search for a recipe's best settings, or for the best numbers of a controller.

    RECIPE_OR_CONTROLLER is a TOML file of settings, which flags override, or a controller as
    FILE.py:NAME. The winner is then tested against what you gave, on fresh seeds.

    \b
    treadle tune recipe.toml --trials 30
    treadle tune --env CartPole-v1 --search lr=1e-4:1e-2:log
    treadle tune oven.py:PI --env oven.py:Oven --cost-limit 0.001
    """
    settings = recipe_settings(TRAINING_RECIPES, flags, assignments)
    for entry in searched:
        name, equals_sign, values = entry.partition("=")
        if not equals_sign:
            raise UserError(f"--search {entry}: write NAME=VALUES, as in lr=1e-4:1e-2:log.")
        settings.setdefault("search", {})[name.strip().replace("-", "_")] = values
    return finished_run(treadle.tune(recipe_or_controller, **settings))
