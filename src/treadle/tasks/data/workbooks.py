"""Excel's workbooks, read by openpyxl into the cells that a CSV file of each sheet would hold."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
from openpyxl.utils import range_boundaries

from treadle.errors import UserError
from treadle.tasks.data.cells import (
    SAMPLE_RECORDS,
    CellTable,
    Record,
    column_names,
    expected_in,
    find_header,
    gather_cells,
)
from treadle.tasks.data.files import HELD_OUT_NAME, some_of
from treadle.tasks.data.limits import refuse_unless_fitting

EXCEL_DIGITS = 15  # Excel shows and compares no more, so 0.1 + 0.2 is 0.3
EXCEL_ROWS = 2**20
OLD_CONTAINER = b"\xd0\xcf\x11\xe0"  # starts an .xls file, and a workbook with a password
MERGED_RANGE = re.compile(rb"<(?:\w+:)?mergeCell +ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
ERROR_CELL = "an error of the spreadsheet. Mend the cell, or remove the row."
UNSAVED_FORMULA = "a formula whose value was not saved. Open the file in a spreadsheet, recalculate it and save it."


def read_workbook(
    path: Path, expected: Collection[str], *, as_shown: bool
) -> tuple[list[CellTable], list[str]]:
    """The tables of the sheets that hold data, and notices of the others.

    `expected` are column names that mark a row as a header. `as_shown` keeps leading zeros and percent signs.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # about styles and extensions, which do not bear on the cells
            return _read(path, expected, as_shown)
    except UserError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        if isinstance(error, OSError) and error.errno:
            raise UserError(
                f"Cannot read {path}: {error}. Check the file, or copy it again."
            ) from None
        with path.open("rb") as file:
            if file.read(len(OLD_CONTAINER)) == OLD_CONTAINER:
                raise UserError(
                    f"{path} has a password, or is an .xls file. Save it as .xlsx without one."
                ) from None
        raise UserError(
            f"{path} is not a readable Excel workbook ({str(error)[:200]}). Save it again as .xlsx, or if it is "
            "text, give it its true suffix."
        ) from None


def _read(
    path: Path, expected: Collection[str], as_shown: bool
) -> tuple[list[CellTable], list[str]]:
    with zipfile.ZipFile(path) as archive:
        # `zipfile` unpacks no more than a member's stated size, so these sizes cannot understate.
        refuse_unless_fitting(path, sum(member.file_size for member in archive.infolist()))
        is_uncalculated = _asks_for_calculation(archive)
    # openpyxl gives either a cell's formula or its saved value. Both are needed to tell "no value" from "empty".
    with (
        path.open("rb") as first,
        path.open("rb") as second,
        closing(openpyxl.load_workbook(first, read_only=True, keep_links=False)) as formulas,
        closing(_SavedValues(second)) as values,
    ):
        sheets = [_Sheet(path, sheet, values, as_shown) for sheet in formulas.worksheets]
        headers = {sheet: header for sheet in sheets for header in sheet.headers(expected)}
        chosen = _data_sheets(path, headers, expected)
        tables = [sheet.table(headers[sheet], is_uncalculated) for sheet in chosen]
    others = [repr(sheet.title) for sheet in headers if sheet not in chosen]
    notices = []
    if len(chosen) > 1:
        notices.append(
            f"In {path}, these sheets are joined: {some_of([repr(sheet.title) for sheet in chosen])}."
        )
    if others:
        notices.append(
            f"In {path}, these sheets are hidden or have other columns, so are not read: {some_of(others)}."
        )
    return tables, notices


def _asks_for_calculation(archive: zipfile.ZipFile) -> bool:
    """Programs that write formulas without working them out set this mark. A spreadsheet that saves removes it."""
    if "xl/workbook.xml" not in archive.namelist():
        return False
    return re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")) is not None


def _data_sheets(
    path: Path, headers: dict["_Sheet", Record], expected: Collection[str]
) -> list["_Sheet"]:
    """The visible sheets with the most expected columns. If none has any, those with the widest sheet's columns."""
    visible = [sheet for sheet in headers if sheet.is_visible]
    if not visible:
        return []
    hits = {sheet: expected_in(headers[sheet].cells, expected) for sheet in visible}
    names = {
        sheet: {cell.strip().lower() for cell in headers[sheet].cells} - {""} for sheet in visible
    }
    best = max(visible, key=lambda sheet: (len(hits[sheet]), len(names[sheet])))
    if hits[best]:
        chosen = [sheet for sheet in visible if hits[sheet] == hits[best]]
    else:
        chosen = [sheet for sheet in visible if names[sheet] == names[best]]
    held_out = [sheet.title for sheet in chosen if HELD_OUT_NAME.search(sheet.title)]
    if 0 < len(held_out) < len(chosen):
        raise UserError(
            f"{path} mixes held-out data (the sheet {held_out[0]!r}) with other sheets. Save them apart."
        )
    return chosen


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size, and openpyxl would stop at it
    return sheet.iter_rows()


def _merged_cells(sheet: Any) -> dict[int, dict[int, int]]:
    """The last row of each merged range, by its first row's number and then its first column's index."""
    with (
        sheet._get_source() as source
    ):  # openpyxl lists them only if it loads all cells as Python objects
        ranges = MERGED_RANGE.findall(source.read())
    merged: dict[int, dict[int, int]] = {}
    for text in ranges:
        column, first_row, _, last_row = range_boundaries(text.decode())
        if (
            column and first_row and last_row
        ):  # a range of whole rows or columns has no cell to repeat
            merged.setdefault(first_row, {})[column - 1] = last_row
    return merged


def _filled_down(records: Iterable[Record], merged: dict[int, dict[int, int]]) -> Iterator[Record]:
    """Only the first of merged cells stores their value, which holds for each row beside them."""
    above: dict[
        int, tuple[str, int]
    ] = {}  # by the column's index: the text, and the last row that it covers
    for number, texts in records:
        for index, (text, last_row) in above.items():
            if number <= last_row:
                texts.extend([""] * (index + 1 - len(texts)))
                texts[index] = text
        for index, last_row in merged.get(number, {}).items():
            if index < len(texts):
                above[index] = (texts[index], last_row)
        yield Record(number, texts)


class _SavedValues:
    """The same workbook with values in place of formulas. It is read only if there is a formula."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._workbook: Any = None

    def rows(self, title: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        if self._workbook is None:
            self._workbook = openpyxl.load_workbook(
                self._file, read_only=True, data_only=True, keep_links=False
            )
        yield from enumerate(_rows(self._workbook[title]), 1)

    def close(self) -> None:
        if self._workbook is not None:
            self._workbook.close()


class _Sheet:
    def __init__(self, path: Path, sheet: Any, values: _SavedValues, as_shown: bool) -> None:
        self.title = sheet.title
        self.is_visible = sheet.sheet_state == "visible"
        self._path = path
        self._name = f"{path}, sheet {sheet.title!r}"
        self._sheet = sheet
        self._values = values
        self._as_shown = as_shown
        self._faults: dict[tuple[int, int], str] = {}  # by the column's index and the row's number
        self._has_results = False  # some formula has a value other than 0
        self._has_zeros = False
        self._distrusts_zeros = False

    def headers(self, expected: Collection[str]) -> list[Record]:
        """Its header, or none if it is empty."""
        header = find_header(list(itertools.islice(self._records(), SAMPLE_RECORDS)), expected)
        return [header] if header else []

    def table(self, header: Record, is_uncalculated: bool) -> CellTable:
        merged = _merged_cells(self._sheet)
        table = gather_cells(
            self._path, self._name, "row", header, _filled_down(self._records(), merged)
        )
        if is_uncalculated and self._has_zeros and not self._has_results:
            # XlsxWriter, which pandas uses, stores 0 as the value of every formula.
            self._distrusts_zeros = True
            table = gather_cells(
                self._path, self._name, "row", header, _filled_down(self._records(), merged)
            )
        names = column_names(header, max((index + 1 for index, _ in self._faults), default=0))
        faults: dict[str, dict[int, str]] = {}
        for (index, number), problem in self._faults.items():
            faults.setdefault(names[index], {})[number] = problem
        return replace(table, faults=faults)

    def _records(self) -> Iterator[Record]:
        saved_rows = self._values.rows(self.title)
        for number, cells in enumerate(_rows(self._sheet), 1):
            if number > EXCEL_ROWS:
                raise UserError(
                    f"{self._name} has more rows than Excel's {EXCEL_ROWS:,}. Save it as CSV."
                )
            saved = cells
            if any(cell.data_type == "f" for cell in cells):
                saved = next(row for saved_number, row in saved_rows if saved_number == number)
            texts = [
                self._text(cell, saved[index], index, number) for index, cell in enumerate(cells)
            ]
            while texts and not texts[-1].strip():
                texts.pop()
            if texts:
                yield Record(number, texts)

    def _text(self, cell: Any, saved: Any, index: int, number: int) -> str:
        if cell.data_type == "f":
            is_zero = saved.value == 0 and saved.data_type == "n"
            is_unsaved = (
                saved.value is None and saved.data_type == "n"
            )  # an empty text has the type "str"
            if is_unsaved or (is_zero and self._distrusts_zeros):
                self._faults[index, number] = UNSAVED_FORMULA
                return str(getattr(cell.value, "text", cell.value))  # an array formula is an object
            self._has_zeros |= is_zero
            self._has_results |= not is_zero
        if saved.value is None:
            return ""
        if saved.data_type == "e":
            self._faults[index, number] = ERROR_CELL
        return _as_text(saved.value, saved.number_format if self._as_shown else "General")


def _as_text(value: Any, number_format: str) -> str:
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
    # A carriage return is stored as this escape. Line ends become "\n", as those of a text file do.
    return re.sub(r"_x000D_\n?|\r\n?", "\n", str(value))


def _number_as_text(value: float, number_format: str) -> str:
    """Formats that round are ignored, so that no digit is lost."""
    if re.fullmatch(r"[#0.,]+ ?%", number_format):
        return _number_as_text(value * 100, "General") + "%"
    if isinstance(value, int):
        text = str(value)
    else:
        text = np.format_float_positional(value, precision=EXCEL_DIGITS, fractional=False, trim="-")
    if re.fullmatch("0{2,}", number_format) and text.isdecimal():  # such as a postcode
        return text.zfill(len(number_format))
    return text
