"""Parses a table's cells as numbers or as categories."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow

from treadle.control.logs.row_errors import refuse_rows
from treadle.control.logs.sentinels import find_sentinels
from treadle.control.logs.tables import TIME_KINDS, LogTable, dtype_kind
from treadle.errors import UserError

TRUTH_VALUES = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux"), 0.0),
}
# A historian writes these for a switch or a valve. Among numbers they are statuses instead.
STATE_VALUES = {
    **dict.fromkeys(("on", "open", "running", "active"), 1.0),
    **dict.fromkeys(("off", "closed", "stopped", "inactive"), 0.0),
}
# This matches `Bad`, `I/O Timeout`, `[-11059] No Good Data`, `#DIV/0!` and `1.#QNAN`, and no
# misspelt number such as `5.0.0` or `12 bar`.
STATUS = re.compile(r"\D*|.*#.*|(?![-+]?[.,]?\d).*[^\W\d_]{3}.*", re.DOTALL)
BATCH_CELLS = 4096  # so many cells are Python objects at once
OR_REMOVE_IT = "Or remove the row, and end the episode before it."
SENTINEL = ", which is taken for a missing value"
CONVERSION_ERRORS = (TypeError, ValueError, OverflowError)


class ColumnReader:
    """Reads a table's columns, each at most once, and checks the rows that are wanted.

    A *bad cell* is empty, or holds a status such as `Bad Input`. If they are allowed, they become
    NaN. So does whatever is no number in an unwanted row. With `drops_sentinels`, a number such as
    -9999 among far smaller ones is a bad cell too.
    """

    def __init__(
        self,
        table: LogTable,
        is_wanted: np.ndarray,
        *,
        allows_bad_cells: bool,
        drops_sentinels: bool = False,
    ) -> None:
        self.table = table
        self.is_wanted = is_wanted  # [rows]
        self._allows_bad_cells = allows_bad_cells
        self._drops_sentinels = drops_sentinels
        self._numbers: dict[str, np.ndarray] = {}
        self._texts: dict[str, list[str] | None] = {}

    def numbers(self, name: str, *, is_reading: bool = True) -> np.ndarray:
        """Return a column as [rows, numbers]. A cell may hold a list of numbers.

        Only a reading has sentinels. A reward of -9999 may well be meant.
        """
        if name not in self._numbers:
            values = parse_numbers(self.table, name)
            self._refuse_wrong_cells(name, np.isnan(values[:, 0]) & self.is_wanted)
            if self._drops_sentinels and is_reading and values.shape[1] == 1:
                values = np.where(find_sentinels(values[:, 0])[:, None], np.nan, values)
            self._numbers[name] = values
        return self._numbers[name]

    def texts(self, name: str) -> list[str] | None:
        """Return the cells of a column that has no number in it, and otherwise None."""
        if name not in self._texts:
            cells = self.table.columns[name]
            self._texts[name] = None
            if dtype_kind(cells) in TIME_KINDS or not _is_numeric(self.table, name):
                self._texts[name] = [str(cell).strip() for cell in each_cell(cells)]
        return self._texts[name]

    def bad_cells(self) -> np.ndarray:
        """Describe each row's first bad cell in the columns read so far, or give "" for none."""
        descriptions = np.full(len(self.table), "", object)
        for name, values in self._numbers.items():
            is_new = np.isnan(values[:, 0]) & self.is_wanted & (descriptions == "")
            for row in np.flatnonzero(is_new).tolist():
                descriptions[row] = self.describe_cell(name, row)
        return descriptions

    def describe_cell(self, name: str, row: int) -> str:
        """Return what a bad cell holds, as in "'Flow' is 'Bad Input'"."""
        cell = _cell_at(self.table.columns[name], row)
        content = "empty" if _is_empty(cell) else repr(str(cell).strip()[:60])
        if len(_parse_cell(cell)) > 0:
            content += SENTINEL
        return f"'{self.table.heading(name)}' is {content}"

    def _refuse_wrong_cells(self, name: str, is_no_number: np.ndarray) -> None:
        cells = self.table.columns[name]
        place = self.table.place
        is_wrong = is_no_number.copy()
        if self._allows_bad_cells:
            for row in np.flatnonzero(is_no_number).tolist():
                is_wrong[row] = not STATUS.fullmatch(str(_cell_at(cells, row)).strip())
        refuse_rows(place, is_wrong, lambda row: _not_a_number(name, _cell_at(cells, row)))


def read_categories(table: LogTable, name: str) -> tuple[np.ndarray, list[str]]:
    """Return for each row the index of its value, and the column's distinct values as text."""
    cells = table.columns[name]
    index_of_text: dict[str, int] = {}
    indices = np.empty(len(cells), np.int32)
    for row, cell in enumerate(each_cell(cells)):
        text = str(cell).strip()
        indices[row] = index_of_text.setdefault(text, len(index_of_text))
    return indices, list(index_of_text)


def parse_numbers(table: LogTable, name: str) -> np.ndarray:
    """Return a column as [rows, numbers], with NaN for each cell that holds anything else."""
    table.refuse_faults(name)
    cells = table.columns[name]
    if dtype_kind(cells) in TIME_KINDS:
        raise UserError(
            f"{table.name}: '{name}' holds times. Leave it out, or convert it to numbers."
        )
    values = _convert_at_once(cells)
    if values is not None:
        return values
    if _has_a_number(cells):
        return _convert_cell_by_cell(table, name)
    if _is_numeric(table, name):
        return np.full((len(cells), 1), np.nan)
    states = [STATE_VALUES.get(str(cell).strip().lower(), np.nan) for cell in each_cell(cells)]
    return np.array(states)[:, None]


def as_one_log(tables: Sequence[LogTable]) -> list[LogTable]:
    """Let each table know which columns have numbers in any of them.

    A sensor that says `Off` for a whole file is then neither a switch nor text.
    """
    all_columns = [table.columns for table in tables]

    @cache
    def has_numbers(name: str) -> bool:
        return any(_has_a_number(columns[name]) for columns in all_columns if name in columns)

    return [replace(table, has_numbers_in_log=has_numbers) for table in tables]


def _is_numeric(table: LogTable, name: str) -> bool:
    if table.has_numbers_in_log:
        return table.has_numbers_in_log(name)
    return _has_a_number(table.columns[name])


def _has_a_number(cells: Any) -> bool:
    return any(len(_parse_cell(cell)) > 0 for cell in each_cell(cells))


def _convert_at_once(cells: Any) -> np.ndarray | None:
    """Return a column of plain numbers as [rows, numbers], or None if it holds anything else."""
    try:
        if isinstance(cells, pyarrow.ChunkedArray):
            values = cells.cast(pyarrow.float64()).to_numpy()
        else:
            values = np.asarray(cells, float)
        if values.size == 0 or np.isnan(values).any():
            return None
        return values.reshape(len(values), -1)
    except CONVERSION_ERRORS:
        return None


def _convert_cell_by_cell(table: LogTable, name: str) -> np.ndarray:
    """Read lists and truth values too."""
    cells = table.columns[name]
    numbers_by_batch = []
    sizes_by_batch = []
    for batch in _batches(cells):
        parsed = [_parse_cell(cell) for cell in batch]
        numbers_by_batch.append(np.concatenate(parsed))
        sizes_by_batch.append([len(numbers) for numbers in parsed])
    sizes = np.concatenate(sizes_by_batch)  # [rows]: how many numbers each cell holds
    has_numbers = sizes > 0

    usual_size = np.bincount(sizes[has_numbers]).argmax()
    refuse_rows(
        table.place,
        has_numbers & (sizes != usual_size),
        lambda row: f"'{name}' has {sizes[row]} numbers, and elsewhere {usual_size}.",
    )
    values = np.full((len(sizes), usual_size), np.nan)
    values[has_numbers] = np.concatenate(numbers_by_batch).reshape(-1, usual_size)
    return values


def _parse_cell(cell: Any) -> np.ndarray:
    """Return a cell's numbers, or an empty array if it holds anything else."""
    if isinstance(cell, str):
        cell = [TRUTH_VALUES.get(word, word) for word in _words(cell)]
    try:
        numbers = np.array(cell, float).ravel()
    except CONVERSION_ERRORS:
        return np.zeros(0)
    if np.isnan(numbers).any():
        return np.zeros(0)
    return numbers


def _words(cell: str) -> list[str]:
    """Split a list as Python, JSON or numpy print it. Any other text is one word."""
    text = cell.strip().lower()
    # Round brackets need a comma, because `(1.5)` is an accountant's negative number.
    is_list = re.match(r"\[|\(.*,", text)
    if is_list:
        return re.findall(r"[^\s,()\[\]]+", text)
    return [text]


def _is_empty(cell: Any) -> bool:
    return cell is None or str(cell).strip().lower() in ("", "nan", "<na>")


def _not_a_number(name: str, cell: Any) -> str:
    text = str(cell)
    if _is_empty(cell):
        return f"'{name}' is missing. Fill it in. {OR_REMOVE_IT}"
    has_decimal_comma = re.fullmatch(r"\s*-?\d+,\d+([eE].\d+)?\s*", text)
    if has_decimal_comma:
        remedy = "Save the table with decimal points."
    else:
        remedy = "Write a number, or a list such as [0.5, 1]."
    return f"'{name}' is {text[:60]!r}. {remedy} {OR_REMOVE_IT}"


def _batches(cells: Any) -> Iterator[list[Any]]:
    for start in range(0, len(cells), BATCH_CELLS):
        batch = cells[start : start + BATCH_CELLS]
        if isinstance(batch, pyarrow.ChunkedArray):
            yield batch.to_pylist()
        else:
            yield list(batch)


def each_cell(cells: Any) -> Iterator[Any]:
    """Yield a column's cells as Python objects."""
    for batch in _batches(cells):
        yield from batch


def _cell_at(cells: Any, row: int) -> Any:
    if isinstance(cells, pyarrow.ChunkedArray):
        return cells[row].as_py()
    return cells[row]
