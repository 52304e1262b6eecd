"""Finds the header among the text cells of a CSV file or a sheet, and stores the rest compactly."""

import itertools
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.errors import UserError
from treadle.tasks.data import limits
from treadle.tasks.data.rows import PlacedRow, Row, column_key, refuse_repeats

# The header must be among this many records at the top.
SAMPLE_RECORDS = 50
# At most about this many characters of cells are held as Python objects at once.
BATCH_CHARACTERS = 2**18
# Any white space, a no-break space included, in the syntax of Arrow's regular expressions.
SPACES = r"[\s\p{Zs}]*"


class Record(NamedTuple):
    """One row's cells, with the number of the line on which it starts, or of the sheet's row."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def size(self) -> int:
        """The number of characters, with one for each cell's delimiter."""
        return len(self.cells) + sum(map(len, self.cells))


class SheetValue(NamedTuple):
    """A spreadsheet's number, date or truth value, with the format in which it is shown."""

    value: Any
    number_format: str


@dataclass(frozen=True)
class CellTable:
    """The cells under a header, by column. It is a `RowStore`.

    Attributes:
        path: The file.
        name: What messages call the table: "train.csv" or "train.xlsx, sheet May".
        unit: What `numbers` count: "line" or "row".
        cells: Columns of strings, named by `column_key`.
        numbers: Where each row stands in the file, [rows].
        delimiter: That of a CSV file. It is empty for a spreadsheet.
        faults: What is wrong with cells, by their column and then their row's number.
        values: If asked for, a sheet's cells that are not text, by column and row's number.
        headings: The columns' names as the file spells them, by their keys.
        left_out: The numbers of the titles above the header, and of its repetitions.
    """

    path: Path
    name: str
    unit: str
    cells: pyarrow.Table
    numbers: np.ndarray
    delimiter: str = ""
    faults: dict[str, dict[int, str]] = field(default_factory=dict)
    values: dict[str, dict[int, SheetValue]] = field(default_factory=dict)
    headings: dict[str, str] = field(default_factory=dict)
    left_out: list[int] = field(default_factory=list)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, in the file's order."""
        return self.cells.column_names

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        """Return where the row at this index stands, for messages: "train.csv, line 3"."""
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Build the rows from `start` up to `stop`."""
        records = self.cells.slice(start, stop - start).to_pylist()
        rows = []
        for index, values in enumerate(records, start):
            row = Row(values)
            row.folder = self.path.parent
            row.headings = self.headings
            rows.append(PlacedRow(self.place(index), row))
        return rows

    def without(self, rows: Sequence[int]) -> "CellTable":
        """Return the table without the rows at these indices."""
        if not rows:
            return self
        is_kept = np.ones(len(self), bool)
        is_kept[rows] = False
        return replace(self, cells=self.cells.filter(is_kept), numbers=self.numbers[is_kept])

    def first_fault(self, column: str) -> str | None:
        """Return the message for the column's first faulty cell, among the rows that are left."""
        problems = self.faults.get(column, {})
        faulty_rows = np.flatnonzero(np.isin(self.numbers, list(problems)))
        if len(faulty_rows) == 0:
            return None
        row = int(faulty_rows[0])
        cell = self.cells[column][row].as_py()
        problem = problems[self.numbers[row]]
        return f"{self.place(row)}: '{column}' is {cell[:60]!r}, {problem}"

    def refuse_faults(self) -> None:
        """Refuse the table if any of its columns has a faulty cell."""
        for column in self.column_names:
            fault = self.first_fault(column)
            if fault:
                raise UserError(fault)


def expected_in(names: Iterable[str], expected: Collection[str]) -> set[str]:
    """Return the expected column names that are among these."""
    return set(map(column_key, names)).intersection(expected)


def find_header(sample: Sequence[Record], expected: Collection[str]) -> Record | None:
    """Return the header among a table's first records, or None if there are no records.

    Titles may stand above it. They are told apart by being narrower than the table.
    """
    if not sample:
        return None
    for index, record in enumerate(sample):
        expected_count = len(expected_in(record.cells, expected))
        if expected_count > 1:
            return record
        if expected_count == 1:
            # One expected word alone may be a cell of data, unless only titles stand above it.
            width = max(2, record.filled)
            if all(above.filled < width for above in sample[:index]):
                return record
    # No name is familiar, so the first record that is no title is taken. Among widths that are
    # equally common, those further down count.
    usual_width = mode(record.filled for record in reversed(sample))
    return next(record for record in sample if record.filled >= min(2, usual_width))


def column_names(header: Record, width: int) -> list[str]:
    """Return the names of at least `width` columns. An unnamed one is called by its position."""
    cells = header.cells + [""] * (width - len(header.cells))
    return [column_key(cell) or f"column_{number}" for number, cell in enumerate(cells, 1)]


def headings_by_key(header: Record) -> dict[str, str]:
    """Return the header's names as they are spelt, by their keys."""
    return {column_key(cell): cell for cell in header.cells if cell.strip()}


def records_under(
    header: Record, records: Iterable[Record], place: str, left_out: list[int]
) -> Iterator[Record]:
    """Yield the records that are rows, and add the numbers of any others to `left_out`.

    `place` and a record's number say where that stands.
    """
    refuse_repeats(column_names(header, len(header.cells)), f"{place} {header.number}")
    for record in records:
        # A header may be repeated further down, as where files were joined.
        if record.number <= header.number or record.cells == header.cells:
            if record.number != header.number:
                left_out.append(record.number)
            continue
        if record.size > limits.LARGEST_ROW:
            raise limits.row_too_large(f"{place} {record.number}")
        yield record


def gather_cells(
    path: Path, name: str, unit: str, header: Record, records: Iterable[Record]
) -> CellTable:
    """Store the records under the header, a batch at a time. Short ones get empty cells."""
    numbers = array("q")
    batches = []
    batch: list[list[str]] = []
    total_size = 0
    stored_size = 0
    left_out: list[int] = []
    for record in records_under(header, records, f"{name}, {unit}", left_out):
        numbers.append(record.number)
        batch.append(record.cells)
        total_size += record.size
        if total_size > stored_size + BATCH_CHARACTERS:
            # A small workbook may repeat one long text in any number of cells.
            limits.refuse_unless_fitting(path, total_size)
            batches.append(_as_columns(header, batch))
            batch = []
            stored_size = total_size
    batches.append(_as_columns(header, batch))
    cells = _join_batches(header, batches)
    headings = headings_by_key(header)
    return CellTable(
        path, name, unit, cells, np.array(numbers), headings=headings, left_out=left_out
    )


def _as_columns(header: Record, rows: list[list[str]]) -> pyarrow.Table:
    # The header takes part so that each of its columns exists, even if no row reaches it.
    columns = []
    for cells in itertools.zip_longest(header.cells, *rows, fillvalue=""):
        columns.append(pyarrow.array(cells[1:], pyarrow.string()))
    names = column_names(header, len(columns))
    return pyarrow.table(dict(zip(names, columns, strict=True)))


def _join_batches(header: Record, batches: list[pyarrow.Table]) -> pyarrow.Table:
    """Join batches of any width, and drop the columns that have neither a name nor any text."""
    table = pyarrow.concat_tables(batches, promote_options="default")
    named = set(map(column_key, header.cells))
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in named and is_blank(column).all():
            continue
        if column.null_count:
            column = column.fill_null("")
        columns[name] = column
    return pyarrow.table(columns)


def matches(column: pyarrow.ChunkedArray, pattern: str) -> np.ndarray:
    """Return which cells are `pattern` as a whole, [rows]. Case and outer spaces do not matter."""
    whole_cell = f"(?i)^{SPACES}(?:{pattern}){SPACES}$"
    return pyarrow.compute.match_substring_regex(column, whole_cell).fill_null(False).to_numpy()


def is_blank(column: pyarrow.ChunkedArray) -> np.ndarray:
    """Return which cells are null or hold only white space, [rows]."""
    return matches(column.fill_null(""), "")
