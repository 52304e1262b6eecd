"""A row, and how its column names are matched."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import UserError

# In order of preference. A dot looks inside a column, as verl's layout needs.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query")
ANSWER_COLUMNS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth",
    "solution",
    "target",
    "label",
)
LIST_START = re.compile(r"""\s*\[\s*["'{]""")


def column_key(name: object) -> str:
    """`Ground Truth ` and `ground_truth` name the same column."""
    return _key_of(str(name))


@lru_cache(maxsize=4096)  # every row asks about the same few names
def _key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def unpacked(cell: Any) -> Any:
    """A spreadsheet holds a list of texts or of objects as text, which JSON or Python wrote."""
    if isinstance(cell, str) and LIST_START.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(cell.strip()), list):
                    return value
    return cell


class Row(dict[str, Any]):
    """A dictionary that also finds a column under another letter case or spacing."""

    folder = Path()  # that its paths are relative to

    def find(self, name: str) -> str | None:
        if super().__contains__(name):
            return name
        return next((own for own in self if column_key(own) == column_key(name)), None)

    def __contains__(self, name: Any) -> bool:
        return self.find(name) is not None

    def __missing__(self, name: str) -> Any:
        if (own := self.find(name)) is None:
            raise KeyError(name)
        return self[own]

    def get(self, name: str, default: Any = None) -> Any:
        return default if (own := self.find(name)) is None else self[own]

    def lookup(self, path: str) -> Any:
        """A column's value, or with `column.key` a value inside it. None if absent, which pandas writes as NaN."""
        column, _, rest = path.partition(".")
        if path not in self and isinstance(inner := self.get(column), dict):
            return Row(inner).lookup(rest)
        value = self.get(path)
        return None if isinstance(value, float) and math.isnan(value) else value


class PlacedRow(NamedTuple):
    place: str  # for messages: "train.jsonl, line 3"
    row: Row


def as_row(value: Any, place: str) -> PlacedRow:
    """A bare string is a prompt. The recognised columns get their usual spelling; others keep their own."""
    if isinstance(value, str):
        value = {"prompt": value}
    if not hasattr(value, "keys"):
        raise UserError(
            f"{place}: a row must be an object with named columns, such as "
            f'{{"prompt": "...", "answer": "..."}}, but this is {repr(value)[:60]}.'
        )
    names = [
        key if (key := column_key(name)) in PROMPT_COLUMNS + ANSWER_COLUMNS else str(name)
        for name in value
    ]
    refuse_repeats(names, place)
    return PlacedRow(place, Row(zip(names, value.values(), strict=True)))


def refuse_repeats(names: Iterable[str], place: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise UserError(f"{place}: two columns are called '{name}'. Rename or remove one.")
        seen.add(name)
