"""Writes rows to a new file, one at a time, in the format that the file's name asks for."""

import base64
import csv
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow
import pyarrow.parquet
from PIL.Image import Image

from treadle.errors import UserError
from treadle.runtime.storage import atomic
from treadle.tasks.data.cells import SheetValue
from treadle.tasks.data.rows import column_key

FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
PARQUET_GROUP_ROWS = 4096
EXCEL_ROWS = 2**20
EXCEL_CELL_CHARACTERS = 32_767
# XML cannot hold these characters.
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# A spreadsheet reads a CSV cell that begins so as a formula, unless it is a plain number.
FORMULA_START = re.compile(r"\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# Such a cell can only do harm if it calls a function or a program.
ACTIVE_FORMULA = re.compile(r"\s*(=|[+\-@].*(\w\(|\|.*!))", re.DOTALL)

Cells = Mapping[str, Any]


class FileStyle(NamedTuple):
    """What a copy of a file keeps of it, where its format allows."""

    delimiter: str = ","
    has_byte_order_mark: bool = False
    schema: pyarrow.Schema | None = None


class ShownValue(str):
    """The text of a sheet's number or date. In a workbook, it is written as that again."""

    original: SheetValue

    @classmethod
    def of(cls, text: str, original: SheetValue) -> Self:
        """Return the text, with the value that it shows."""
        shown = cls(text)
        shown.original = original
        return shown


class RowWriter:
    """Writes a user's rows, with some columns added.

    It takes two passes. `inspect` sees every row first, so that the columns are known, and so that
    what the format cannot hold is refused before any slow work. `write` then makes the file.
    """

    def __init__(self, path: Path, style: FileStyle | None = None) -> None:
        """Refuse a path that cannot be written, or at which there is something already."""
        self.path = path
        self._format = path.suffix.lower()
        if self._format not in FORMATS:
            raise UserError(f"out: the name {path} must end in one of {', '.join(FORMATS)}.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"out: cannot write into {folder}. Choose another --out.")
        self._refuse_to_overwrite()
        self._style = style or FileStyle()
        self._columns: dict[str, None] = {}
        self._schema = self._style.schema or pyarrow.schema([])
        self._row_count = 0
        # How many cells of a CSV file were given an apostrophe, to keep them from being run.
        self.escaped_cells = 0

    def inspect(self, rows: Sequence[Cells]) -> None:
        """Take note of some more of the user's rows."""
        self._row_count += len(rows)
        for row in rows:
            self._columns |= dict.fromkeys(row)
        if self._format == ".xlsx":
            self._check_for_excel(rows)
        if self._format == ".parquet" and self._style.schema is None:
            self._widen_schema(rows)

    def check_columns(self) -> None:
        """After all rows have been inspected, refuse columns that the format cannot hold."""
        if self._format != ".parquet":
            return
        try:
            pyarrow.parquet.write_table(self._schema.empty_table(), pyarrow.BufferOutputStream())
        except pyarrow.ArrowException as error:
            raise _not_for_parquet(error) from None

    def unused_name(self, name: str) -> str:
        """Return the name for an added column, with a number after it if the rows have it."""
        taken = set(map(column_key, self._columns))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    def write(self, rows: Iterable[Cells], added: Mapping[str, type]) -> None:
        """Write the file whole or not at all. `added` has the type of each added column."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.draft")
        try:
            if self._format in (".csv", ".tsv"):
                self._write_delimited(draft, rows, added)
            elif self._format in (".jsonl", ".json"):
                self._write_json(draft, rows)
            elif self._format == ".parquet":
                self._write_parquet(draft, rows, added)
            else:
                self._write_workbook(draft, rows, added)
            atomic.flush(draft)
            # Something may have been put there since the work began.
            self._refuse_to_overwrite()
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    @property
    def notices(self) -> list[str]:
        """Return what the user should know of the file that was written."""
        if not self.escaped_cells:
            return []
        return [
            f"In {self.path}, an apostrophe was put before {self.escaped_cells:,} of the cells, "
            "which a spreadsheet would have run as formulas. Other formats keep them as they are."
        ]

    def _refuse_to_overwrite(self) -> None:
        if self.path.exists():
            raise UserError(f"{self.path} exists already. Move it away, or choose another --out.")

    # CSV and TSV

    def _write_delimited(
        self, path: Path, rows: Iterable[Cells], added: Mapping[str, type]
    ) -> None:
        style = self._style
        encoding = "utf-8-sig" if style.has_byte_order_mark else "utf-8"
        delimiter = "\t" if self._format == ".tsv" else style.delimiter
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow([*map(self._users_cell, self._columns), *added])
            for row in rows:
                own = [self._users_cell(row.get(column)) for column in self._columns]
                writer.writerow(own + [self._added_cell(row.get(column)) for column in added])

    def _users_cell(self, value: Any) -> str:
        """Change as little as is safe, since `+44 20` and `@name` are common in people's data."""
        text = _as_text(value)
        return self._escaped(text) if ACTIVE_FORMULA.match(text) else text

    def _added_cell(self, value: Any) -> str:
        text = _as_text(value)
        # Spreadsheets write semicolons exactly where the comma is the decimal mark.
        if isinstance(value, float) and (self._format, self._style.delimiter) == (".csv", ";"):
            text = text.replace(".", ",")
        # A lone sign is text to a spreadsheet, and may be a label.
        is_harmless = PLAIN_NUMBER.fullmatch(text) or text in ("+", "-")
        return self._escaped(text) if FORMULA_START.match(text) and not is_harmless else text

    def _escaped(self, text: str) -> str:
        self.escaped_cells += 1
        return f"'{text}"

    # JSON and JSON Lines

    def _write_json(self, path: Path, rows: Iterable[Cells]) -> None:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            if self._format == ".jsonl":
                file.writelines(f"{_as_json(row)}\n" for row in rows)
                return
            file.write("[")
            for index, row in enumerate(rows):
                file.write(f"{',' if index else ''}\n{_as_json(row)}")
            file.write("\n]\n")

    # Parquet

    def _widen_schema(self, rows: Sequence[Cells]) -> None:
        try:
            columns = {name: [row.get(name) for row in rows] for name in self._columns}
            schemas = [self._schema, pyarrow.table(columns).schema]
            self._schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise _not_for_parquet(error) from None

    def _write_parquet(self, path: Path, rows: Iterable[Cells], added: Mapping[str, type]) -> None:
        types = {str: "string", float: "float64", int: "int64", bool: "bool"}
        schema = self._schema
        for name, kind in added.items():
            schema = schema.append(pyarrow.field(name, types[kind]))
        # Arrow takes a column of JSON as text, and the reader has parsed it.
        json_columns = [field.name for field in schema if isinstance(field.type, pyarrow.JsonType)]
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for group in _in_groups(rows, PARQUET_GROUP_ROWS):
                for row, name in itertools.product(group, json_columns):
                    row[name] = None if row[name] is None else _as_json(row[name])
                writer.write_table(pyarrow.Table.from_pylist(group, schema))

    # Excel

    def _check_for_excel(self, rows: Sequence[Cells]) -> None:
        if self._row_count >= EXCEL_ROWS:
            raise UserError(f"out: a sheet holds under {EXCEL_ROWS:,} rows. Write .csv instead.")
        for row in rows:
            for value in row.values():
                _excel_text(value)

    def _write_workbook(self, path: Path, rows: Iterable[Cells], added: Mapping[str, type]) -> None:
        # openpyxl is slow to import.
        import openpyxl
        from openpyxl.cell import WriteOnlyCell

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()

        def as_cell(value: Any) -> Any:
            if value is None or _is_excel_number(value):
                return value
            if isinstance(value, ShownValue):
                cell = WriteOnlyCell(sheet, value.original.value)
                cell.number_format = value.original.number_format
                return cell
            cell = WriteOnlyCell(sheet, _excel_text(value))
            # Otherwise a text that begins with = is stored as a formula.
            cell.data_type = "s"
            return cell

        columns = [*self._columns, *added]
        sheet.append([as_cell(column) for column in columns])
        for row in rows:
            sheet.append([as_cell(row.get(column)) for column in columns])
        workbook.save(path)


def _not_for_parquet(error: Exception) -> UserError:
    return UserError(
        f"out: Parquet needs one type for each column, and the rows do not fit ({error}). "
        "Write .jsonl instead."
    )


def _in_groups(rows: Iterable[Cells], size: int) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows)
    while True:
        group = [dict(row) for row in itertools.islice(remaining, size)]
        if not group:
            return
        yield group


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, Mapping | list | tuple | bool):
        return _as_json(value)
    return str(_json_substitute(value))


def _as_json(value: Any) -> str:
    return json.dumps(_with_finite_numbers(value), ensure_ascii=False, default=_json_substitute)


def _with_finite_numbers(value: Any) -> Any:
    """Put null in place of NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _json_substitute(value: Any) -> Any:
    """Return what stands for a value that JSON cannot hold, such as a date or an image's bytes."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    # NumPy's arrays and numbers have this method.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Image):
        return "[image]"
    return str(value)


def _is_excel_number(value: Any) -> bool:
    """Return whether Excel holds a value exactly. It keeps 15 digits, so a long id becomes text."""
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) < 10**15


def _excel_text(value: Any) -> str:
    text = NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", _as_text(value))
    if len(text) > EXCEL_CELL_CHARACTERS:
        raise UserError(
            f"out: a cell of a sheet holds {EXCEL_CELL_CHARACTERS:,} characters, and the one that "
            f"begins with {text[:30]!r} has more. Write .csv instead."
        )
    return text
