"""The setting `only_rows`: conditions such as `mode=auto`, which the rows that are used meet."""

import operator
import re
from collections.abc import Sequence

import numpy as np

from treadle.control.logs.columns import named_column
from treadle.control.logs.numbers import parse_numbers, read_categories
from treadle.control.logs.tables import LogTable
from treadle.errors import UserError

CONDITION = re.compile(r"(?P<column>.+?)\s*(?P<sign>!=|<=|>=|==?|<|>)\s*(?P<value>.*)")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def unmet_conditions(table: LogTable, conditions: Sequence[str]) -> np.ndarray:
    """Return for each row why it is left out, or "" if it meets all the conditions."""
    reasons = np.full(len(table), "", object)
    for condition in conditions:
        is_new = ~_meets(table, condition) & (reasons == "")
        reasons[is_new] = f"only_rows asks for {condition}"
    return reasons


def _meets(table: LogTable, condition: str) -> np.ndarray:
    parts = CONDITION.fullmatch(condition.strip())
    if not parts:
        raise UserError(
            f"only_rows: '{condition}' is no condition. "
            "Write it as mode=auto, mode=auto|cascade, mode!=off or flow>10."
        )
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
