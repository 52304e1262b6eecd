"""Finds the rows of totals, subtotals and averages that spreadsheets put among the data.

A word such as "Total" alone decides nothing, since it may be a real prompt. The rest of the row has to agree: it holds
no other text, and its numbers are sums or other aggregates of their columns, or it lacks what every real row has.
"""

import numbers
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from treadle.tasks.data.cells import matches
from treadle.tasks.data.decimals import PLAIN_NUMBER, as_floats
from treadle.tasks.data.files import some_of
from treadle.tasks.data.labels import LABEL, MEAN_WORDS, SUM_WORDS, is_bare_label, is_sum_label

# A formula that its workbook has no value for. One over a single column stands for that column's aggregate.
FORMULA = (
    r"=(SUM|AVERAGE|SUBTOTAL|COUNTA?|MIN|MAX|MEDIAN)\((\d+,)?\$?[A-Z]+\$?\d+:\$?[A-Z]+\$?\d+\)"
)
ROW_FORMULA = re.compile(r"(\d+):\$?[A-Z]+\$?\1\)")  # over cells of one row
CURRENCY = r"\p{Sc}\p{Zs}?"
UNIT = r"\p{Zs}?[%\p{Sc}]|\p{Zs}[a-z]+"  # as in "12%" and "3 rows"
NUMBER = (
    rf"({CURRENCY})?({PLAIN_NUMBER}|-?\d{{1,3}}(,\d{{3}})+(\.\d+)?|-?\d+,\d\d)({UNIT})?|{FORMULA}"
)
NOTHING = "[-\u2013\u2014]*|nan|n/a"  # what stands where there is nothing to add up
MOSTLY = 0.8
FOOTER_ROWS = 10  # above these, only a row that is labelled as a sum can be one
STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {  # by the pattern of their labels
    MEAN_WORDS: np.mean,
    "median": np.median,
    "min(imum)?": np.min,
    "max(imum)?": np.max,
    "count|anzahl": len,
}


class Totals(NamedTuple):
    rows: list[int]
    notices: list[str]


class _Column:
    """What kind of cell each row has in a column of text."""

    def __init__(self, cells: pyarrow.ChunkedArray, is_prompt: bool) -> None:
        self.cells = cells
        self.is_prompt = is_prompt
        self.is_number = matches(cells, NUMBER)
        self.is_empty = ~self.is_number if self.is_number.all() else matches(cells, NOTHING)
        self.is_text = ~self.is_empty & ~self.is_number
        self.is_label = self.is_text & matches(cells, LABEL) if self.is_text.any() else self.is_text
        self.is_ordinary = ~self.is_label & ~self.is_empty

    @cached_property
    def values(self) -> np.ndarray:
        return as_floats(
            pyarrow.compute.replace_substring_regex(self.cells, f",|^{CURRENCY}|({UNIT})$", "")
        )

    @cached_property
    def is_required(self) -> bool:
        """Whether real rows fill it. The one row that is in question does not count."""
        return bool((~self.is_empty).sum() >= max(1, MOSTLY * (len(self.cells) - 1)))

    @cached_property
    def has_only_figures(self) -> bool:
        """Whether it holds numbers or times, among which a label cannot be data."""
        metrics = matches(self.cells, r"[-+.]?\d.*")
        return bool(
            not self.is_prompt
            and metrics.any()
            and metrics.sum() >= MOSTLY * self.is_ordinary.sum()
        )

    def text(self, row: int) -> str:
        return self.cells[row].as_py().strip()

    def lacks(self, row: int) -> bool:
        return bool(self.is_empty[row]) and self.is_required

    def aggregates(
        self, row: int, scope: np.ndarray, function: Callable[[np.ndarray], Any]
    ) -> bool:
        """Whether the row's number is `function` of the rows in `scope`, to as many places as it is written with."""
        text = self.text(row)
        if text.startswith("="):
            return not ROW_FORMULA.search(text)
        values = self.values[scope]
        values = values[~np.isnan(values)]
        if not len(values):  # a spreadsheet adds up text to 0, or counts it
            return self.values[row] in (0, len(scope))
        decimals = re.search(r"\.(\d+)\D*$", text)
        rounding = 0.5 * 10.0 ** -len(decimals[1]) if decimals else 0.0
        if function is np.sum:  # the cells that were added up may have been rounded as well
            rounding *= 1 + np.sqrt(len(values))
        return bool(np.isclose(function(values), self.values[row], rtol=1e-6, atol=rounding + 1e-9))

    def is_unlike_data(self, row: int, data_rows: np.ndarray) -> bool:
        """In a column of grades or classes, a real row's number is often a sum or a mean by chance."""
        return self.values[row] not in self.values[data_rows]


class _Suspect(NamedTuple):
    """A row that may hold totals."""

    row: int
    columns: list[_Column]
    data_rows: np.ndarray  # all that are known to be real
    scopes: list[np.ndarray]  # the sets of rows that it may sum up
    is_footer: bool  # no real row is below it
    follows_totals: bool

    @property
    def numbered(self) -> list[_Column]:
        return [column for column in self.columns if column.is_number[self.row]]

    @property
    def lacks_cells(self) -> bool:
        return any(column.lacks(self.row) for column in self.columns)


def find_totals(
    table: pyarrow.Table,
    place: Callable[[int], str],
    prompts: Collection[str] = (),
    answers: Collection[str] = (),
) -> Totals:
    """`table` has only columns of text. `prompts` name those in which any word may be data, `answers` their answers."""
    count = table.num_rows
    if count < 2:
        return Totals([], [])
    columns = [_Column(table[name], name in prompts) for name in table.column_names]
    is_suspect = _suspects(columns, count)
    if any(name in answers for name in table.column_names):
        # A plain "Total" in the last row may have a date or a remark beside it, in a column that is not learned from.
        learned = [
            column
            for name, column in zip(table.column_names, columns, strict=True)
            if name in answers
        ]
        learned += [column for column in columns if column.is_prompt]
        texts = [column.text(count - 1) for column in learned if column.is_text[-1]]
        is_suspect[-1] |= len(texts) == 1 and is_bare_label(texts[0]) and is_sum_label(texts[0])
    data_rows = np.flatnonzero(~is_suspect)
    found: list[int] = []
    doubts = []
    for row in np.flatnonzero(is_suspect).tolist():
        position = np.searchsorted(data_rows, row)
        group_start = np.searchsorted(data_rows, found[-1]) if found else 0
        # A subtotal covers the rows since the one before, and a total those above it or the whole table.
        scopes = [
            scope
            for scope in (data_rows[group_start:position], data_rows[:position], data_rows)
            if len(scope)
        ]
        suspect = _Suspect(
            row, columns, data_rows, scopes, position == len(data_rows), row - 1 in found[-1:]
        )
        labelled = [column for column in columns if column.is_label[row]]
        if _is_labelled_total(suspect, labelled) if labelled else _is_unlabelled_total(suspect):
            found.append(row)
            continue
        data_rows = np.insert(data_rows, position, row)
        if row == count - 1 and labelled and is_bare_label(labelled[0].text(row)):
            doubts.append(
                f"{place(row)} looks like a row of totals, but its cells do not show that, so it is kept as data. "
                "If it is no data, remove it."
            )
    return Totals(found, [*_left_out(found, place), *doubts])


def _suspects(columns: list[_Column], count: int) -> np.ndarray:
    """Which rows have no text but labels, or lack a text that real rows have, such as the prompt or the time."""
    has_label = np.zeros(count, bool)
    has_sum_label = np.zeros(count, bool)
    has_other_text = np.zeros(count, bool)
    has_hole = np.zeros(count, bool)
    for column in columns:
        has_label |= column.is_label
        if column.is_label.any():
            has_sum_label |= column.is_label & matches(column.cells, f".*({SUM_WORDS}).*")
        has_other_text |= column.is_text & ~column.is_label
        if column.is_prompt or column.is_text.sum() > column.is_number.sum():
            has_hole |= column.is_empty & column.is_required
    is_near_end = np.arange(count) >= count - FOOTER_ROWS
    is_suspect = (has_sum_label | ((has_label | has_hole) & is_near_end)) & ~has_other_text
    if is_suspect.sum() > max(3, count / 2):  # such rows are what this table is made of
        return np.zeros(count, bool)
    is_suspect[-1] = not has_other_text[-1]
    return is_suspect


def _is_labelled_total(suspect: _Suspect, labelled: list[_Column]) -> bool:
    row = suspect.row
    label_column = labelled[0]
    label = label_column.text(row)
    prompts = [column for column in suspect.columns if column.is_prompt]
    if not (is_sum_label(label) or suspect.is_footer):
        return False  # words such as "max" are common in data, and statistics stand below it
    if not label_column.is_prompt and any(not column.is_empty[row] for column in prompts):
        return False  # the word is the answer to a prompt
    if label_column.is_prompt and len(labelled) > 1:
        return False  # such as "Total" with the answer "Summe"
    if label_column.has_only_figures or any(column.lacks(row) for column in prompts):
        return True
    if not suspect.numbered:
        return suspect.is_footer and suspect.lacks_cells and is_bare_label(label)
    statistics = [
        own
        for words, own in STATISTICS.items()
        if re.fullmatch(rf"\W*({words})\W*", label, re.IGNORECASE)
    ]
    if statistics:
        return any(_has_statistics(suspect, scope, statistics[0]) for scope in suspect.scopes)
    return any(_has_sums(suspect, scope, label) for scope in suspect.scopes)


def _has_statistics(
    suspect: _Suspect, scope: np.ndarray, function: Callable[[np.ndarray], Any]
) -> bool:
    row = suspect.row
    agreeing = [column for column in suspect.numbered if column.aggregates(row, scope, function)]
    is_no_chance = suspect.follows_totals or any(
        column.is_unlike_data(row, suspect.data_rows) for column in agreeing
    )
    return is_no_chance and len(agreeing) >= len(suspect.numbered) / 2


def _has_sums(suspect: _Suspect, scope: np.ndarray, label: str) -> bool:
    """A row of totals often has the mean or the count of a column that cannot be added up."""
    row = suspect.row
    sums = [column for column in suspect.numbered if column.aggregates(row, scope, np.sum)]
    others = [column for column in suspect.numbered if column not in sums]
    others = [
        column
        for column in others
        if any(column.aggregates(row, scope, own) for own in (np.mean, len))
    ]
    if len(sums) + len(others) < len(suspect.numbered) / 2:
        return False
    is_unlike_data = any(
        column.is_unlike_data(row, suspect.data_rows) for column in (*sums, *others)
    )
    if not is_bare_label(label):  # "Total disaster" may be a prompt
        return bool(sums) and is_unlike_data
    if suspect.is_footer:
        return bool(sums) or is_unlike_data
    is_subtotal = re.search("sub|sous|zwischen|teil", label, re.IGNORECASE) is not None
    return any(is_subtotal or np.count_nonzero(column.values[scope]) > 1 for column in sums)


def _is_unlabelled_total(suspect: _Suspect) -> bool:
    row = suspect.row
    numbered = suspect.numbered
    for scope in suspect.scopes:
        if not numbered or len(scope) < 2:
            continue
        if not all(
            any(column.aggregates(row, scope, own) for own in (np.sum, np.mean))
            for column in numbered
        ):
            continue
        sums = [column for column in numbered if column.aggregates(row, scope, np.sum)]
        # A row that lacks nothing may be a real one, as in a log at rest. Two true sums are no chance.
        telling = [column for column in sums if column.is_unlike_data(row, suspect.data_rows)]
        if len(telling) >= (1 if suspect.lacks_cells else 2) and (
            suspect.lacks_cells or len(scope) > 2
        ):
            return True
    return False


def _left_out(rows: list[int], place: Callable[[int], str]) -> list[str]:
    if not rows:
        return []
    if len(rows) == 1:
        return [f"{place(rows[0])} is a row of totals, and is left out."]
    others = [place(row).rpartition(" ")[2] for row in rows[1:]]
    return [f"These rows of totals are left out: {place(rows[0])}, {some_of(others)}."]


def outline(rows: Iterable[dict[str, Any]], names: Collection[str]) -> pyarrow.Table:
    """Rows of any values as the table of text that `find_totals` takes. Long and nested values are just some text."""

    def cell(value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, str):
            return value.encode(errors="replace").decode() if len(value) < 80 else "text"
        return str(value) if isinstance(value, numbers.Real) else "text"

    columns: dict[str, list[str]] = {name: [] for name in names}
    for row in rows:
        for name, cells in columns.items():
            cells.append(cell(dict.get(row, name)))
    return pyarrow.table(
        {name: pyarrow.array(cells, pyarrow.string()) for name, cells in columns.items()}
    )
