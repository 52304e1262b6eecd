"""The commands that use a trained model: `eval`, `serve` and `merge`."""

import json
from pathlib import Path
from typing import Any

import click

import treadle
from treadle.cli.evaluation_report import evaluation_lines
from treadle.cli.flags import field_option, recipe_options, recipe_settings
from treadle.cli.reports import finished_run, show_warnings
from treadle.cli.subcommand import CommandOutput, Subcommand, TopicOption
from treadle.config.recipe import (
    EstimateRecipe,
    EvalRecipe,
    LanguageRecipe,
    PlayRecipe,
    ServeRecipe,
)
from treadle.errors import UserError
from treadle.tasks.data.load import is_file_name

EVALUATION_RECIPES = (EvalRecipe, PlayRecipe, EstimateRecipe)
# The training settings that have a flag in `treadle serve`.
LEARNING_SETTINGS = (
    "out",
    "eval_data",
    "reward",
    "task",
    "prompts_per_step",
    "temperature",
    "lr",
    "lora_rank",
    "kl_coef",
    "staleness",
    "steps",
    "checkpoint_every",
)


def _evaluation_options() -> list[click.Parameter]:
    grid = TopicOption(
        ["--grid", "axes"],
        topic="The episodes",
        help="Play every combination of values, of the environment's arguments or of "
        "observation_noise. Repeat it for each.",
        metavar="NAME=A,B,C",
        multiple=True,
    )
    return [*recipe_options(EVALUATION_RECIPES, without=("model", "against", "grid", "lags")), grid]


def _grid(axes: tuple[str, ...]) -> dict[str, str]:
    grid = {}
    for axis in axes:
        name, equals_sign, values = axis.partition("=")
        if not equals_sign or name in grid:
            raise UserError(f"--grid {axis}: name each axis once, as in --grid mass=30,40,50.")
        grid[name] = values
    return grid


@click.command("eval", cls=Subcommand, params=_evaluation_options())
@click.argument("models", nargs=-1, required=True, metavar="MODEL_OR_RUN...")
def evaluate(
    models: tuple[str, ...], axes: tuple[str, ...], assignments: tuple[str, ...], **flags: Any
) -> CommandOutput:
    """Score a model or a run, with confidence intervals, and show where it is wrong.

    MODEL_OR_RUN is a run folder, a model or adapter folder, a Hub id, or a controller as
    FILE.py:NAME or 'FILE.py:NAME(kp=0.4)'. Several are compared with the first: two language models
    on the same rows, or any number of policies and controllers on the same seeds. With a log as
    --data, policies and controllers are estimated against the controller that made it.
    """
    for later_model in models[1:]:
        if is_file_name(later_model):
            raise UserError(
                f"{later_model} is no model. Name rows with --data, once for each file."
            )
    if axes:
        flags["grid"] = _grid(axes)
    settings = recipe_settings(EVALUATION_RECIPES, flags, assignments)
    named = {"model": models[0] if len(models) == 1 else list(models)}
    result = treadle.evaluate(**(named | settings))
    show_warnings(result.get("warnings", ()))
    return CommandOutput("\n".join(evaluation_lines(result)), result)


def _serve_options() -> list[click.Parameter]:
    options = recipe_options([ServeRecipe], without=("model", "max_calls", "max_tokens"))
    max_tokens = field_option(
        "max_tokens",
        ServeRecipe.model_fields["max_tokens"],
        help_text="The most in a reply. Default: 2048, or more if the model was trained with more.",
    )
    options.append(max_tokens)
    topic = "With --learn, as in `treadle train`; --set reaches the others"
    for name in LEARNING_SETTINGS:
        field = LanguageRecipe.model_fields[name]
        options.append(field_option(name, field, topic=topic, help_text=""))
    return options


@click.command(cls=Subcommand, params=_serve_options())
@click.argument("model_or_run")
def serve(model_or_run: str, assignments: tuple[str, ...], **flags: Any) -> CommandOutput:
    """Serve a model through OpenAI's and Anthropic's APIs, and learn from rewards if asked.

    MODEL_OR_RUN is a run folder, a model or adapter folder, or a Hub id.
    """
    settings = recipe_settings([ServeRecipe, LanguageRecipe], flags, assignments)
    treadle.serve(model_or_run, **settings)
    # Only a server that learns for a set number of steps gets here, and that one has a folder.
    return finished_run(treadle.Run(Path(settings["out"])))


@click.command(cls=Subcommand)
@click.argument("models", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, metavar="DIR", help="A new folder.")
@click.option("--method", default="ram", metavar="METHOD", help="ram (the default) or average.")
@click.option(
    "--base", metavar="MODEL", help="What they were trained from; by default what their runs say."
)
def merge(models: tuple[str, ...], out: Path, method: str, base: str | None) -> CommandOutput:
    """Join models that were trained from one base.

    MODELS are two or more runs, model folders or Hub ids.
    """
    path = treadle.merge(list(models), out, method=method, base=base)
    record = json.loads((path / "merge.json").read_text())
    text = f"Wrote {path}, by {record['method']} on the base {record['base']}"
    return CommandOutput(text, {"path": path} | record)
