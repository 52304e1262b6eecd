"""The setting `only_rows`: conditions such as `mode=auto`, which the rows that are used meet."""

import operator
import re
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.control.logs.columns import named_column
from treadle.control.logs.numbers import parse_numbers, read_categories
from treadle.control.logs.tables import LogTable
from treadle.errors import UserError
from treadle.tasks.data.rows import column_key

CONDITION = re.compile(r"(?P<column>.+?)\s*(?P<sign>!=|<=|>=|==?|<|>)\s*(?P<value>.*)")
QUALITY_NAME = re.compile(r"(^|[_./])(quality|qualitycode|validity)$")
MOST_QUALITIES = 8  # distinct codes. A column with more is a measurement
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def unmet_conditions(table: LogTable, conditions: Sequence[str]) -> np.ndarray:
    """Return for each row why it is left out, or "" if it meets all the conditions."""
    reasons = np.full(len(table), "", object)
    for condition in conditions:
        if condition in table.met_conditions:
            continue
        is_new = ~_meets(table, condition) & (reasons == "")
        reasons[is_new] = f"only_rows asks for {condition}"
    return reasons


def unchecked_quality_notices(table: LogTable, conditions: Sequence[str]) -> Iterator[str]:
    """Yield a notice if a column of qualities has several values, and no condition reads any."""
    if any(QUALITY_NAME.search(column_key(column_of(text))) for text in conditions):
        return
    for column in filter(QUALITY_NAME.search, table.columns):
        indices, texts = read_categories(table, column)
        if 1 < len(texts) <= MOST_QUALITIES:
            heading = table.heading(column)
            usual = texts[np.bincount(indices).argmax()]
            yield (
                f"In {table.name}, '{heading}' is not always {usual!r}. If the others mark bad "
                f'readings, leave those out: --only-rows "{heading}={usual}"'
            )
            return


def column_of(condition: str) -> str:
    """Return the name of the column that a condition is about."""
    return _parts_of(condition)["column"]


def _parts_of(condition: str) -> re.Match[str]:
    parts = CONDITION.fullmatch(condition.strip())
    if not parts:
        raise UserError(
            f"only_rows: '{condition}' is no condition. "
            "Write it as mode=auto, mode=auto|cascade, mode!=off or flow>10."
        )
    return parts


def _meets(table: LogTable, condition: str) -> np.ndarray:
    parts = _parts_of(condition)
    column = named_column(list(table.columns), parts["column"], "only_rows", table.name)
    table.refuse_faults(column)
    sign = parts["sign"]
    if sign in COMPARISONS:
        limit = _as_number(parts["value"])
        if np.isnan(limit):
            raise UserError(f"only_rows: in '{condition}', {sign} must be followed by a number.")
        # A cell that is no number is NaN, which meets no comparison.
        return COMPARISONS[sign](parse_numbers(table, column)[:, 0], limit)

    indices, texts = read_categories(table, column)
    choices = parts["value"].split("|")
    is_chosen = np.array([any(_is_same(text, choice) for choice in choices) for text in texts])
    if sign == "!=":
        return ~is_chosen[indices]
    return is_chosen[indices]


def _is_same(text: str, choice: str) -> bool:
    """Compare without regard to letter case, and take `192.0` for `192`."""
    return text.casefold() == choice.strip().casefold() or _as_number(text) == _as_number(choice)


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
