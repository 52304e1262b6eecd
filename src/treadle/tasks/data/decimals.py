"""Numbers with decimal commas and thousands separators.

`1,5` and `1.234,5` show that the comma is the decimal mark, and `1.5` and `1,234.5` that the point is. `1,234` and
`1.234` show nothing. They follow the other numbers of their column, or else those of their file, and are never guessed.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.tasks.data.cells import CellTable, is_blank, matches

COMMA = ","
POINT = "."
OTHER_MARK = {COMMA: POINT, POINT: COMMA}
SIGN = "[-+\u2212]?"
SPACERS = "\\p{Zs}'\u2019"  # between thousands, whichever the decimal mark
PLAIN_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
LIST_OF_NUMBERS = r"-?\d+(,\s*-?\d+){2,}|-?\d+,\s+-?\d+"
NO_LIST = (
    SIGN + r"(\d+,0(\d|\d{3,})|0,\d{3,}|\d{1,3}(\.\d{3})+,\d+)"
)  # nobody writes two whole numbers like this
DECIMAL = r"(\d+|\d{1,3}(\.\d{3})+),(\d\d?|\d{4,})"  # three places might be thousands
WITH_SYMBOL = (
    rf"{SIGN}({DECIMAL}\p{{Zs}}?[%\p{{Sc}}]|\p{{Sc}}\p{{Zs}}?{DECIMAL})"  # a percentage or money
)
UNCLEAR = (
    "which is a thousand times larger if that mark separates thousands than if it is the decimal mark, and the "
    "other numbers do not tell. Write it with a decimal point and no thousands separator, such as 1500 or 1.5."
)
FAULTS_KEPT = 100  # of a column: enough that one is left when totals rows are gone


def _number(mark: str) -> str:
    """The pattern of a number whose decimal mark is `mark`."""
    grouped = rf"[1-9]\d{{0,2}}([{OTHER_MARK[mark]}{SPACERS}]\d{{3}})+"
    return rf"{SIGN}((\d+|{grouped})([{mark}]\d+)?|[{mark}]\d+)(e[-+]?\d+)?"


class NumberColumn:
    """Which cells of a column of text are numbers under each decimal mark."""

    def __init__(self, cells: pyarrow.ChunkedArray) -> None:
        self.cells = cells
        self.fits = {mark: matches(cells, _number(mark)) for mark in OTHER_MARK}
        self.is_unclear = matches(cells, SIGN + r"[1-9]\d{0,2}[.,]\d{3}")
        self.marks = {
            mark for mark in OTHER_MARK if (self.fits[mark] & ~self.fits[OTHER_MARK[mark]]).any()
        }

    def holds(self, mark: str) -> np.ndarray:
        return pyarrow.compute.match_substring(self.cells, mark).fill_null(False).to_numpy()

    def is_numeric(self) -> bool:
        return bool((self.fits[COMMA] | self.fits[POINT] | is_blank(self.cells)).all())

    def rewritten(self, mark: str, where: np.ndarray) -> pyarrow.ChunkedArray:
        """The column, with these cells written as Python would read them."""
        plain = pyarrow.compute.replace_substring_regex(
            self.cells, f"[{OTHER_MARK[mark]}{SPACERS}]", ""
        )
        plain = pyarrow.compute.replace_substring(plain, COMMA, POINT)
        plain = pyarrow.compute.replace_substring(plain, "\u2212", "-")
        return pyarrow.compute.if_else(where, plain, self.cells)

    def plain(
        self, marks: Collection[str], delimiter: str
    ) -> tuple[pyarrow.ChunkedArray, np.ndarray]:
        """The column with decimal points and no thousands separators, and which of its cells could not be decided.

        `marks` are the decimal marks that the whole file shows.
        """
        marks = self.marks or marks
        by_comma = self.fits[COMMA] & ~self.fits[POINT]
        undecided = self.is_unclear.copy()
        if set(marks) == {COMMA}:
            by_comma = self.fits[COMMA].copy()
            undecided[:] = False
        elif set(marks) == {POINT}:
            undecided[:] = False
        elif not marks:
            # `1.234` is the ordinary decimal, unless it stands beside `987` in a file with semicolons.
            is_suspect = delimiter == ";" and matches(self.cells, SIGN + r"\d{3}").any()
            undecided &= self.holds(COMMA) | is_suspect
        if not delimiter:
            # A spreadsheet or a program wrote the real numbers here, with points. Only typed text has commas.
            is_real = matches(self.cells, PLAIN_NUMBER)
            by_comma &= ~is_real
            undecided = self.is_unclear & ~is_real & (set(self.marks) != {COMMA})
        by_point = self.fits[POINT] & ~by_comma & ~undecided
        cells = pyarrow.compute.if_else(
            by_comma, self.rewritten(COMMA, by_comma), self.rewritten(POINT, by_point)
        )
        return cells, undecided


def _needs_a_look(table: CellTable) -> bool:
    """Most files have only plain numbers, and are spared the work."""
    unusual = "\u2212.*|" + rf"[-+]?[\d.]*[,{SPACERS}]\d[-+e\d.,{SPACERS}]*"
    return table.delimiter == ";" or any(
        matches(column, unusual).any() for column in table.cells.columns
    )


def _changed(
    table: CellTable,
    columns: Mapping[str, pyarrow.ChunkedArray],
    undecided: Mapping[str, np.ndarray],
) -> CellTable:
    cells = pyarrow.table(
        {name: columns.get(name, table.cells[name]) for name in table.column_names}
    )
    faults = dict(table.faults)
    for name, is_undecided in undecided.items():
        numbers = table.numbers[is_undecided][:FAULTS_KEPT].tolist()
        faults[name] = dict.fromkeys(numbers, UNCLEAR) | faults.get(name, {})
    return replace(table, cells=cells, faults=faults)


def with_plain_numbers(table: CellTable) -> CellTable:
    """For a log, whose cells are meant as numbers. An undecided cell is a fault of its column."""
    if not _needs_a_look(table):
        return table
    columns = {name: NumberColumn(table.cells[name]) for name in table.column_names}
    marks = {mark for column in columns.values() for mark in column.marks}
    plain = {}
    undecided = {}
    for name, column in columns.items():
        plain[name], undecided[name] = column.plain(marks, table.delimiter)
    return _changed(table, plain, undecided)


def with_decimal_points(
    table: CellTable, prompts: Collection[str], answers: Collection[str]
) -> tuple[CellTable, list[str]]:
    """For a language model's rows, whose cells are text: only decimal commas are rewritten. Also returns notices.

    `1,3` may be a list of two choices. Spreadsheets write semicolons exactly where the comma is the decimal mark, so
    there it is a number. Under another delimiter, some cell of the column has to rule out a list.
    """
    if not _needs_a_look(table):
        return table, []
    columns = {
        name: NumberColumn(table.cells[name]) for name in table.column_names if name not in prompts
    }
    columns = {name: column for name, column in columns.items() if not _has_lists(column)}
    marks = {mark for column in columns.values() for mark in column.marks}
    plain = {}
    undecided = {}
    notices = []
    for name, column in columns.items():
        if table.delimiter != ";" and not (
            column.is_numeric() and matches(column.cells, NO_LIST).any()
        ):
            if name in answers and column.marks == {COMMA} and column.is_numeric():
                notices.append(
                    f"In {table.name}, '{name}' has cells such as 1,5, which may be lists and stay as they are. If "
                    "they are numbers, write them with decimal points, or save as CSV with semicolons."
                )
            continue
        cells, is_undecided = column.plain(marks, table.delimiter)
        if name in answers:
            undecided[name] = is_undecided
        shown = column.marks or marks
        # Whole numbers with spaces between them may be anything, such as a telephone number.
        is_rewritten = (column.holds(COMMA) | column.holds(POINT)) & (COMMA in shown)
        plain[name] = _amounts_with_points(
            pyarrow.compute.if_else(is_rewritten, cells, column.cells)
        )
    changed = [f"'{name}'" for name, cells in plain.items() if not cells.equals(table.cells[name])]
    if changed:
        notices.append(
            f"In {table.name}, the numbers in {', '.join(changed)} are read with decimal commas."
        )
    return _changed(table, plain, undecided), notices


def _amounts_with_points(cells: pyarrow.ChunkedArray) -> pyarrow.ChunkedArray:
    """Spreadsheets save percentages and money as they show them: `12,5%` becomes `12.5%`."""
    rewritten = pyarrow.compute.replace_substring(cells, POINT, "")
    rewritten = pyarrow.compute.replace_substring(rewritten, COMMA, POINT)
    return pyarrow.compute.if_else(matches(cells, WITH_SYMBOL), rewritten, cells)


def _has_lists(column: NumberColumn) -> bool:
    return bool((matches(column.cells, LIST_OF_NUMBERS) & ~column.fits[POINT]).any())


def as_floats(column: pyarrow.ChunkedArray) -> np.ndarray:
    """The plain numbers in a column of text, and NaN for its other cells."""
    numbers = pyarrow.compute.if_else(matches(column, PLAIN_NUMBER), column, None)
    return pyarrow.compute.utf8_trim_whitespace(numbers).cast(pyarrow.float64()).to_numpy()
