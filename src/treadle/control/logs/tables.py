"""Opens a table of a log, from a file or from a Python object, as columns of unparsed cells."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.control.logs.row_errors import Place
from treadle.control.names import Label
from treadle.errors import UserError
from treadle.tasks.data.arrow_rows import read_parquet
from treadle.tasks.data.cells import CellTable
from treadle.tasks.data.decimals import with_plain_numbers
from treadle.tasks.data.files import (
    JSON,
    PARQUET,
    SUFFIXES,
    TextFile,
    format_of,
    unsupported_format_error,
)
from treadle.tasks.data.json_files import read_json
from treadle.tasks.data.load import rows_of_object
from treadle.tasks.data.rows import column_key, refuse_repeats
from treadle.tasks.data.sequences import PackedRows, RowSequence
from treadle.tasks.data.tables import read_tables, without_totals
from treadle.tasks.data.total_labels import may_be_totals
from treadle.tasks.data.totals import as_text_table, find_totals

# This matches a cell that begins with a number, but not the unit `1/min`.
YEAR = re.compile(r"\b(19|20)\d\d\b")
NUMBER_START = re.compile(r"[\s\[(]*[-+\u2212]?[.,]?\d(?!/[a-z])")

# These are the letters that numpy and pandas have for kinds of dtype.
DATETIME_KIND = "M"
TIMEDELTA_KIND = "m"
TIME_KINDS = (DATETIME_KIND, TIMEDELTA_KIND)


@dataclass(frozen=True)
class LogTable:
    """Equally long columns of cells."""

    name: str
    # A column is a list, a numpy array, or an Arrow array of text. Its name is a `column_key`.
    columns: dict[str, Any]
    place: Place
    # For a column with a damaged cell, the message. It matters only if that column is used.
    faults: dict[str, str] = field(default_factory=dict)
    notices: Sequence[str] = ()  # of rows that were left out
    # By key: a column's name as the file spells it, with the unit from any row of units.
    headings: dict[str, str] = field(default_factory=dict)
    met_conditions: Sequence[str] = ()  # of `only_rows`, which have been applied to its cells
    # It says whether a column has a number in any table of the log, if there are several.
    has_numbers_in_log: Callable[[str], bool] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def heading(self, column: str) -> str:
        """Return a column's name as the table spells it."""
        return self.headings.get(column, column)

    def refuse_faults(self, column: str) -> None:
        """Raise a `UserError` if this column has a damaged cell."""
        if column in self.faults:
            raise UserError(self.faults[column])


def dtype_kind(cells: Any) -> str:
    """Return the kind of a numpy or pandas column's dtype, or "" for anything else."""
    dtype = getattr(cells, "dtype", None)
    return getattr(dtype, "kind", "")


def table_from_object(data: Any) -> LogTable:
    """Open a pandas frame, a mapping of columns, or a sequence of rows."""
    is_frame = hasattr(data, "iterrows")
    if not (is_frame or isinstance(data, Mapping)):
        return _from_rows(RowSequence([rows_of_object(data, "data")]), "data")
    columns = {name: _by_position(cells) for name, cells in data.items()}
    index: Any = getattr(data, "index", None)
    if dtype_kind(index) in TIME_KINDS:
        index_name = index.name or "timestamp"
        columns = {index_name: index.values, **columns}
    return _from_columns(columns, "data")


def tables_from_file(
    path: Path, encoding: str, header_words: Collection[str]
) -> tuple[list[LogTable], list[str]]:
    """Return a file's tables, and notices of a workbook's sheets that were not read.

    `header_words` are names of columns, by which the header is told from a title above it.
    """
    name = str(path)
    file_format = format_of(path)
    if file_format not in SUFFIXES:
        raise unsupported_format_error(path)
    if file_format == PARQUET:
        return [_from_columns(_parquet_columns(path), name)], []
    if file_format in JSON:
        values = read_json(TextFile(path, encoding).text(), name, header_words)
        rows = RowSequence([PackedRows(values, name, path.parent)])
        # The rows are packed, so the parsed values need not stay in memory.
        del values
        return [_from_rows(rows, name)], []

    sheets, notices = read_tables(path, encoding, header_words, is_log=True)
    tables = [_from_text_cells(cells) for cells in sheets if len(cells) > 0]
    if not tables:
        raise UserError(" ".join([f"{name} has no rows.", *notices]))
    return tables, notices


def _from_rows(rows: RowSequence, name: str) -> LogTable:
    """Turn rows into columns. A key that a row lacks gives an empty cell."""
    columns: dict[str, list[Any]] = {}
    for index, (_, row) in enumerate(rows):
        for key, cell in _flatten(row):
            if key not in columns:
                columns[key] = [None] * len(rows)
            columns[key][index] = cell
    return _from_columns(columns, name, place=lambda row: rows[int(row)].place)


def _from_columns(columns: Mapping[Any, Any], name: str, place: Place | None = None) -> LogTable:
    flat_columns = dict(_flatten(columns))
    refuse_repeats(map(column_key, flat_columns), name)
    lengths = {key: _length(cells) for key, cells in flat_columns.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(
            f"{name}: the columns must be equally long, and their lengths are {lengths}."
        )
    if not any(lengths.values()):
        raise UserError(f"{name} has no rows.")

    def numbered_place(row: int) -> str:
        return f"{name}, row {row + 1}"

    by_key = {column_key(key): cells for key, cells in flat_columns.items()}
    table = _without_rows_of_totals(LogTable(name, by_key, place or numbered_place))
    return replace(table, headings={column_key(key): key for key in flat_columns})


def _from_text_cells(cells: CellTable) -> LogTable:
    """Open a CSV file or a sheet, without its rows of units and of totals."""
    notices = []
    headings = cells.headings
    if _starts_with_units(cells):
        headings = _headings_with_units(cells)
        notices.append(
            f"{cells.place(0)} has no numbers, so it is taken for a row of units and left out."
        )
        cells = cells.without([0])
    cells, about_totals = without_totals(with_plain_numbers(cells))
    notices += about_totals

    faults = {}
    for name in cells.faults:
        if name in cells.column_names:
            fault = cells.first_fault(name)
            if fault:
                faults[name] = fault
    columns = {name: cells.cells[name] for name in cells.column_names}
    # Messages need the line numbers after the text has been freed.
    without_text = replace(cells, cells=pyarrow.table({}))
    return LogTable(cells.name, columns, without_text.place, faults, notices, headings)


def _headings_with_units(cells: CellTable) -> dict[str, str]:
    """Return each column's heading, followed by its cell of the first row in square brackets."""
    ((_, units),) = cells.read(0, 1)
    headings = {}
    for key, cell in units.items():
        heading = cells.headings.get(key, key)
        unit = cell.strip("[] ")
        if unit and not Label.parse(heading).unit:
            heading = f"{heading} [{unit}]"
        headings[key] = heading
    return headings


def _starts_with_units(cells: CellTable) -> bool:
    """Say whether the first row is a second line of header, such as `s,°C,kg/h,W`."""
    if len(cells) < 2:
        return False
    first_row, second_row = [row for _, row in cells.read(0, 2)]
    # A row in which every sensor is bad still has its date.
    if any(YEAR.search(cell) for cell in first_row.values()):
        return False
    return _count_numbers(first_row) == 0 and _count_numbers(second_row) > 1


def _count_numbers(row: Mapping[str, str]) -> int:
    return sum(1 for cell in row.values() if NUMBER_START.match(cell))


def _parquet_columns(path: Path) -> dict[str, Any]:
    """Return a Parquet file's columns. A struct's fields are columns too, called `STRUCT.FIELD`."""
    table = read_parquet(path)
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return {
        name: _from_arrow(column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _from_arrow(column: pyarrow.ChunkedArray) -> Any:
    """Return a column as a numpy array if it has a regular shape, and otherwise as a list."""
    if not pyarrow.types.is_nested(column.type):
        return column.to_numpy()
    if _is_matrix(column):
        return pyarrow.compute.list_flatten(column).to_numpy().reshape(len(column), -1)
    return column.to_pylist()


def _is_matrix(column: pyarrow.ChunkedArray) -> bool:
    """Say whether every cell is a list of equally many numbers."""
    item_type = getattr(column.type, "value_type", None)
    if item_type is None or column.null_count > 0:
        return False
    if not (pyarrow.types.is_floating(item_type) or pyarrow.types.is_integer(item_type)):
        return False
    return len(pyarrow.compute.list_value_length(column).unique()) == 1


def _by_position(cells: Any) -> Any:
    """Return a column that is indexed by position. A pandas column is indexed by its labels."""
    if isinstance(cells, Mapping):
        return cells
    return getattr(cells, "values", cells)


def _length(cells: Any) -> int:
    if not hasattr(cells, "__len__"):
        return 0
    return len(cells)


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each key with its value. Keys of a nested mapping are called `OUTER.INNER`."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _without_rows_of_totals(table: LogTable) -> LogTable:
    """Leave out totals, which may have come from a spreadsheet or from `frame.sum()`."""
    row_count = len(table)
    # A search of all rows is slow, so it is made only if the last row is suspect.
    sum_columns = [cells for cells in table.columns.values() if _ends_in_its_sum(cells)]
    if len(sum_columns) <= 1 and not may_be_totals(_row_at(table, row_count - 1)):
        return table
    rows = (_row_at(table, row) for row in range(row_count))
    totals = find_totals(as_text_table(rows, table.columns), table.place)
    if not totals.rows:
        return table

    kept = np.delete(np.arange(row_count), totals.rows)
    columns = {name: take_cells(cells, kept) for name, cells in table.columns.items()}
    # The new function must not refer to `table`, which would keep the old columns alive.
    old_place = table.place
    return LogTable(table.name, columns, lambda row: old_place(kept[row]), notices=totals.notices)


def _row_at(table: LogTable, row: int) -> dict[str, Any]:
    return {name: cells[row] for name, cells in table.columns.items()}


def take_cells(cells: Any, rows: np.ndarray) -> Any:
    """Return a column's cells in these rows."""
    if isinstance(cells, pyarrow.ChunkedArray):
        return cells.take(rows)
    if isinstance(cells, np.ndarray):
        return cells[rows]
    return [cells[row] for row in rows]


def _ends_in_its_sum(cells: Any) -> bool:
    """Say whether a column's last cell is the sum of the others, and not zero."""
    if not isinstance(cells[len(cells) - 1], int | float | np.number):
        return False
    try:
        values = np.asarray(cells, float)
    except (TypeError, ValueError, OverflowError):
        return False
    if not np.isfinite(values).all() or values[-1] == 0:
        return False
    return bool(np.isclose(values[:-1].sum(), values[-1]))
