"""Finds the rows of totals, subtotals and averages that spreadsheets put among the data.

A word such as "Total" alone decides nothing, since it may be a real prompt. The rest of the row has
to agree: it holds no other text, and its numbers are sums or other aggregates of their columns, or
it lacks what every real row has.

`find_totals` first picks candidates by the kinds of their cells, and then checks the numbers of
each. All masks are boolean arrays of shape [rows]. A scope is an array of the indices of the rows
that a candidate may aggregate.
"""

import numbers
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.tasks.data.cells import matches
from treadle.tasks.data.decimals import PLAIN_NUMBER, as_floats
from treadle.tasks.data.files import abridged
from treadle.tasks.data.total_labels import (
    LABEL,
    LABEL_LENGTH_LIMIT,
    MEAN_WORDS,
    SUM_WORDS,
    is_bare_label,
    is_sum_label,
)

_COLUMN_LETTERS = r"\$?[A-Z]+\$?"
_FUNCTIONS = "SUM|AVERAGE|SUBTOTAL|COUNTA?|MIN|MAX|MEDIAN"
# =SUM(B2:B9) or =SUBTOTAL(9,B2:B9), where the workbook has no value for it
FORMULA = rf"=({_FUNCTIONS})\((\d+,)?{_COLUMN_LETTERS}\d+:{_COLUMN_LETTERS}\d+\)"
# The end of =SUM(B2:D2), which is over one row and so says nothing about the other rows
ROW_FORMULA = re.compile(rf"(?P<row>\d+):{_COLUMN_LETTERS}(?P=row)\)")

# The $ of $20
CURRENCY = r"\p{Sc}\p{Zs}?"
# The end of 12% or 3 rows
UNIT = r"\p{Zs}?[%\p{Sc}]|\p{Zs}[a-z]+"
# 1,234.5
_WITH_THOUSANDS = r"-?\d{1,3}(,\d{3})+(\.\d+)?"
# 12,50
_WITH_CENTS = r"-?\d+,\d\d"
NUMBER = f"({CURRENCY})?({PLAIN_NUMBER}|{_WITH_THOUSANDS}|{_WITH_CENTS})({UNIT})?|{FORMULA}"
# A number, a date or a time
STARTS_WITH_DIGIT = r"[-+.]?\d.*"
# What stands where there is nothing to add up: dashes, nothing at all, or a word for it
NOTHING = "[-\u2013\u2014]*|nan|n/a"
SUBTOTAL_WORDS = re.compile("sub|sous|zwischen|teil", re.IGNORECASE)

# What holds for this share of a column's cells is taken to be its rule.
MOSTLY = 0.8
# Above this many rows at the end, only a row that is labelled as a sum can be a candidate.
FOOTER_ROWS = 10

Aggregate = Callable[[np.ndarray], Any]
# The statistics other than sums, by the pattern of their labels.
STATISTICS: dict[str, Aggregate] = {
    MEAN_WORDS: np.mean,
    "median": np.median,
    "min(imum)?": np.min,
    "max(imum)?": np.max,
    "count|anzahl": len,
}


class Totals(NamedTuple):
    """The indices of the rows of totals, and notices that name them and any doubtful row."""

    rows: list[int]
    notices: list[str]


class _Column:
    """A column of text, with a mask for each kind of cell."""

    def __init__(self, cells: pyarrow.ChunkedArray, *, is_prompt: bool, is_answer: bool) -> None:
        self.cells = cells
        self.is_prompt = is_prompt
        self.is_answer = is_answer
        # The two conditions spare a column of numbers the further patterns.
        self.is_number = matches(cells, NUMBER)
        self.is_empty = np.zeros(len(cells), bool)
        if not self.is_number.all():
            self.is_empty = matches(cells, NOTHING)
        self.is_text = ~self.is_empty & ~self.is_number
        self.is_label = self.is_text
        if self.is_text.any():
            self.is_label = self.is_text & matches(cells, LABEL)

    @cached_property
    def values(self) -> np.ndarray:
        """Each cell's number, [rows], or NaN if it has none."""
        decoration = f",|^{CURRENCY}|({UNIT})$"
        return as_floats(pyarrow.compute.replace_substring_regex(self.cells, decoration, ""))

    @cached_property
    def is_required(self) -> bool:
        """True if real rows fill this column. The one row that is in question does not count."""
        filled = np.count_nonzero(~self.is_empty)
        return bool(filled >= max(1, MOSTLY * (len(self.cells) - 1)))

    @cached_property
    def holds_numbers_or_times(self) -> bool:
        """True if the column's data are numbers or times, among which a label cannot be data."""
        if self.is_prompt:
            return False
        numeric = np.count_nonzero(matches(self.cells, STARTS_WITH_DIGIT))
        ordinary = np.count_nonzero(~self.is_label & ~self.is_empty)
        return bool(numeric > 0 and numeric >= MOSTLY * ordinary)

    def text(self, row: int) -> str:
        """Return one cell, without the spaces around it."""
        return self.cells[row].as_py().strip()

    def is_missing(self, row: int) -> bool:
        """Return whether this row leaves the column empty, although real rows fill it."""
        return bool(self.is_empty[row]) and self.is_required

    def is_aggregate(self, row: int, scope: np.ndarray, aggregate: Aggregate) -> bool:
        """Return whether the row's number is this aggregate of the scope, up to its rounding."""
        text = self.text(row)
        if text.startswith("="):
            # A formula over a column stands for that column's aggregate.
            return not ROW_FORMULA.search(text)
        values = self.values[scope]
        values = values[~np.isnan(values)]
        if len(values) == 0:
            # A spreadsheet adds up text to 0, or counts it.
            return self.values[row] in (0, len(scope))
        tolerance = _rounding_error(text)
        if aggregate is np.sum:
            # The cells that were added up may have been rounded as well.
            tolerance *= 1 + np.sqrt(len(values))
        expected = aggregate(values)
        return bool(np.isclose(expected, self.values[row], rtol=1e-6, atol=tolerance + 1e-9))


def _rounding_error(number: str) -> float:
    """Return half a unit of the last decimal place, or 0 for a whole number."""
    decimals = re.search(r"\.(?P<digits>\d+)\D*$", number)
    if decimals is None:
        return 0.0
    return 0.5 * 10.0 ** -len(decimals["digits"])


@dataclass(frozen=True)
class _Candidate:
    """A row that may hold totals.

    Attributes:
        row: Its index.
        columns: All columns of its table.
        data_rows: The ascending indices of the rows that are known to be real.
        previous_total: The index of the nearest row of totals above it, or -1 if there is none.
    """

    row: int
    columns: list[_Column]
    data_rows: np.ndarray
    previous_total: int

    @cached_property
    def data_rows_above(self) -> int:
        """The number of real rows above this one."""
        return int(np.searchsorted(self.data_rows, self.row))

    @cached_property
    def label_columns(self) -> list[_Column]:
        """The columns in which this row has a label."""
        return [column for column in self.columns if column.is_label[self.row]]

    @cached_property
    def _number_columns(self) -> list[_Column]:
        return [column for column in self.columns if column.is_number[self.row]]

    @property
    def label(self) -> str:
        """The row's first label, or "" if it has none."""
        if not self.label_columns:
            return ""
        return self.label_columns[0].text(self.row)

    @property
    def _is_footer(self) -> bool:
        return self.data_rows_above == len(self.data_rows)

    @property
    def _lacks_cells(self) -> bool:
        return any(column.is_missing(self.row) for column in self.columns)

    def is_total(self) -> bool:
        """Return whether the row's cells show that it holds totals."""
        if self.label_columns:
            return self._is_labelled_total()
        return any(self._has_unlabelled_sums(scope) for scope in self._scopes())

    def _scopes(self) -> list[np.ndarray]:
        """Return what the row may cover: the rows since the last total, all above it, or all."""
        group_start = np.searchsorted(self.data_rows, self.previous_total)
        above = self.data_rows[: self.data_rows_above]
        scopes = (above[group_start:], above, self.data_rows)
        return [scope for scope in scopes if len(scope) > 0]

    def _is_labelled_total(self) -> bool:
        label_column = self.label_columns[0]
        prompt_columns = [column for column in self.columns if column.is_prompt]
        has_prompt = any(not column.is_empty[self.row] for column in prompt_columns)
        if not (is_sum_label(self.label) or self._is_footer):
            # Words such as "max" are common in data, and statistics stand below the data.
            return False
        if has_prompt and not label_column.is_prompt:
            # The word is the answer to a prompt.
            return False
        if label_column.is_prompt and len(self.label_columns) > 1:
            # This is a row such as the prompt "Total" with the answer "Summe".
            return False

        if label_column.holds_numbers_or_times:
            return True
        if any(column.is_missing(self.row) for column in prompt_columns):
            return True
        if not self._number_columns:
            return self._is_footer and self._lacks_cells and is_bare_label(self.label)
        statistic = _statistic_named(self.label)
        if statistic:
            return any(self._has_statistics(scope, statistic) for scope in self._scopes())
        return any(self._has_sums(scope) for scope in self._scopes())

    def _has_statistics(self, scope: np.ndarray, statistic: Aggregate) -> bool:
        agreeing = self._columns_with(scope, statistic)
        if len(agreeing) < len(self._number_columns) / 2:
            return False
        follows_total = self.previous_total >= 0 and self.row == self.previous_total + 1
        return follows_total or any(map(self._is_unlike_data, agreeing))

    def _has_sums(self, scope: np.ndarray) -> bool:
        sums = self._columns_with(scope, np.sum)
        # A row of totals often has the mean or the count of a column that cannot be added up.
        agreeing = self._columns_with(scope, np.sum, np.mean, len)
        if len(agreeing) < len(self._number_columns) / 2:
            return False
        is_unlike_data = any(map(self._is_unlike_data, agreeing))
        if not is_bare_label(self.label):
            # "Total disaster" may be a prompt.
            return bool(sums) and is_unlike_data
        if self._is_footer:
            return bool(sums) or is_unlike_data
        if SUBTOTAL_WORDS.search(self.label):
            return bool(sums)
        # Amid the data, a sum of a single number may be chance.
        return any(np.count_nonzero(column.values[scope]) > 1 for column in sums)

    def _has_unlabelled_sums(self, scope: np.ndarray) -> bool:
        if len(scope) < 2:
            return False
        for column in self._number_columns:
            if not self._holds_any(column, scope, (np.sum, np.mean)):
                return False
        sums = self._columns_with(scope, np.sum)
        distinct_sums = [column for column in sums if self._is_unlike_data(column)]
        if self._lacks_cells:
            return len(distinct_sums) >= 1
        # A row that lacks nothing may be real, as in a log at rest. Two true sums are no chance.
        return len(distinct_sums) >= 2 and len(scope) > 2

    def _columns_with(self, scope: np.ndarray, *aggregates: Aggregate) -> list[_Column]:
        """Return the columns in which the row's number is one of these aggregates of the scope."""
        columns = self._number_columns
        return [column for column in columns if self._holds_any(column, scope, aggregates)]

    def _holds_any(
        self, column: _Column, scope: np.ndarray, aggregates: Iterable[Aggregate]
    ) -> bool:
        return any(column.is_aggregate(self.row, scope, aggregate) for aggregate in aggregates)

    def _is_unlike_data(self, column: _Column) -> bool:
        """Return whether no real row has this row's number in the column.

        In a column of grades or classes, a real row's number is often a sum or a mean by chance.
        """
        return column.values[self.row] not in column.values[self.data_rows]


def _statistic_named(label: str) -> Aggregate | None:
    for words, statistic in STATISTICS.items():
        if re.fullmatch(rf"\W*({words})\W*", label, re.IGNORECASE):
            return statistic
    return None


def find_totals(
    table: pyarrow.Table,
    place: Callable[[int], str],
    prompts: Collection[str] = (),
    answers: Collection[str] = (),
) -> Totals:
    """Find the rows of totals in a table.

    Args:
        table: Columns of text.
        place: It says where the row at an index stands, for the notices.
        prompts: The columns in which any word may be data.
        answers: The columns with the answers to these.
    """
    if table.num_rows < 2:
        return Totals([], [])
    last_row = table.num_rows - 1
    columns = [
        _Column(table[name], is_prompt=name in prompts, is_answer=name in answers)
        for name in table.column_names
    ]
    is_candidate = _candidate_mask(columns, table.num_rows)
    if _has_lone_sum_label(columns, last_row):
        is_candidate[last_row] = True

    data_rows = np.flatnonzero(~is_candidate)
    total_rows = []
    previous_total = -1
    doubts = []
    for row in np.flatnonzero(is_candidate).tolist():
        candidate = _Candidate(row, columns, data_rows, previous_total)
        if candidate.is_total():
            total_rows.append(row)
            previous_total = row
            continue
        data_rows = np.insert(data_rows, candidate.data_rows_above, row)
        if row == last_row and is_bare_label(candidate.label):
            doubts.append(
                f"{place(row)} looks like a row of totals, but its cells do not show that, so it "
                "is kept as data. If it is no data, remove it."
            )
    return Totals(total_rows, _left_out_notices(total_rows, place) + doubts)


def _candidate_mask(columns: list[_Column], row_count: int) -> np.ndarray:
    """Mark the rows with no text but labels, or without a text that real rows have."""
    has_label = np.zeros(row_count, bool)
    has_sum_label = np.zeros(row_count, bool)
    has_other_text = np.zeros(row_count, bool)
    lacks_text = np.zeros(row_count, bool)
    for column in columns:
        has_label |= column.is_label
        if column.is_label.any():
            has_sum_label |= column.is_label & matches(column.cells, f".*({SUM_WORDS}).*")
        has_other_text |= column.is_text & ~column.is_label
        # Such a column holds the prompt, for example, or the time.
        is_text_column = column.is_prompt or column.is_text.sum() > column.is_number.sum()
        if is_text_column and column.is_required:
            lacks_text |= column.is_empty

    is_near_end = np.arange(row_count) >= row_count - FOOTER_ROWS
    may_be_footer = (has_label | lacks_text) & is_near_end
    is_candidate = (has_sum_label | may_be_footer) & ~has_other_text
    if is_candidate.sum() > max(3, row_count / 2):
        # Such rows are what this table is made of.
        return np.zeros(row_count, bool)
    # The last row may hold sums with no other sign of it.
    is_candidate[-1] = not has_other_text[-1]
    return is_candidate


def _has_lone_sum_label(columns: list[_Column], row: int) -> bool:
    """Return whether a plain "Total" is the only text among the row's prompt and answer.

    Such a row may have a date or a remark as well, in a column that is not learned from.
    """
    answer_columns = [column for column in columns if column.is_answer]
    prompt_columns = [column for column in columns if column.is_prompt]
    if not answer_columns:
        return False
    texts = [column.text(row) for column in answer_columns + prompt_columns if column.is_text[row]]
    return len(texts) == 1 and is_bare_label(texts[0]) and is_sum_label(texts[0])


def _left_out_notices(rows: list[int], place: Callable[[int], str]) -> list[str]:
    if not rows:
        return []
    first_place = place(rows[0])
    if len(rows) == 1:
        return [f"{first_place} is a row of totals, and is left out."]
    # A place ends with the row's number, which is enough for the later ones.
    other_numbers = [place(row).rpartition(" ")[2] for row in rows[1:]]
    return [f"These rows of totals are left out: {first_place}, {abridged(other_numbers)}."]


def as_text_table(rows: Iterable[dict[str, Any]], names: Collection[str]) -> pyarrow.Table:
    """Convert rows of any values to the table of text that `find_totals` takes."""
    columns: dict[str, list[str]] = {name: [] for name in names}
    for row in rows:
        for name, cells in columns.items():
            # A `Row`'s own `get` would also find the column under another spelling.
            cells.append(_as_cell(dict.get(row, name)))
    arrays = {name: pyarrow.array(cells, pyarrow.string()) for name, cells in columns.items()}
    return pyarrow.table(arrays)


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, str) and len(value) < LABEL_LENGTH_LIMIT:
        # Arrow would refuse half of a Unicode character.
        return value.encode(errors="replace").decode()
    # For a long or nested value it only matters that it is neither a number nor a label.
    return "text"
