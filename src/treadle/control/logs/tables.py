"""Tables of numbers, from files and from Python."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.control.logs.log import refuse
from treadle.errors import UserError
from treadle.tasks.data.limits import refuse_if_huge
from treadle.tasks.data.load import read_columns, rows_of_file, rows_of_iterable
from treadle.tasks.data.rows import PlacedRow, column_key, refuse_repeats

TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Any]  # sequences of cells, by `column_key`
    place: Callable[[int], str]

    @classmethod
    def of_file(cls, path: Path, encoding: str, expected: Collection[str]) -> "Table":
        """`expected` are column names that mark a line as the header."""
        if path.suffix.lower() == ".parquet":  # logs are long, so these skip the detour through rows
            return cls.of_columns(read_columns(path), str(path))
        return cls.of_rows(rows_of_file(path, encoding, expected), str(path))

    @classmethod
    def of_object(cls, data: Any) -> "Table":
        if isinstance(data, Mapping) or hasattr(data, "iterrows"):
            return cls.of_columns({name: getattr(own, "values", own) for name, own in data.items()}, "data")
        return cls.of_rows(rows_of_iterable(data, "data"), "data")

    @classmethod
    def of_rows(cls, rows: Sequence[PlacedRow], name: str) -> "Table":
        for place, row in rows:
            refuse_if_huge(row, place)
        cells = [dict(_flattened(row)) for _, row in rows]
        names, places = dict.fromkeys(key for own in cells for key in own), [place for place, _ in rows]
        return cls.of_columns({key: [own.get(key) for own in cells] for key in names}, name, places.__getitem__)

    @classmethod
    def of_columns(cls, columns: Mapping[Any, Any], name: str, place: Callable[[int], str] | None = None) -> "Table":
        columns = dict(_flattened(columns))
        refuse_repeats(map(column_key, columns), name)
        lengths = {key: len(own) if hasattr(own, "__len__") else 0 for key, own in columns.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"{name}: the columns must be equally long, and their lengths are {lengths}.")
        if not any(lengths.values()):
            raise UserError(f"{name} has no rows.")
        by_key = {column_key(key): own for key, own in columns.items()}
        return cls(name, by_key, place or (lambda row: f"{name}, row {row + 1}"))

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """These columns side by side, [rows, numbers]. A cell may hold a list."""
        return np.concatenate([self._column(name) for name in names], 1)

    def _column(self, name: str) -> np.ndarray:
        if getattr(getattr(cells := self.columns[name], "dtype", None), "kind", "") in ("m", "M"):
            raise UserError(f"{self.name}: '{name}' holds times. Leave it out, or convert it to numbers.")
        with contextlib.suppress(TypeError, ValueError):
            if (values := np.asarray(cells, float)).size and not np.isnan(values).any():
                return values.reshape(len(values), -1)
        each = [_cell(cell) for cell in cells]
        refuse(self.place, np.array([own is None for own in each]), lambda row: _not_a_number(name, cells[row]))
        sizes = np.array([np.size(own) for own in each])  # type: ignore[arg-type]
        ((usual, _),) = Counter(sizes.tolist()).most_common(1)
        refuse(self.place, sizes != usual, lambda row: f"'{name}' has {sizes[row]} numbers, and elsewhere {usual}.")
        return np.array(each)


def _flattened(row: Mapping[Any, Any], prefix: str = "") -> Any:
    for key, value in row.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def _cell(cell: Any) -> np.ndarray | None:
    """A list may be written as Python, JSON or numpy print it. `(1.5)` is none, but an accountant's negative."""
    if isinstance(cell, str):
        text = cell.strip().lower()
        words = re.findall(r"[^\s,()\[\]]+", text) if re.match(r"\[|\(.*,", text) else [text]
        cell = [TRUTHS.get(word, word) for word in words]
    try:
        values = np.array(cell, float).ravel()
    except (TypeError, ValueError, OverflowError):
        return None
    return values if len(values) and not np.isnan(values).any() else None


def _not_a_number(name: str, cell: Any) -> str:
    if cell is None or str(cell).strip().lower() in ("", "nan"):
        return f"'{name}' is missing. Fill it in, or remove the row and end the episode before it."
    has_comma = re.fullmatch(r"\s*-?\d+,\d+([eE].\d+)?\s*", str(cell))
    remedy = "Save the table with decimal points." if has_comma else "Write a number, or a list such as [0.5, 1]."
    return f"'{name}' is {str(cell)[:60]!r}. {remedy}"
