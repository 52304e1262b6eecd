"""The command `rollout`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

import treadle
from treadle.cli.flags import recipe_options, recipe_settings
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.config.rollouts import RolloutRecipe
from treadle.console.text import count, format_number


@click.command(cls=Subcommand, params=recipe_options([RolloutRecipe]))
@click.argument("source", required=False, metavar="MODEL_RUN_OR_RECIPE")
def rollout(source: str | None, assignments: tuple[str, ...], **flags: Any) -> CommandOutput:
    """Sample and score episodes without training, for sft or for another trainer.

    A run folder or a TOML recipe supplies the model, the rows and the task, and flags override it.
    After a stop or a kill, the same command goes on where that was.

    \b
    treadle rollout recipe.toml --out episodes.jsonl
    treadle train recipe.toml --algorithm sft --data episodes.jsonl
    """
    result = treadle.rollout(source, **recipe_settings([RolloutRecipe], flags, assignments))
    return CommandOutput("\n".join(_summary_lines(result)), result)


def _summary_lines(result: Mapping[str, Any]) -> Iterator[str]:
    rows = count(result["rows"], "row")
    yield f"Wrote {result['path']}: {count(result['episodes'], 'episode')} on {rows}"
    width = max(map(len, result["intervals"]))
    for key in result["intervals"]:
        label = "pass rate" if key == "pass_rate" else key
        yield f"  {label:<{width}}  {_estimate(result, key)}"
    thresholds = " or ".join(f"{threshold:g}" for threshold in result["pass_thresholds"])
    yield (
        f"{result['rows_with_a_pass']:,} of the {rows} have an episode that passed, "
        f"with a reward of at least {thresholds}."
    )
    if result["excluded"]:
        causes = ", ".join(f"{number:,} {cause}" for cause, number in result["excluded"].items())
        yield f"Excluded, and not in these figures: {causes}."
    if result["truncated"]:
        yield f"Cut off at the token limit: {count(result['truncated'], 'episode')}."
    if result["held_out_rows"]:
        yield f"Marked as held out, which sft leaves out: {count(result['held_out_rows'], 'row')}."
    if result["with_masked_secrets"]:
        episodes = count(result["with_masked_secrets"], "episode")
        yield f"Without the tokens of a context whose text has a secret: {episodes}."


def _estimate(result: Mapping[str, Any], key: str) -> str:
    text = format_number(result[key])
    if result["intervals"][key]:
        low, high = result["intervals"][key]
        text += f"  (95%: {format_number(low)} to {format_number(high)})"
    return text
