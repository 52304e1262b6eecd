"""Finds, before training, the rows that a built-in reward could not score."""

from collections.abc import Iterable
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.examples import Example

MAX_ROWS_SHOWN = 5


def check_math_answers(options: dict[str, Any], examples: Iterable[Example]) -> None:
    """Raise UserError if the `math` reward, with these options, cannot read some row's answer."""
    # This needs an optional package.
    from treadle.tasks.rewards.mathematics.grading import read_references

    if options.get("skip_unreadable") or "answer" in options:
        return
    problems = []
    for example in examples:
        try:
            read_references(example.reference)
        except ValueError as error:
            problems.append(f"{example.place}: {error}.")
    if not problems:
        return

    lines = problems[:MAX_ROWS_SHOWN]
    if len(problems) > MAX_ROWS_SHOWN:
        lines.append(f"There are {len(problems) - MAX_ROWS_SHOWN:,} more such rows.")
    lines.append(
        "The reward math must understand all of an answer. Write it as a number or a formula, "
        "or mark it with \\boxed{}. To leave such rows unscored, pass "
        "--set reward_options.math.skip_unreadable=true."
    )
    raise UserError("\n".join(lines))
