"""Reads a data file a few rows at a time, with its names and cells just as they are written.

This is for a file that is to be answered and written out again. Training has its own reader, which
holds all rows in memory and tidies them.
"""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.tasks.data.arrow_rows import without_added_nulls
from treadle.tasks.data.cells import CellTable, column_names, headings_by_key, records_under
from treadle.tasks.data.delimited import open_delimited
from treadle.tasks.data.files import (
    DELIMITED,
    JSON,
    PARQUET,
    SUFFIXES,
    TextFile,
    abridged,
    data_files,
    format_of,
    unsupported_format_error,
)
from treadle.tasks.data.json_files import has_a_value_on_each_line, json_line_values, json_values
from treadle.tasks.data.rows import PlacedRow, as_row
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.writing import FileStyle, ShownValue

BATCH_ROWS = 256
PARQUET_BUFFER_BYTES = 2**20


class StreamedRow(NamedTuple):
    """A row as its file has it."""

    cells: dict[str, Any]
    # The row as prompts are built from it.
    placed: PlacedRow


class RowStream:
    """One file's rows, which can be gone through several times.

    CSV, JSON Lines and Parquet are read a batch at a time. A workbook and a JSON list cannot be.
    """

    def __init__(self, name: str, encoding: str, expected: Collection[str]) -> None:
        """`expected` are the keys of column names that mark a line as the header."""
        if user_path(name).is_dir():
            raise UserError(f"data: {name} is a folder. Name one of its files.")
        (self.path,) = data_files(name, "data").files
        self._format = format_of(self.path)
        if self._format not in SUFFIXES:
            raise unsupported_format_error(self.path)
        self._encoding = encoding
        self._expected = expected
        # Sentences for the user, on what was left out. They are known after a pass over the rows.
        self.notices: list[str] = []

    @property
    def has_header(self) -> bool:
        """True if the columns' names are a line of the file, which may have been forgotten."""
        return self._format not in (*JSON, PARQUET)

    def batches(self) -> Iterator[list[StreamedRow]]:
        """Yield the rows in the file's order."""
        rows = itertools.starmap(self._streamed_row, self._values())
        while True:
            batch = list(itertools.islice(rows, BATCH_ROWS))
            if not batch:
                return
            yield batch

    def style(self) -> FileStyle:
        """Return how the file is written, so that a copy of it can be written alike."""
        if self._format == PARQUET:
            return FileStyle(schema=self._parquet_file().schema_arrow)
        if self._format not in DELIMITED:
            # Whoever has a workbook will open a CSV file in Excel too.
            return FileStyle(has_byte_order_mark=self._format not in JSON)
        file = self._text_file()
        is_for_excel = file.has_byte_order_mark() or self._encoding != "utf-8"
        opened = open_delimited(file, self._expected)
        if opened and self._format == ".csv" and len(opened.header.cells) > 1:
            return FileStyle(opened.delimiter, has_byte_order_mark=is_for_excel)
        return FileStyle(has_byte_order_mark=is_for_excel)

    def _streamed_row(self, place: str, value: Any) -> StreamedRow:
        placed = as_row(value, place)
        placed.row.folder = self.path.parent
        if isinstance(value, str):
            return StreamedRow(dict(placed.row), placed)
        return StreamedRow(value, placed)

    def _values(self) -> Iterator[tuple[str, Any]]:
        """Yield each row's place, and its cells by their names."""
        if self._format in JSON:
            return self._json_values()
        if self._format in DELIMITED:
            return self._delimited_values()
        if self._format == PARQUET:
            return self._parquet_values()
        return self._workbook_values()

    def _text_file(self) -> TextFile:
        return TextFile(self.path, self._encoding, is_streamed=True)

    def _json_values(self) -> Iterator[tuple[str, Any]]:
        file = self._text_file()
        if has_a_value_on_each_line(file.lines()):
            return json_line_values(file.lines(), str(self.path))
        text = TextFile(self.path, self._encoding).text()
        return json_values(text, str(self.path), self._expected)

    def _delimited_values(self) -> Iterator[tuple[str, Any]]:
        opened = open_delimited(self._text_file(), self._expected)
        if opened is None:
            return
        header = opened.header
        keys = column_names(header, len(header.cells))
        headings = headings_by_key(header)
        place = f"{self.path}, line"
        left_out: list[int] = []
        for record in records_under(header, opened.records, place, left_out):
            cells = dict(itertools.zip_longest(keys, record.cells[: len(keys)], fillvalue=""))
            yield f"{place} {record.number}", _under_headings(cells, headings)
        self.notices = _notices_of_left_out(place, left_out, headings)

    def _workbook_values(self) -> Iterator[tuple[str, Any]]:
        # openpyxl is slow to import.
        from treadle.tasks.data.workbooks import read_workbook

        tables, self.notices = read_workbook(
            self.path, self._expected, as_shown=True, keeps_values=True
        )
        for table in tables:
            # A cell with an error is copied as it shows, since it may be in any column.
            self.notices += filter(None, map(table.first_fault, table.column_names))
            place = f"{table.name}, {table.unit}"
            self.notices += _notices_of_left_out(place, table.left_out, table.headings)
            yield from _rows_of_sheet(table)

    def _parquet_file(self) -> pyarrow.parquet.ParquetFile:
        try:
            return pyarrow.parquet.ParquetFile(
                self.path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False
            )
        except (pyarrow.ArrowException, OSError) as error:
            raise _unreadable_parquet(self.path, error) from None

    def _parquet_values(self) -> Iterator[tuple[str, Any]]:
        file = self._parquet_file()
        records = (
            record for batch in file.iter_batches(BATCH_ROWS) for record in batch.to_pylist()
        )
        schema = file.schema_arrow
        try:
            for number, record in enumerate(records, 1):
                yield f"{self.path}, row {number}", without_added_nulls(record, schema)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise _unreadable_parquet(self.path, error) from None


def _rows_of_sheet(table: CellTable) -> Iterator[tuple[str, Any]]:
    """Yield each row's texts. One that stands for a number or a date carries that along."""
    numbers = table.numbers.tolist()
    for number, (place, row) in zip(numbers, RowSequence([table]), strict=True):
        for column, values in table.values.items():
            if number in values and column in row:
                row[column] = ShownValue.of(row[column], values[number])
        yield place, _under_headings(row, table.headings)


def _under_headings(cells: dict[str, str], headings: dict[str, str]) -> dict[str, str]:
    """Name the cells as the header does. A column without a name counts only where it has text."""
    return {
        headings.get(key, key): cell
        for key, cell in cells.items()
        if key in headings or cell.strip()
    }


def _notices_of_left_out(place: str, numbers: list[int], headings: dict[str, str]) -> list[str]:
    """Tell of titles and repeated headers. With one column, those cannot be told from rows."""
    if not numbers:
        return []
    where = f"{place} {abridged(numbers)}"
    if len(headings) > 1:
        return [f"Left out as a title or as a repeated header: {where}."]
    (heading,) = headings.values()
    raise UserError(
        f"{where}: it is not clear whether this is a row, since the file has one column and "
        f"{heading!r} seems to be its name. Put the column's name on the first line and nowhere "
        "else, and give it as --prompt-column."
    )


def _unreadable_parquet(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is not a readable Parquet file: {error}")
