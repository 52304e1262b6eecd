"""The commands that lead to a trained model: `init`, `check`, `train` and `resume`."""

import shlex
from typing import Any

import click

import treadle
from treadle.cli.flags import field_option, recipe_options, recipe_settings
from treadle.cli.reports import check_lines, finished_run, show_warnings
from treadle.cli.subcommand import CommandOutput, Subcommand, setting_name
from treadle.cli.topics import COMMON_SETTINGS
from treadle.config.recipe import ControlRecipe, LanguageRecipe
from treadle.config.tuning import SearchSettings
from treadle.config.validation import NAMES_IN_SB3, NAMES_IN_TRL, unknown_key
from treadle.console.text import readable_json

TRAINING_RECIPES = (LanguageRecipe, ControlRecipe)


class TrainingCommand(Subcommand):
    """A command that takes training settings, and knows what other libraries call them."""

    def explain_unknown(self, word: str) -> str:
        """Name the setting that stands for a flag of Stable-Baselines3 or TRL."""
        name = setting_name(word)
        if name in NAMES_IN_SB3:
            return unknown_key(ControlRecipe, name)
        if name in NAMES_IN_TRL or name == "min_p":
            return unknown_key(LanguageRecipe, name)
        return super().explain_unknown(word)


@click.command(cls=Subcommand)
@click.argument("example", default="orders")
@click.argument("folder", required=False)
def init(example: str, folder: str | None) -> CommandOutput:
    """Write a working recipe to start from, with its data or environment.

    EXAMPLE is orders (a reward; the default), followup (a task), lookup (a tool), sql (text to
    SQL), locate (search in a repository), checker (solve, run and refine), langchain (an agent of
    another framework), relay, planner, router or game (teams), shapes (images), lander (control),
    oven (a plant with a limit and a PI controller) or dock (control from demonstrations).

    FOLDER is where to write it; by default a folder named after the example.
    """
    recipe = treadle.init(example, folder)
    quoted = shlex.quote(str(recipe))
    text = f"Wrote {recipe}. Next:\n  treadle check {quoted}\n  treadle train {quoted}"
    return CommandOutput(text, {"recipe": recipe})


@click.command(cls=TrainingCommand, params=recipe_options(TRAINING_RECIPES, common=COMMON_SETTINGS))
@click.argument("recipe", required=False)
@click.option(
    "--rows", "shows_rows", is_flag=True, help="Only print each row as it was read, as JSON."
)
def check(
    recipe: str | None, shows_rows: bool, assignments: tuple[str, ...], **flags: Any
) -> CommandOutput:
    """Try the data, the reward and the prompt, or the environment.

    RECIPE is a TOML file of settings, which flags override.
    """
    settings = recipe_settings(TRAINING_RECIPES, flags, assignments)
    if shows_rows:
        return _rows(recipe, settings)
    report = treadle.check(recipe, **settings)
    return CommandOutput("\n".join(check_lines(report)), report)


def _rows(recipe: str | None, settings: dict[str, Any]) -> CommandOutput:
    # This import is slow, and the help should not wait for it.
    from treadle.launch.using import rows_as_read

    rows, warnings = rows_as_read(recipe, settings)
    show_warnings(warnings)
    return CommandOutput("\n".join(readable_json(row) for row in rows), rows)


@click.command(cls=TrainingCommand, params=recipe_options(TRAINING_RECIPES, common=COMMON_SETTINGS))
@click.argument("recipe", required=False)
def train(recipe: str | None, assignments: tuple[str, ...], **flags: Any) -> CommandOutput:
    """Train a language model or a control policy.

    RECIPE is a TOML file of settings, which flags override. Most runs need only the common
    settings, which come first. docs/settings.md in Treadle's repository has every default.

    \b
    treadle train --model NAME --data tickets.csv
    treadle train --env CartPole-v1
    """
    settings = recipe_settings(TRAINING_RECIPES, flags, assignments)
    return finished_run(treadle.train(recipe, **settings))


@click.command(
    cls=TrainingCommand,
    params=[
        *recipe_options(TRAINING_RECIPES, common=COMMON_SETTINGS, without=("out", "resume")),
        *(
            field_option(name, SearchSettings.model_fields[name], topic="For a search")
            for name in ("trials", "minutes", "prune")
        ),
    ],
)
@click.argument("folder")
def resume(folder: str, assignments: tuple[str, ...], **flags: Any) -> CommandOutput:
    """Go on from a run's last checkpoint.

    FOLDER is the run folder, or that of several seeds or of a search; flags override its settings.
    """
    settings = recipe_settings(TRAINING_RECIPES, flags, assignments)
    return finished_run(treadle.resume(folder, **settings))
