"""Reads Excel's workbooks, with openpyxl, into the cells that a CSV file of each sheet would hold.

Rows are numbered from 1, as Excel shows them, and columns are indexed from 0.
"""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import openpyxl
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from treadle.errors import UserError
from treadle.tasks.data.cells import (
    SAMPLE_RECORDS,
    CellTable,
    Record,
    SheetValue,
    column_names,
    expected_in,
    find_header,
    gather_cells,
)
from treadle.tasks.data.files import HELD_OUT_NAME, abridged
from treadle.tasks.data.limits import refuse_unless_fitting

# Excel shows and compares no more digits than these, so 0.1 + 0.2 is 0.3.
EXCEL_DIGITS = 15
EXCEL_ROWS = 2**20
# An .xls file starts with these bytes, and so does a workbook with a password.
OLD_CONTAINER = b"\xd0\xcf\x11\xe0"
# <mergeCell ref="A3:A5"/>, perhaps with a namespace
MERGED_RANGE = re.compile(rb"<(?:\w+:)?mergeCell +ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
# Number formats such as 0.00% and, for a postcode, 00000
PERCENT_FORMAT = re.compile(r"[#0.,]+ ?%")
ZERO_PADDED_FORMAT = re.compile("0{2,}")
# A carriage return is stored as _x000D_.
LINE_END = re.compile(r"_x000D_\n?|\r\n?")

# These are values of a cell's `data_type`. An empty cell has the type of a number.
FORMULA_TYPE = "f"
NUMBER_TYPE = "n"
ERROR_TYPE = "e"

ERROR_CELL = "an error of the spreadsheet. Mend the cell, or remove the row."
UNSAVED_FORMULA = (
    "a formula whose value was not saved. Open the file in a spreadsheet, recalculate it and "
    "save it."
)


def read_workbook(
    path: Path, expected: Collection[str], *, as_shown: bool, keeps_values: bool = False
) -> tuple[list[CellTable], list[str]]:
    """Return the tables of the sheets that hold data, and notices that name the other sheets.

    `expected` are column names that mark a row as a header. `as_shown` keeps leading zeros and
    percent signs. `keeps_values` also notes the numbers and dates that the texts stand for.
    """
    try:
        # openpyxl warns about styles and extensions, which do not bear on the cells.
        with warnings.catch_warnings(action="ignore"):
            return _read_sheets(path, expected, as_shown, keeps_values)
    except UserError:
        raise
    except Exception as error:
        # openpyxl has no error of its own for a damaged file.
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UserError:
    if isinstance(error, OSError) and error.errno:
        return UserError(f"Cannot read {path}: {error}. Check the file, or copy it again.")
    with path.open("rb") as file:
        start = file.read(len(OLD_CONTAINER))
    if start == OLD_CONTAINER:
        return UserError(
            f"{path} has a password, or is an .xls file. Save it as .xlsx without one."
        )
    return UserError(
        f"{path} is not a readable Excel workbook ({error!s:.200}). Save it again as .xlsx, or if "
        "it is text, give it its true suffix."
    )


def _read_sheets(
    path: Path, expected: Collection[str], as_shown: bool, keeps_values: bool
) -> tuple[list[CellTable], list[str]]:
    with zipfile.ZipFile(path) as archive:
        # `zipfile` unpacks no more than a member's stated size, so these sizes cannot understate.
        refuse_unless_fitting(path, sum(member.file_size for member in archive.infolist()))
        is_uncalculated = _asks_for_calculation(archive)

    with (
        path.open("rb") as formulas_file,
        path.open("rb") as values_file,
        closing(_Workbook(formulas_file, values_file)) as workbook,
    ):
        headers: dict[_Sheet, Record] = {}
        for worksheet in workbook.worksheets:
            sheet = _Sheet(path, workbook, worksheet, as_shown, keeps_values)
            header = sheet.header(expected)
            if header:
                headers[sheet] = header
        chosen = _data_sheets(headers, expected)
        _refuse_mixed_splits(path, chosen)
        tables = [sheet.table(headers[sheet], is_uncalculated) for sheet in chosen]

    notices = []
    if len(chosen) > 1:
        notices.append(f"In {path}, these sheets are joined: {_titles(chosen)}.")
    unread = [sheet for sheet in headers if sheet not in chosen]
    if unread:
        notices.append(
            f"In {path}, these sheets are hidden or have other columns, so are not read: "
            f"{_titles(unread)}."
        )
    return tables, notices


def _asks_for_calculation(archive: zipfile.ZipFile) -> bool:
    """Return whether a program wrote the workbook's formulas without working them out.

    Such programs set a mark, which a spreadsheet removes when it saves the file.
    """
    if "xl/workbook.xml" not in archive.namelist():
        return False
    return re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")) is not None


def _data_sheets(headers: dict["_Sheet", Record], expected: Collection[str]) -> list["_Sheet"]:
    """Choose the visible sheets that have the most expected columns.

    If no sheet has any, those with the widest sheet's columns are chosen.
    """
    visible = [sheet for sheet in headers if sheet.is_visible]
    if not visible:
        return []
    expected_names = {}
    all_names = {}
    sizes = {}
    for sheet in visible:
        cells = headers[sheet].cells
        expected_names[sheet] = expected_in(cells, expected)
        all_names[sheet] = {cell.strip().lower() for cell in cells if cell.strip()}
        sizes[sheet] = (len(expected_names[sheet]), len(all_names[sheet]))
    best = max(visible, key=lambda sheet: sizes[sheet])
    if expected_names[best]:
        return [sheet for sheet in visible if expected_names[sheet] == expected_names[best]]
    return [sheet for sheet in visible if all_names[sheet] == all_names[best]]


def _refuse_mixed_splits(path: Path, sheets: list["_Sheet"]) -> None:
    held_out = [sheet.title for sheet in sheets if HELD_OUT_NAME.search(sheet.title)]
    if 0 < len(held_out) < len(sheets):
        raise UserError(
            f"{path} mixes held-out data (the sheet {held_out[0]!r}) with other sheets. "
            "Save them apart."
        )


def _titles(sheets: list["_Sheet"]) -> str:
    return abridged([repr(sheet.title) for sheet in sheets])


class _Workbook:
    """A workbook that is read a row at a time, with both its formulas and their saved values.

    openpyxl gives either of them, and both are needed to tell "no value" from "empty". So the file
    is loaded a second time, once a formula is met.
    """

    def __init__(self, formulas_file: BinaryIO, values_file: BinaryIO) -> None:
        # `load_workbook` runs this reader too, but does not say where each sheet's XML lies.
        self._reader = ExcelReader(formulas_file, read_only=True, keep_links=False)
        self._reader.read()
        self.worksheets = self._reader.wb.worksheets
        self._values_file = values_file
        self._values: Any = None

    def saved_rows(self, title: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Yield the number and the cells of a sheet's rows, with values in place of formulas."""
        if self._values is None:
            self._values = openpyxl.load_workbook(
                self._values_file, read_only=True, data_only=True, keep_links=False
            )
        yield from _numbered_rows(self._values[title])

    def merged_ranges(self, title: str) -> dict[int, dict[int, int]]:
        """Return the last row of each merged range, by its first row and then its first column."""
        # openpyxl lists the ranges only if it loads all cells as Python objects.
        sheets = self._reader.parser.find_sheets()
        members = {sheet.name: relationship.target for sheet, relationship in sheets}
        xml = self._reader.archive.read(members[title])
        ranges: dict[int, dict[int, int]] = {}
        for text in MERGED_RANGE.findall(xml):
            column_number, first_row, _, last_row = range_boundaries(text.decode())
            # A range of whole rows or columns has no cell to repeat.
            if column_number and first_row and last_row:
                ranges.setdefault(first_row, {})[column_number - 1] = last_row
        return ranges

    def close(self) -> None:
        """Close both readings of the workbook."""
        self._reader.wb.close()
        if self._values is not None:
            self._values.close()


def _numbered_rows(worksheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    # Some programs state a wrong size, and openpyxl would stop at it.
    worksheet.reset_dimensions()
    return enumerate(worksheet.iter_rows(), 1)


class _MergedCell(NamedTuple):
    """The text of a merged range, and the last row that it covers."""

    text: str
    last_row: int


def _fill_down(records: Iterable[Record], ranges: dict[int, dict[int, int]]) -> Iterator[Record]:
    """Repeat a merged range's text in each of its rows. Only its first cell stores that text."""
    latest_by_column: dict[int, _MergedCell] = {}
    for number, texts in records:
        for column, merged in latest_by_column.items():
            if number <= merged.last_row:
                texts.extend([""] * (column + 1 - len(texts)))
                texts[column] = merged.text
        for column, last_row in ranges.get(number, {}).items():
            if column < len(texts):
                latest_by_column[column] = _MergedCell(texts[column], last_row)
        yield Record(number, texts)


class _Sheet:
    """Reads one sheet's cells as text, and notes the faulty ones as it goes."""

    def __init__(
        self, path: Path, workbook: _Workbook, worksheet: Any, as_shown: bool, keeps_values: bool
    ) -> None:
        self.title = worksheet.title
        self.is_visible = worksheet.sheet_state == "visible"
        self._path = path
        self._name = f"{path}, sheet {worksheet.title!r}"
        self._workbook = workbook
        self._worksheet = worksheet
        self._as_shown = as_shown
        self._keeps_values = keeps_values
        # The cells that are not text, by their column and then their row.
        self._values: dict[int, dict[int, SheetValue]] = {}
        # What is wrong with cells, by their column and then their row.
        self._faults: dict[int, dict[int, str]] = {}
        self._has_zero_formula = False
        self._has_nonzero_formula = False
        self._zero_means_unsaved = False

    def header(self, expected: Collection[str]) -> Record | None:
        """Return the sheet's header, or None if the sheet is empty."""
        sample = list(itertools.islice(self._records(), SAMPLE_RECORDS))
        return find_header(sample, expected)

    def table(self, header: Record, is_uncalculated: bool) -> CellTable:
        """Return the cells under the header, with their faults."""
        ranges = self._workbook.merged_ranges(self.title)
        table = self._gather(header, ranges)
        if is_uncalculated and self._has_zero_formula and not self._has_nonzero_formula:
            # XlsxWriter, which pandas uses, stores 0 as the value of every formula.
            self._zero_means_unsaved = True
            table = self._gather(header, ranges)
        names = column_names(header, width=max([0, *self._faults, *self._values]) + 1)
        faults = {names[column]: problems for column, problems in self._faults.items()}
        values = {names[column]: cells for column, cells in self._values.items()}
        return replace(table, faults=faults, values=values)

    def _gather(self, header: Record, ranges: dict[int, dict[int, int]]) -> CellTable:
        records = _fill_down(self._records(), ranges)
        return gather_cells(self._path, self._name, "row", header, records)

    def _records(self) -> Iterator[Record]:
        """Yield the rows that are not blank, without the blank cells at their ends."""
        saved_rows = self._workbook.saved_rows(self.title)
        for number, cells in _numbered_rows(self._worksheet):
            if number > EXCEL_ROWS:
                raise UserError(
                    f"{self._name} has more rows than Excel's {EXCEL_ROWS:,}. Save it as CSV."
                )
            saved = cells
            if any(cell.data_type == FORMULA_TYPE for cell in cells):
                # This moves the second reading forward to the same row.
                saved = next(row for saved_number, row in saved_rows if saved_number == number)
            texts = []
            for column, cell in enumerate(cells):
                texts.append(self._read_cell(cell, saved[column], column, number))
            while texts and not texts[-1].strip():
                texts.pop()
            if texts:
                yield Record(number, texts)

    def _read_cell(self, cell: Any, saved: Any, column: int, row: int) -> str:
        """Return a cell's text. `saved` is the same cell with a value in place of any formula."""
        if cell.data_type == FORMULA_TYPE:
            # A formula whose value is an empty text has another type.
            is_unsaved = saved.data_type == NUMBER_TYPE and saved.value is None
            is_zero = saved.data_type == NUMBER_TYPE and saved.value == 0
            if is_unsaved or (is_zero and self._zero_means_unsaved):
                self._faults.setdefault(column, {})[row] = UNSAVED_FORMULA
                # An array formula is an object, which has the formula as its `text`.
                return str(getattr(cell.value, "text", cell.value))
            if is_zero:
                self._has_zero_formula = True
            else:
                self._has_nonzero_formula = True
        if saved.value is None:
            return ""
        if saved.data_type == ERROR_TYPE:
            self._faults.setdefault(column, {})[row] = ERROR_CELL
        if self._keeps_values and not isinstance(saved.value, str):
            self._values.setdefault(column, {})[row] = SheetValue(saved.value, saved.number_format)
        if self._as_shown:
            return _as_text(saved.value, saved.number_format)
        return _as_text(saved.value)


def _as_text(value: Any, number_format: str = "General") -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_as_text(value, number_format)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        hours, minutes = divmod(int(minutes), 60)
        return f"{hours}:{minutes:02}:{seconds:06.3f}".removesuffix(".000")
    # Line ends become "\n", as those of a text file do.
    return LINE_END.sub("\n", str(value))


def _number_as_text(value: float, number_format: str) -> str:
    """Write a number as Excel shows it. Formats that round are ignored, so no digit is lost."""
    if PERCENT_FORMAT.fullmatch(number_format):
        return _number_as_text(value * 100, "General") + "%"
    if isinstance(value, int):
        text = str(value)
    else:
        text = np.format_float_positional(value, precision=EXCEL_DIGITS, fractional=False, trim="-")
    if ZERO_PADDED_FORMAT.fullmatch(number_format) and text.isdecimal():
        return text.zfill(len(number_format))
    return text
