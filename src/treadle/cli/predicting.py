"""The commands `predict` and `chat`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

import treadle
from treadle.cli.flags import field_options, recipe_options, recipe_settings
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.config.prediction import FileSettings, LoadRecipe
from treadle.console.tables import aligned
from treadle.console.text import count, excerpt, format_duration
from treadle.domains.language.prediction.tally import UNSURE_BELOW

LABELS_SHOWN = 20
LABEL_WIDTH = 40


@click.command(
    cls=Subcommand,
    params=[
        *field_options(FileSettings),
        *recipe_options([LoadRecipe], without=("model", "max_calls")),
    ],
)
@click.argument("model_or_run")
def predict(model_or_run: str, assignments: tuple[str, ...], **flags: Any) -> CommandOutput:
    """Answer each row of a file, and write the rows again with a prediction and a confidence.

    MODEL_OR_RUN is a run folder, a model or adapter folder, or a Hub id. After a stop or a kill,
    the same command goes on where that was.
    """
    settings = recipe_settings([FileSettings, LoadRecipe], flags, assignments)
    result = treadle.predict(model_or_run, **settings)
    return CommandOutput("\n".join(_prediction_lines(result)), result)


def _prediction_lines(result: Mapping[str, Any]) -> Iterator[str]:
    rows = result["rows"]
    yield f"Wrote {result['path']}: {count(rows, 'row')}, in {format_duration(result['seconds'])}"
    labels = list(result.get("labels", {}).items())
    yield from aligned(
        [excerpt(label, LABEL_WIDTH), f"{number:,}", f"{number / rows:.0%}"]
        for label, number in labels[:LABELS_SHOWN]
    )
    if len(labels) > LABELS_SHOWN:
        yield f"  and {count(len(labels) - LABELS_SHOWN, 'rarer label')}"
    if result.get("unsure"):
        unsure = count(result["unsure"], "row")
        yield f"Worth a look: {unsure} with a confidence below {UNSURE_BELOW}"
    if result["problems"]:
        yield f"Without a whole answer: {count(result['problems'], 'row')}"
        yield f"  The first is {result['first_problem']}."


@click.command(
    cls=Subcommand,
    prints_as_it_goes=True,
    params=recipe_options(
        [LoadRecipe], without=("model", "max_calls", "prompt_column", "image_column")
    ),
)
@click.argument("model_or_run")
def chat(model_or_run: str, assignments: tuple[str, ...], **flags: Any) -> None:
    """Talk with a language model in the terminal.

    MODEL_OR_RUN is a run folder, a model or adapter folder, or a Hub id.
    """
    treadle.chat(model_or_run, **recipe_settings([LoadRecipe], flags, assignments))
