"""Reads numbers with decimal commas and thousands separators.

`1,5` and `1.234,5` show that the comma is the decimal mark, and `1.5` and `1,234.5` that the point
is. `1,234` and `1.234` are ambiguous. They follow the other numbers of their column, or else those
of their file, and are never guessed.

Arrow reads the patterns. It has no verbose mode, so they are built from named parts. All masks are
boolean arrays of shape [rows].
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.tasks.data.cells import CellTable, is_blank, matches

COMMA = ","
POINT = "."
OTHER_MARK = {COMMA: POINT, POINT: COMMA}
UNICODE_MINUS = "\u2212"
SIGN = f"[-+{UNICODE_MINUS}]?"
EXPONENT = r"(e[-+]?\d+)?"
# Spaces and apostrophes separate thousands, whichever the decimal mark is.
SPACERS = "\\p{Zs}'\u2019"

# -1.5e3, as Python reads it
PLAIN_NUMBER = rf"[-+]?(\d+\.?\d*|\.\d+){EXPONENT}"
# 1,234 or 1.234
AMBIGUOUS_NUMBER = rf"{SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}"
# 987
THREE_DIGITS = rf"{SIGN}\d{{3}}"
# 1,5 or 1 500, or anything after a Unicode minus
UNUSUAL_NUMBER = rf"{UNICODE_MINUS}.*|[-+]?[\d.]*[,{SPACERS}]\d[-+e\d.,{SPACERS}]*"
# 1,2,3 or 1, 2
LIST_OF_NUMBERS = r"-?\d+(,\s*-?\d+){2,}|-?\d+,\s+-?\d+"

# 1.234.567
_POINT_GROUPS = r"\d{1,3}(\.\d{3})+"
# 1,05 or 0,125 or 1.234,5. Nobody writes a list of two whole numbers like that.
SURELY_NO_LIST = rf"{SIGN}(\d+,0(\d|\d{{3,}})|0,\d{{3,}}|{_POINT_GROUPS},\d+)"

# 12,5 or 1.234,50. With three places after it, the comma might separate thousands.
_COMMA_DECIMAL = rf"(\d+|{_POINT_GROUPS}),(\d\d?|\d{{4,}})"
_SYMBOL_AFTER = r"\p{Zs}?[%\p{Sc}]"
_CURRENCY_BEFORE = r"\p{Sc}\p{Zs}?"
# 12,5% or €3,5
COMMA_AMOUNT = f"{SIGN}({_COMMA_DECIMAL}{_SYMBOL_AFTER}|{_CURRENCY_BEFORE}{_COMMA_DECIMAL})"

AMBIGUOUS_FAULT = (
    "which is a thousand times larger if that mark separates thousands than if it is the decimal "
    "mark, and the other numbers do not tell. Write it with a decimal point and no thousands "
    "separator, such as 1500 or 1.5."
)
# A column keeps this many faults, which is enough for one to be left when rows of totals are gone.
FAULTS_KEPT = 100


def _number_pattern(mark: str) -> str:
    """Return the pattern of a number whose decimal mark is `mark`."""
    separator = f"[{OTHER_MARK[mark]}{SPACERS}]"
    grouped = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+"
    fraction = rf"[{mark}]\d+"
    return rf"{SIGN}((\d+|{grouped})({fraction})?|{fraction}){EXPONENT}"


class _Conversion(NamedTuple):
    """A column with plain numbers, and the mask of its cells that could not be decided."""

    cells: pyarrow.ChunkedArray
    is_undecided: np.ndarray


class _NumberColumn:
    """A column of text, with which of its cells are numbers under each decimal mark."""

    def __init__(self, cells: pyarrow.ChunkedArray) -> None:
        self.cells = cells
        self._fits_comma = matches(cells, _number_pattern(COMMA))
        self._fits_point = matches(cells, _number_pattern(POINT))
        self._is_ambiguous = matches(cells, AMBIGUOUS_NUMBER)
        # The decimal marks that some cell of this column proves.
        self.marks: set[str] = set()
        if (self._fits_comma & ~self._fits_point).any():
            self.marks.add(COMMA)
        if (self._fits_point & ~self._fits_comma).any():
            self.marks.add(POINT)

    def contains(self, mark: str) -> np.ndarray:
        """Return the mask of the cells that have this character."""
        return pyarrow.compute.match_substring(self.cells, mark).fill_null(False).to_numpy()

    def is_numeric(self) -> bool:
        """Return whether every cell is a number or blank."""
        return bool((self._fits_comma | self._fits_point | is_blank(self.cells)).all())

    def has_lists(self) -> bool:
        """Return whether some cell can only be a list of numbers."""
        return bool((matches(self.cells, LIST_OF_NUMBERS) & ~self._fits_point).any())

    def marks_to_follow(self, file_marks: set[str]) -> set[str]:
        """Return the column's decimal marks or, if it shows none, those of the whole file."""
        if self.marks:
            return self.marks
        return file_marks

    def convert(self, file_marks: set[str], delimiter: str) -> _Conversion:
        """Write the column's numbers with decimal points and without thousands separators."""
        marks = self.marks_to_follow(file_marks)
        if marks == {COMMA}:
            reads_comma = self._fits_comma
        else:
            reads_comma = self._fits_comma & ~self._fits_point

        if delimiter:
            is_undecided = self._undecided_in_csv(marks, delimiter)
        else:
            # A spreadsheet or a program wrote the real numbers here, with points. Only text that
            # someone typed has commas.
            is_typed = ~matches(self.cells, PLAIN_NUMBER)
            reads_comma = reads_comma & is_typed
            is_undecided = self._is_ambiguous & is_typed
            if self.marks == {COMMA}:
                is_undecided = np.zeros_like(is_undecided)

        reads_point = self._fits_point & ~reads_comma & ~is_undecided
        cells = pyarrow.compute.if_else(reads_point, self._as_plain(POINT), self.cells)
        cells = pyarrow.compute.if_else(reads_comma, self._as_plain(COMMA), cells)
        return _Conversion(cells, is_undecided)

    def _undecided_in_csv(self, marks: set[str], delimiter: str) -> np.ndarray:
        if len(marks) == 1:
            return np.zeros_like(self._is_ambiguous)
        if len(marks) > 1:
            return self._is_ambiguous
        # Nothing shows the mark. Then `1.234` is the ordinary decimal, unless it stands beside
        # `987` in a file with semicolons.
        if delimiter == ";" and matches(self.cells, THREE_DIGITS).any():
            return self._is_ambiguous
        return self._is_ambiguous & self.contains(COMMA)

    def _as_plain(self, mark: str) -> pyarrow.ChunkedArray:
        """Rewrite every cell as Python would read it, if `mark` is its decimal mark."""
        separator = f"[{OTHER_MARK[mark]}{SPACERS}]"
        plain = pyarrow.compute.replace_substring_regex(self.cells, separator, "")
        plain = pyarrow.compute.replace_substring(plain, COMMA, POINT)
        return pyarrow.compute.replace_substring(plain, UNICODE_MINUS, "-")


def with_plain_numbers(table: CellTable) -> CellTable:
    """Convert a log, whose cells are all meant as numbers. An undecided cell becomes a fault."""
    if not _may_need_converting(table):
        return table
    columns = {name: _NumberColumn(table.cells[name]) for name in table.column_names}
    file_marks = _marks_in(columns.values())
    converted = {}
    undecided = {}
    for name, column in columns.items():
        conversion = column.convert(file_marks, table.delimiter)
        converted[name] = conversion.cells
        undecided[name] = conversion.is_undecided
    return _with_columns(table, converted, undecided)


def with_decimal_points(
    table: CellTable, prompts: Collection[str], answers: Collection[str]
) -> tuple[CellTable, list[str]]:
    """Convert a language model's rows, and return notices that say what was converted.

    These cells are text, so only numbers with decimal commas are rewritten, and never in the
    columns `prompts`. An undecided cell becomes a fault only in the columns `answers`.
    """
    if not _may_need_converting(table):
        return table, []
    columns = _columns_without_lists(table, prompts)
    file_marks = _marks_in(columns.values())
    converted = {}
    undecided = {}
    notices = []
    for name, column in columns.items():
        if _may_be_pairs(column, table.delimiter):
            if name in answers and column.marks == {COMMA} and column.is_numeric():
                notices.append(
                    f"In {table.name}, '{name}' has cells such as 1,5, which may be lists and stay "
                    "as they are. If they are numbers, write them with decimal points, or save as "
                    "CSV with semicolons."
                )
            continue
        conversion = column.convert(file_marks, table.delimiter)
        if name in answers:
            undecided[name] = conversion.is_undecided
        cells = column.cells
        if COMMA in column.marks_to_follow(file_marks):
            # Whole numbers with spaces between them may be anything, such as a telephone number.
            has_mark = column.contains(COMMA) | column.contains(POINT)
            cells = pyarrow.compute.if_else(has_mark, conversion.cells, cells)
        converted[name] = _amounts_with_points(cells)

    changed = [name for name, cells in converted.items() if not cells.equals(table.cells[name])]
    if changed:
        names = ", ".join(f"'{name}'" for name in changed)
        notices.append(f"In {table.name}, the numbers in {names} are read with decimal commas.")
    return _with_columns(table, converted, undecided), notices


def as_floats(column: pyarrow.ChunkedArray) -> np.ndarray:
    """Return the plain numbers in a column of text, [rows], with NaN for its other cells."""
    numbers = pyarrow.compute.if_else(matches(column, PLAIN_NUMBER), column, None)
    return pyarrow.compute.utf8_trim_whitespace(numbers).cast(pyarrow.float64()).to_numpy()


def _may_need_converting(table: CellTable) -> bool:
    """Return False for a file with only plain numbers, which most are, to spare it the work."""
    if table.delimiter == ";":
        return True
    return any(matches(column, UNUSUAL_NUMBER).any() for column in table.cells.columns)


def _marks_in(columns: Iterable[_NumberColumn]) -> set[str]:
    marks: set[str] = set()
    for column in columns:
        marks |= column.marks
    return marks


def _columns_without_lists(table: CellTable, prompts: Collection[str]) -> dict[str, _NumberColumn]:
    columns = {}
    for name in table.column_names:
        if name in prompts:
            continue
        column = _NumberColumn(table.cells[name])
        if not column.has_lists():
            columns[name] = column
    return columns


def _may_be_pairs(column: _NumberColumn, delimiter: str) -> bool:
    """Return whether `1,3` in this column may be a list of two choices, and not a number."""
    # Spreadsheets write semicolons exactly where the comma is the decimal mark.
    if delimiter == ";":
        return False
    if not column.is_numeric():
        return True
    return not matches(column.cells, SURELY_NO_LIST).any()


def _amounts_with_points(cells: pyarrow.ChunkedArray) -> pyarrow.ChunkedArray:
    """Turn `12,5%` into `12.5%`. Spreadsheets save percentages and money as they show them."""
    rewritten = pyarrow.compute.replace_substring(cells, POINT, "")
    rewritten = pyarrow.compute.replace_substring(rewritten, COMMA, POINT)
    return pyarrow.compute.if_else(matches(cells, COMMA_AMOUNT), rewritten, cells)


def _with_columns(
    table: CellTable,
    converted: Mapping[str, pyarrow.ChunkedArray],
    undecided: Mapping[str, np.ndarray],
) -> CellTable:
    """Return the table with the converted columns, and with a fault for each undecided cell."""
    columns = {name: converted.get(name, table.cells[name]) for name in table.column_names}
    faults = dict(table.faults)
    for name, is_undecided in undecided.items():
        numbers = table.numbers[is_undecided][:FAULTS_KEPT].tolist()
        faults[name] = dict.fromkeys(numbers, AMBIGUOUS_FAULT) | faults.get(name, {})
    return replace(table, cells=pyarrow.table(columns), faults=faults)
