"""Parses a table's cells as numbers or as categories."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow

from treadle.control.logs.row_errors import refuse_rows
from treadle.control.logs.tables import TIME_KINDS, LogTable, dtype_kind
from treadle.errors import UserError

TRUTH_VALUES = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux"), 0.0),
}
# With a larger share of outages, a column is probably not the one that was meant.
MOST_OUTAGES = 0.1
BATCH_CELLS = 4096  # so many cells are Python objects at once
OR_REMOVE_IT = "Or remove the row, and end the episode before it."
CONVERSION_ERRORS = (TypeError, ValueError, OverflowError)


def read_numbers(table: LogTable, names: Sequence[str], *, allows_outages: bool) -> np.ndarray:
    """Return these columns side by side, as [rows, numbers]. A cell may hold a list of numbers.

    An *outage* is a cell that is empty or holds a status such as `Bad Input`. If they are allowed
    and few, they become NaN.
    """
    columns = [_read_column(table, name, allows_outages=allows_outages) for name in names]
    return np.concatenate(columns, axis=1)


def read_categories(table: LogTable, name: str) -> tuple[np.ndarray, list[str]]:
    """Return for each row the index of its value, and the column's distinct values as text."""
    cells = table.columns[name]
    index_of_text: dict[str, int] = {}
    indices = np.empty(len(cells), np.int32)
    for row, cell in enumerate(_each_cell(cells)):
        text = str(cell).strip()
        indices[row] = index_of_text.setdefault(text, len(index_of_text))
    return indices, list(index_of_text)


def _read_column(table: LogTable, name: str, *, allows_outages: bool) -> np.ndarray:
    table.refuse_faults(name)
    cells = table.columns[name]
    if dtype_kind(cells) in TIME_KINDS:
        raise UserError(
            f"{table.name}: '{name}' holds times. Leave it out, or convert it to numbers."
        )
    values = _convert_at_once(cells)
    if values is not None:
        return values
    return _convert_cell_by_cell(table, name, allows_outages=allows_outages)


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


def _convert_cell_by_cell(table: LogTable, name: str, *, allows_outages: bool) -> np.ndarray:
    """Read lists, truth values and outages, and name the first cell that is none of those."""
    cells = table.columns[name]
    numbers_by_batch = []
    sizes_by_batch = []
    for batch in _batches(cells):
        parsed = [_parse_cell(cell) for cell in batch]
        numbers_by_batch.append(np.concatenate(parsed))
        sizes_by_batch.append([len(numbers) for numbers in parsed])
    sizes = np.concatenate(sizes_by_batch)  # [rows]: how many numbers each cell holds
    has_numbers = sizes > 0

    is_wrong = ~has_numbers
    if allows_outages and is_wrong.mean() <= MOST_OUTAGES:
        for row in np.flatnonzero(is_wrong).tolist():
            # A cell with a digit in it is a misspelt number, and no outage.
            is_wrong[row] = bool(re.search(r"\d", str(_cell_at(cells, row))))
    refuse_rows(table.place, is_wrong, lambda row: _not_a_number(name, _cell_at(cells, row)))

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


def _not_a_number(name: str, cell: Any) -> str:
    text = str(cell)
    if cell is None or text.strip().lower() in ("", "nan"):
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


def _each_cell(cells: Any) -> Iterator[Any]:
    for batch in _batches(cells):
        yield from batch


def _cell_at(cells: Any, row: int) -> Any:
    if isinstance(cells, pyarrow.ChunkedArray):
        return cells[row].as_py()
    return cells[row]
