"""Defines a row, and how the names of its columns are matched."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from treadle.errors import UserError
from treadle.tasks.data.answers import PARSE_ERRORS

# Both are in order of preference. A dot looks inside a column, as verl's layout needs.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query")
ANSWER_COLUMNS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth",
    "solution",
    "target",
    "label",
)
RECOGNISED_COLUMNS = frozenset(PROMPT_COLUMNS + ANSWER_COLUMNS)
# How a list of texts or of objects begins: `["`, `['` or `[{`.
LIST_START = re.compile(r"""\s*\[\s*["'{]""")


def column_key(name: object) -> str:
    """Return the form in which names are compared: `Ground Truth ` becomes `ground_truth`."""
    return _normalise_name(str(name))


# Every row asks about the same few names.
@lru_cache(maxsize=4096)
def _normalise_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Row(dict[str, Any]):
    """A dictionary that also finds a column under another letter case or spacing."""

    # The row's paths are relative to this folder.
    folder = Path()
    # How a table's header spells the columns, which a row has under their keys.
    headings: Mapping[str, str] = MappingProxyType({})

    def as_written(self) -> dict[str, Any]:
        """Return the cells under the names that their file gives them."""
        return {self.headings.get(column, column): value for column, value in self.items()}

    def find(self, name: str) -> str | None:
        """Return the column's name as this row spells it, or None if there is no such column."""
        if super().__contains__(name):
            return name
        key = column_key(name)
        for column in self:
            if column_key(column) == key:
                return column
        return None

    def __contains__(self, name: Any) -> bool:
        return self.find(name) is not None

    def __missing__(self, name: str) -> Any:
        column = self.find(name)
        if column is None:
            raise KeyError(name)
        return self[column]

    def get(self, name: str, default: Any = None) -> Any:
        """Return the column's value, or the default if there is no such column."""
        column = self.find(name)
        if column is None:
            return default
        return self[column]

    def lookup(self, path: str) -> Any:
        """Return a column's value or, for `column.key`, a value inside it. None means absent."""
        if path not in self:
            column, _, rest = path.partition(".")
            inner = self.get(column)
            if isinstance(inner, dict):
                return Row(inner).lookup(rest)
            return None
        value = self[path]
        # pandas writes an absent value as NaN.
        if isinstance(value, float) and math.isnan(value):
            return None
        return value


class PlacedRow(NamedTuple):
    """A row, with its place as messages name it: "train.jsonl, line 3"."""

    place: str
    row: Row


class Cell(NamedTuple):
    """One value of a row, with the name of its column."""

    column: str
    value: Any


NO_CELL = Cell(column="", value=None)


def as_row(value: Any, place: str) -> PlacedRow:
    """Make a row of a mapping, or of a bare string, which is a prompt.

    The recognised columns get their usual spelling, and the others keep theirs.
    """
    if isinstance(value, str):
        value = {"prompt": value}
    if not hasattr(value, "keys"):
        raise UserError(
            f"{place}: a row must be an object with named columns, such as "
            f'{{"prompt": "...", "answer": "..."}}, but this is {value!r:.60}.'
        )
    names = []
    for name in value:
        key = column_key(name)
        names.append(key if key in RECOGNISED_COLUMNS else str(name))
    refuse_repeats(names, place)
    return PlacedRow(place, Row(zip(names, value.values(), strict=True)))


def number_rows(values: Iterable[Any], name: str) -> Iterator[PlacedRow]:
    """Make a row of each value, with the places "NAME, row 1", "NAME, row 2" and so on."""
    for number, value in enumerate(values, 1):
        yield as_row(value, f"{name}, row {number}")


def refuse_repeats(names: Iterable[str], place: str) -> None:
    """Refuse two columns with the same name."""
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise UserError(f"{place}: two columns are called '{name}'. Rename or remove one.")
        seen.add(name)


def is_empty(value: Any) -> bool:
    """Return whether a value is None or the empty string. Zero and an empty list are values."""
    return value is None or (isinstance(value, str) and not value)


def first_filled(row: Row, columns: Sequence[str]) -> Cell:
    """Return the first of these cells that has a value, or else the first with an empty string."""
    fallback = NO_CELL
    for column in columns:
        value = row.lookup(column)
        if not is_empty(value):
            return Cell(column, value)
        if value is not None and fallback is NO_CELL:
            fallback = Cell(column, value)
    return fallback


def parse_list_cell(cell: Any) -> Any:
    """Return the list of texts or objects that a cell spells in JSON or Python, or else the cell.

    A spreadsheet can hold a list only as text.
    """
    if not (isinstance(cell, str) and LIST_START.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell.strip())
        except PARSE_ERRORS:
            continue
        if isinstance(value, list):
            return value
    return cell
