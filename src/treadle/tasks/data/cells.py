"""Tables of text cells, as CSV files and spreadsheets hold them: the header, and compact storage for what follows."""

import itertools
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.errors import UserError
from treadle.tasks.data import limits
from treadle.tasks.data.rows import PlacedRow, Row, column_key, refuse_repeats

SAMPLE_RECORDS = 50  # the header must be among these
BATCH_CHARACTERS = 2**18  # of the cells that are held as Python objects at once


class Record(NamedTuple):
    number: int  # of the line on which it starts, or of the sheet's row
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class CellTable:
    """The cells under a header, by column. It is a `RowStore`."""

    path: Path
    name: str  # "train.csv" or "train.xlsx, sheet May"
    unit: str  # what `numbers` count: "line" or "row"
    cells: pyarrow.Table  # of strings, named by `column_key`
    numbers: np.ndarray  # [rows], where each stands in the file
    delimiter: str = ""  # none in a spreadsheet
    faults: dict[str, dict[int, str]] = field(
        default_factory=dict
    )  # what is wrong with cells, by column and number

    @property
    def column_names(self) -> list[str]:
        return self.cells.column_names

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        rows = []
        for index, values in enumerate(self.cells.slice(start, stop - start).to_pylist(), start):
            row = Row(values)
            row.folder = self.path.parent
            rows.append(PlacedRow(self.place(index), row))
        return rows

    def without(self, rows: Sequence[int]) -> "CellTable":
        if not rows:
            return self
        is_kept = np.ones(len(self), bool)
        is_kept[rows] = False
        return replace(self, cells=self.cells.filter(is_kept), numbers=self.numbers[is_kept])

    def first_fault(self, column: str) -> str | None:
        """The message for the column's first faulty cell, among the rows that are still there."""
        problems = self.faults.get(column, {})
        rows = np.flatnonzero(np.isin(self.numbers, list(problems)))
        if not len(rows):
            return None
        row = int(rows[0])
        cell = self.cells[column][row].as_py()
        return f"{self.place(row)}: '{column}' is {cell[:60]!r}, {problems[self.numbers[row]]}"


def expected_in(names: Iterable[str], expected: Collection[str]) -> set[str]:
    return {column_key(name) for name in names}.intersection(expected)


def find_header(sample: Sequence[Record], expected: Collection[str]) -> Record | None:
    """Pass over titles, which are narrower than the table. One expected word alone may be a cell of data."""
    if not sample:
        return None
    for index, record in enumerate(sample):
        hits = len(expected_in(record.cells, expected))
        if hits > 1 or (
            hits and all(above.filled < max(2, record.filled) for above in sample[:index])
        ):
            return record
    usual = min(2, mode(record.filled for record in reversed(sample)))
    return next(record for record in sample if record.filled >= usual)


def column_names(header: Record, width: int) -> list[str]:
    """A column without a name is called by its position."""
    cells = header.cells + [""] * (width - len(header.cells))
    return [column_key(cell) or f"column_{index + 1}" for index, cell in enumerate(cells)]


def gather_cells(
    path: Path, name: str, unit: str, header: Record, records: Iterable[Record]
) -> CellTable:
    """Store the records under the header, a batch at a time. Short records are filled up with empty cells."""
    refuse_repeats(column_names(header, len(header.cells)), f"{name}, {unit} {header.number}")
    numbers = array("q")
    batches = []
    batch: list[list[str]] = []
    size = 0
    stored_size = 0
    for record in records:
        if record.number <= header.number or record.cells == header.cells:
            continue
        record_size = len(record.cells) + sum(map(len, record.cells))
        if record_size > limits.LARGEST_ROW:
            raise limits.row_too_large(f"{name}, {unit} {record.number}")
        numbers.append(record.number)
        batch.append(record.cells)
        size += record_size
        if size > stored_size + BATCH_CHARACTERS:
            limits.refuse_unless_fitting(
                path, size
            )  # a workbook may repeat one long text in any number of cells
            batches.append(_as_columns(header, batch))
            batch = []
            stored_size = size
    batches.append(_as_columns(header, batch))

    table = pyarrow.concat_tables(batches, promote_options="default")
    named = {column_key(cell) for cell in header.cells}
    columns = {}
    for column_name, column in zip(table.column_names, table.columns, strict=True):
        if column_name in named or not is_blank(column).all():
            columns[column_name] = column.fill_null("") if column.null_count else column
    return CellTable(path, name, unit, pyarrow.table(columns), np.array(numbers))


def _as_columns(header: Record, records: list[list[str]]) -> pyarrow.Table:
    columns = [column[1:] for column in itertools.zip_longest(header.cells, *records, fillvalue="")]
    arrays = [pyarrow.array(column, pyarrow.string()) for column in columns]
    return pyarrow.table(dict(zip(column_names(header, len(columns)), arrays, strict=True)))


def matches(column: pyarrow.ChunkedArray, pattern: str) -> np.ndarray:
    """Which cells are `pattern` as a whole, whatever their letter case and the spaces around them."""
    found = pyarrow.compute.match_substring_regex(
        column, rf"(?i)^[\s\p{{Zs}}]*(?:{pattern})[\s\p{{Zs}}]*$"
    )
    return found.fill_null(False).to_numpy()


def is_blank(column: pyarrow.ChunkedArray) -> np.ndarray:
    return matches(column.fill_null(""), "")


def refuse_faults(table: CellTable) -> None:
    for column in table.column_names:
        fault = table.first_fault(column)
        if fault:
            raise UserError(fault)
