"""Tables of numbers, from files and from Python."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.control.logs.log import refuse
from treadle.errors import UserError
from treadle.tasks.data.arrow_rows import read_parquet
from treadle.tasks.data.cells import CellTable
from treadle.tasks.data.decimals import with_plain_numbers
from treadle.tasks.data.files import JSON, PARQUET, SUFFIXES, TextFile, format_of, unread_format
from treadle.tasks.data.json_files import read_json
from treadle.tasks.data.labels import may_be_totals
from treadle.tasks.data.load import rows_of_object
from treadle.tasks.data.rows import column_key, refuse_repeats
from treadle.tasks.data.sequences import PackedRows, RowSequence
from treadle.tasks.data.tables import read_tables, without_totals
from treadle.tasks.data.totals import find_totals, outline

TRUTHS = {
    "true": 1.0,
    "false": 0.0,
    "yes": 1.0,
    "no": 0.0,
    "wahr": 1.0,
    "falsch": 0.0,
    "vrai": 1.0,
    "faux": 0.0,
}
REMOVAL = "Or remove the row, and end the episode before it."
NUMBER_START = re.compile(r"[\s\[(]*[-+\u2212]?[.,]?\d(?!/[a-z])")  # but not the unit `1/min`
MOST_OUTAGES = 0.1  # of a column. With more, it is probably not the column that was meant
BATCH_CELLS = 4096  # that are Python objects at once


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Any]  # by `column_key`: lists, numpy arrays, or Arrow's arrays of text
    place: Callable[[int], str]
    faults: dict[str, str] = field(
        default_factory=dict
    )  # by column, the message if that column is used
    notices: Sequence[str] = ()

    @classmethod
    def of_object(cls, data: Any) -> "Table":
        if isinstance(data, Mapping) or hasattr(data, "iterrows"):
            columns = {name: _values(cells) for name, cells in data.items()}
            if getattr(getattr(getattr(data, "index", None), "dtype", None), "kind", "") in (
                "m",
                "M",
            ):
                columns = {data.index.name or "timestamp": data.index.values} | columns
            return cls.of_columns(columns, "data")
        return cls.of_rows(RowSequence([rows_of_object(data, "data")]), "data")

    @classmethod
    def of_rows(cls, rows: RowSequence, name: str) -> "Table":
        columns: dict[str, list[Any]] = {}
        for index, (_, row) in enumerate(rows):
            for key, cell in _flattened(row):
                if key not in columns:
                    columns[key] = [None] * len(rows)
                columns[key][index] = cell
        return cls.of_columns(columns, name, lambda row: rows[int(row)].place)

    @classmethod
    def of_columns(
        cls, columns: Mapping[Any, Any], name: str, place: Callable[[int], str] | None = None
    ) -> "Table":
        columns = dict(_flattened(columns))
        refuse_repeats(map(column_key, columns), name)
        lengths = {
            key: len(cells) if hasattr(cells, "__len__") else 0 for key, cells in columns.items()
        }
        if len(set(lengths.values())) > 1:
            raise UserError(
                f"{name}: the columns must be equally long, and their lengths are {lengths}."
            )
        if not any(lengths.values()):
            raise UserError(f"{name} has no rows.")
        by_key = {column_key(key): cells for key, cells in columns.items()}
        return _without_totals(cls(name, by_key, place or (lambda row: f"{name}, row {row + 1}")))

    @classmethod
    def of_cells(cls, cells: CellTable) -> "Table":
        notices = []
        if _starts_with_units(cells):
            notices.append(
                f"{cells.place(0)} has no numbers, so it is taken for a row of units and left out."
            )
            cells = cells.without([0])
        cells, about_totals = without_totals(with_plain_numbers(cells))
        notices += about_totals
        faults = {
            name: cells.first_fault(name) for name in cells.faults if name in cells.column_names
        }
        columns = {name: cells.cells[name] for name in cells.column_names}
        places = replace(
            cells, cells=pyarrow.table({})
        )  # messages need the line numbers after the text is freed
        return cls(
            cells.name,
            columns,
            places.place,
            {name: text for name, text in faults.items() if text},
            notices,
        )

    def refuse_faults(self, name: str) -> None:
        if name in self.faults:
            raise UserError(self.faults[name])

    def categories(self, name: str) -> tuple[np.ndarray, list[str]]:
        """The column's distinct values as text, and for each row the index of its value."""
        indices: dict[str, int] = {}
        cells = (str(cell).strip() for batch in _batches(self.columns[name]) for cell in batch)
        rows = np.fromiter((indices.setdefault(cell, len(indices)) for cell in cells), np.int32)
        return rows, list(indices)

    def numbers(self, names: Sequence[str], *, allows_outages: bool = False) -> np.ndarray:
        """These columns side by side, [rows, numbers]. A cell may hold a list.

        An outage is a cell that is empty or holds a status such as `Bad Input`. A few may be allowed, and are NaN.
        """
        return np.concatenate([self._column(name, allows_outages) for name in names], 1)

    def _column(self, name: str, allows_outages: bool) -> np.ndarray:
        self.refuse_faults(name)
        cells = self.columns[name]
        if getattr(getattr(cells, "dtype", None), "kind", "") in ("m", "M"):
            raise UserError(
                f"{self.name}: '{name}' holds times. Leave it out, or convert it to numbers."
            )
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            is_text = isinstance(cells, pyarrow.ChunkedArray)
            values = (
                cells.cast(pyarrow.float64()).to_numpy() if is_text else np.asarray(cells, float)
            )
            if values.size and not np.isnan(values).any():
                return values.reshape(len(values), -1)

        numbers = []
        counts = []
        for batch in _batches(cells):
            parsed = [_cell(cell) for cell in batch]
            numbers.append(np.concatenate(parsed))
            counts.append([len(cell) for cell in parsed])
        sizes = np.concatenate(counts)
        is_number = sizes > 0
        is_wrong = ~is_number
        if allows_outages and is_wrong.mean() <= MOST_OUTAGES:
            for row in np.flatnonzero(is_wrong).tolist():
                is_wrong[row] = (
                    re.search(r"\d", str(_cell_at(cells, row))) is not None
                )  # a misspelt number
        refuse(self.place, is_wrong, lambda row: _not_a_number(name, _cell_at(cells, row)))
        usual = np.bincount(sizes[is_number]).argmax()
        is_misfit = is_number & (sizes != usual)
        refuse(
            self.place,
            is_misfit,
            lambda row: f"'{name}' has {sizes[row]} numbers, and elsewhere {usual}.",
        )
        values = np.full((len(sizes), usual), np.nan)
        values[is_number] = np.concatenate(numbers).reshape(-1, usual)
        return values


def tables_of_file(
    path: Path, encoding: str, expected: Collection[str]
) -> tuple[list[Table], list[str]]:
    """A workbook may have several, and notices of its other sheets. `expected` names mark a line as the header."""
    name = str(path)
    notices: list[str] = []
    if format_of(path) not in SUFFIXES:
        raise unread_format(path)
    if format_of(path) == PARQUET:
        tables = [Table.of_columns(_parquet_columns(path), name)]
    elif format_of(path) in JSON:
        rows = PackedRows(
            read_json(TextFile(path, encoding).text(), name, expected), name, path.parent
        )
        tables = [Table.of_rows(RowSequence([rows]), name)]
    else:
        sheets, notices = read_tables(path, encoding, expected, is_log=True)
        tables = [Table.of_cells(cells) for cells in sheets if len(cells)]
    if not tables:
        raise UserError(" ".join([f"{name} has no rows.", *notices]))
    return tables, notices


def _starts_with_units(cells: CellTable) -> bool:
    """Loggers often write a second line of header, such as `s,°C,kg/h,W`."""
    if len(cells) < 2:
        return False
    first, second = (
        sum(bool(NUMBER_START.match(cell)) for cell in row.values()) for _, row in cells.read(0, 2)
    )
    return first == 0 and second > 1


def _parquet_columns(path: Path) -> dict[str, Any]:
    """A struct's fields are columns too, called `STRUCT.FIELD`."""
    table = read_parquet(path)
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return {
        name: _from_arrow(column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _from_arrow(column: pyarrow.ChunkedArray) -> Any:
    if not pyarrow.types.is_nested(column.type):
        return column.to_numpy()
    inner = getattr(column.type, "value_type", None)
    is_numeric = inner is not None and (
        pyarrow.types.is_floating(inner) or pyarrow.types.is_integer(inner)
    )
    if (
        is_numeric
        and not column.null_count
        and len(pyarrow.compute.list_value_length(column).unique()) == 1
    ):
        return pyarrow.compute.list_flatten(column).to_numpy().reshape(len(column), -1)
    return column.to_pylist()


def _values(cells: Any) -> Any:
    """A pandas column is indexed by its labels, and its values by position."""
    return cells if isinstance(cells, Mapping) else getattr(cells, "values", cells)


def _batches(cells: Any) -> Iterator[list[Any]]:
    for start in range(0, len(cells), BATCH_CELLS):
        batch = cells[start : start + BATCH_CELLS]
        yield batch.to_pylist() if isinstance(batch, pyarrow.ChunkedArray) else list(batch)


def _cell_at(cells: Any, row: int) -> Any:
    return cells[row].as_py() if isinstance(cells, pyarrow.ChunkedArray) else cells[row]


def _without_totals(table: Table) -> Table:
    """For columns of any values, which may have come from a spreadsheet or from `frame.sum()`."""
    count = len(next(iter(table.columns.values())))
    last = {name: cells[count - 1] for name, cells in table.columns.items()}
    if not (may_be_totals(last) or sum(map(_ends_in_its_sum, table.columns.values())) > 1):
        return table
    rows = ({name: cells[row] for name, cells in table.columns.items()} for row in range(count))
    totals = find_totals(outline(rows, table.columns), table.place)
    if not totals.rows:
        return table
    kept = np.delete(np.arange(count), totals.rows)
    columns = {
        name: cells[kept] if isinstance(cells, np.ndarray) else [cells[row] for row in kept]
        for name, cells in table.columns.items()
    }
    place = table.place
    return Table(table.name, columns, lambda row: place(kept[row]), notices=totals.notices)


def _ends_in_its_sum(cells: Any) -> bool:
    if not isinstance(cells[len(cells) - 1], int | float | np.number):
        return False
    try:
        values = np.asarray(cells, float)
    except (TypeError, ValueError, OverflowError):
        return False
    return bool(
        np.isfinite(values).all() and values[-1] and np.isclose(values[:-1].sum(), values[-1])
    )


def _flattened(row: Mapping[Any, Any], prefix: str = "") -> Any:
    for key, value in row.items():
        yield from (
            _flattened(value, f"{prefix}{key}.")
            if isinstance(value, Mapping)
            else [(f"{prefix}{key}", value)]
        )


def _cell(cell: Any) -> np.ndarray:
    """The cell's numbers, or none if it holds anything else.

    A list may be written as Python, JSON or numpy print it. `(1.5)` is no list, but an accountant's negative.
    """
    if isinstance(cell, str):
        text = cell.strip().lower()
        words = re.findall(r"[^\s,()\[\]]+", text) if re.match(r"\[|\(.*,", text) else [text]
        cell = [TRUTHS.get(word, word) for word in words]
    try:
        values = np.array(cell, float).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.zeros(0)
    return np.zeros(0) if np.isnan(values).any() else values


def _not_a_number(name: str, cell: Any) -> str:
    if cell is None or str(cell).strip().lower() in ("", "nan"):
        return f"'{name}' is missing. Fill it in. {REMOVAL}"
    has_comma = re.fullmatch(r"\s*-?\d+,\d+([eE].\d+)?\s*", str(cell))
    remedy = (
        "Save the table with decimal points."
        if has_comma
        else "Write a number, or a list such as [0.5, 1]."
    )
    return f"'{name}' is {str(cell)[:60]!r}. {remedy} {REMOVAL}"
