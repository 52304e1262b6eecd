"""Says what a column holds, from a sample of its cells."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TypeVar

from treadle.algorithms.classification import label_key
from treadle.tasks.picking import names

Item = TypeVar("Item")

# At most so many rows are looked at.
SAMPLE_ROWS = 5000
# Cells of this mean length, in characters, are more than a name or a label.
LONG_TEXT = 25
# What holds for this share of the cells holds for their column.
NEARLY_ALL = 0.9
# A column with no more values than this sorts the rows into classes.
FEW_CLASSES = 10

NUMBER = re.compile(r"[-+]?[$€£]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
# It matches 2031-05-06 and 6/5/31, with any time after them.
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?P<time>[ T,].{0,30})?")
# It matches one word with a digit, an at sign or a slash in it: 17, T-1042, an address or a path.
CODE = re.compile(r"(?=.*[\d@/])[\w@/:.#-]+", re.ASCII)


def sample_indices(length: int, most: int) -> list[int]:
    """Return the same random indices each time. A table may be sorted, or its labels take turns."""
    return sorted(random.Random(0).sample(range(length), min(length, most)))


def sample_of(items: Sequence[Item]) -> list[Item]:
    """Return the items that stand for all of them, in their order."""
    chosen = set(sample_indices(len(items), SAMPLE_ROWS))
    # Rows are built faster in turn than by index.
    return [item for index, item in enumerate(items) if index in chosen]


def holds_for_nearly_all(results: Iterable[object]) -> bool:
    """Return whether nearly all of the results are true. There must be at least one."""
    return fmean(map(bool, results)) >= NEARLY_ALL


@dataclass(frozen=True)
class Column:
    """A column's name, and its cell in each of the sampled rows."""

    name: str
    all_cells: list[str]

    @cached_property
    def cells(self) -> list[str]:
        """The cells that are not blank."""
        return list(filter(None, self.all_cells))

    @cached_property
    def values(self) -> list[str]:
        """Each row's cell, in the form in which labels are compared."""
        return list(map(label_key, self.all_cells))

    @cached_property
    def distinct(self) -> int:
        """The number of different values."""
        return len(set(self.values) - {""})

    @property
    def is_long(self) -> bool:
        """True if its cells are sentences or longer."""
        return fmean(map(len, self.cells)) >= LONG_TEXT

    @property
    def repeats(self) -> bool:
        """True if its values come again and again, as labels do."""
        return self.distinct <= len(self.cells) / 2

    @property
    def is_varied(self) -> bool:
        """True if it does more than sort the rows into a few classes."""
        return self.distinct > FEW_CLASSES or not self.repeats

    @property
    def is_numeric(self) -> bool:
        """True if it holds numbers."""
        return holds_for_nearly_all(map(NUMBER.fullmatch, self.cells))

    @property
    def is_constant(self) -> bool:
        """True if it says the same in every row."""
        return self.distinct == 1 and len(self.cells) > 1

    @property
    def is_bookkeeping(self) -> bool:
        """True for an id, an index, a date or an address."""
        if names.names_ids(self.name):
            # A `label_id` numbers the labels, and a `response_id` numbers the rows.
            return not (names.names_answers(self.name) and self.repeats)
        if names.ends_in(self.name, names.STAMP_WORDS):
            return True
        if names.names_answers(self.name) or names.names_choices(self.name):
            return False
        if names.names_inputs(self.name) and not self.is_numeric:
            return all("@" in cell and CODE.fullmatch(cell) for cell in self.cells)
        if holds_for_nearly_all(map(DATE.fullmatch, self.cells)):
            return True
        return not self.repeats and holds_for_nearly_all(map(CODE.fullmatch, self.cells))

    @property
    def only_marks_rows(self) -> bool:
        """True for bookkeeping that no model is to write, unlike a due date or a code."""
        words = names.words_of(self.name)
        if names.names_ids(self.name) or set(words) <= set(names.STAMP_WORDS):
            return True
        dates = list(map(DATE.fullmatch, self.cells))
        if any(dates):
            says_when = names.ends_in(self.name, ("on", "at"))
            return says_when or holds_for_nearly_all(date and date["time"] for date in dates)
        are_amounts = self.is_numeric and not all(map(str.isdecimal, self.cells))
        # A few rows may be there twice.
        return self.distinct >= NEARLY_ALL * len(self.cells) and not are_amounts

    def determines(self, other: "Column") -> bool:
        """Return whether its values repeat, and each all but settles that of another column."""
        pairs = Counter(zip(self.values, other.values, strict=True))
        hits: dict[str, int] = {}
        for (value, _), count in pairs.most_common():
            hits.setdefault(value, count)
        misses = pairs.total() - sum(hits.values())
        # Where one label is on nearly every row, any column would seem to settle it.
        blind_misses = pairs.total() - max(Counter(other.values).values())
        return self.repeats and misses < (1 - NEARLY_ALL) * blind_misses

    def mirrors(self, other: "Column") -> bool:
        """Return whether the two columns' values go together one to one."""
        return self.determines(other) and other.determines(self)

    def quotes(self, other: "Column") -> bool:
        """Return whether it holds varied words that stand in another column's texts."""
        if not self.is_varied or self.is_numeric:
            return False
        pairs = zip(self.values, other.values, strict=True)
        return holds_for_nearly_all(words in text for words, text in pairs if words)

    def describe(self) -> str:
        """Return words by which the user can tell what the column holds."""
        return f"{self.distinct:,} different, such as {self.cells[0][:40]!r}"
