"""Refuses wrong rows by naming where the first of them is in the user's file."""

from collections.abc import Callable

import numpy as np

from treadle.errors import UserError

# Says where a row is in its source, such as "log.csv, line 12".
Place = Callable[[int], str]


def refuse_rows(place: Place, is_wrong: np.ndarray, problem: str | Callable[[int], str]) -> None:
    """Raise a `UserError` if any row `is_wrong`. `problem` may be a function of the first one."""
    wrong_rows = np.flatnonzero(is_wrong)
    if len(wrong_rows) == 0:
        return
    first = wrong_rows[0]
    if callable(problem):
        problem = problem(first)
    message = f"{place(first)}: {problem}"
    if len(wrong_rows) > 1:
        message += f" ({len(wrong_rows) - 1:,} more like it.)"
    raise UserError(message)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 row" and "1,200 rows"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"
