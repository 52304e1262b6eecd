"""Finds the columns with the prompt and the answer, by their names and by what they hold."""

import itertools
import math
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from treadle.errors import UserError
from treadle.tasks.data.chat_columns import SYSTEM_COLUMNS, TEMPLATE_COLUMN, TOOL_COLUMNS
from treadle.tasks.data.images import IMAGE_COLUMNS
from treadle.tasks.data.layouts import REPLY_COLUMNS
from treadle.tasks.data.plain_tables import cell_text, label_key
from treadle.tasks.data.rows import column_key
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.picking import names
from treadle.tasks.prompt_templates import PromptTemplate

Item = TypeVar("Item")

# At most so many rows are looked at, spread evenly over the data.
SAMPLE_ROWS = 5000
# Cells of this mean length, in characters, are more than a name or a label.
LONG_TEXT = 25
# What holds for this share of the cells holds for their column.
NEARLY_ALL = 0.9
# These columns have a meaning of their own.
RESERVED_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, TEMPLATE_COLUMN, *IMAGE_COLUMNS)

NUMBER = re.compile(r"[-+]?[$€£]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
# It matches 2031-05-06 and 6/5/31, with any time after them.
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T,].{0,30})?")
# It matches one word with a digit, an at sign or a slash in it: 17, T-1042, an address or a path.
CODE = re.compile(r"(?=.*[\d@/])[\w@/:.#-]+", re.ASCII)


def sample_of(items: Sequence[Item]) -> list[Item]:
    """Return items from all over the sequence, since a table may be sorted by its labels."""
    stride = math.ceil(len(items) / SAMPLE_ROWS)
    return list(itertools.islice(items, 0, None, stride))


def holds_for_nearly_all(results: Iterable[object]) -> bool:
    """Return whether nearly all of the results are true. There must be at least one."""
    return fmean(map(bool, results)) >= NEARLY_ALL


@dataclass(frozen=True)
class Column:
    """A column's name, and those of its sampled cells that are not blank."""

    name: str
    cells: list[str]

    @property
    def distinct(self) -> int:
        """The number of different values."""
        return len(set(map(label_key, self.cells)))

    @property
    def is_long(self) -> bool:
        """True if its cells are sentences or longer."""
        return fmean(map(len, self.cells)) >= LONG_TEXT

    @property
    def repeats(self) -> bool:
        """True if its values come again and again, as labels do."""
        return self.distinct <= len(self.cells) / 2

    @property
    def is_numeric(self) -> bool:
        """True if it holds numbers."""
        return holds_for_nearly_all(map(NUMBER.fullmatch, self.cells))

    @property
    def is_bookkeeping(self) -> bool:
        """True for an id, an index, a date or an address."""
        if names.names_bookkeeping(self.name):
            return True
        if names.names_answers(self.name):
            return False
        if names.names_inputs(self.name) and not self.is_numeric:
            return all("@" in cell and CODE.fullmatch(cell) for cell in self.cells)
        if holds_for_nearly_all(map(DATE.fullmatch, self.cells)):
            return True
        return not self.repeats and holds_for_nearly_all(map(CODE.fullmatch, self.cells))

    def describe(self) -> str:
        """Return words by which the user can tell what the column holds."""
        return f"{self.distinct:,} different, such as {self.cells[0][:40]!r}"


class Table:
    """The columns of some rows that hold anything."""

    def __init__(self, rows: RowSequence) -> None:
        self.name = rows[0].place.rpartition(", ")[0]
        sample = sample_of(rows)
        self.columns = []
        for name in rows.column_names:
            if column_key(name) in RESERVED_COLUMNS:
                continue
            cells = [cell_text(row, name).strip() for _, row in sample]
            if any(cells):
                self.columns.append(Column(name, list(filter(None, cells))))

    def columns_besides(self, taken: Collection[str]) -> list[Column]:
        """Return the columns that do not have one of these names."""
        keys = set(map(column_key, taken))
        return [column for column in self.columns if column_key(column.name) not in keys]

    def answer_column(self, prompt_columns: Collection[str]) -> str | None:
        """Return the column with the answers, or None if the table has only a prompt.

        `prompt_columns` is empty if those are not known yet.
        """
        remaining = self.columns_besides(prompt_columns)
        useful = _useful(remaining)
        inputs = [column for column in useful if _is_named_input(column)]
        if not prompt_columns:
            inputs = _likely_inputs(useful)
            if not inputs:
                return None
        candidates = [column for column in useful if column not in inputs]

        named = [column for column in candidates if names.names_answers(column.name)]
        if len(named) == 1:
            is_reply = column_key(named[0].name) in REPLY_COLUMNS
            rivals = [column for column in candidates if column.repeats and column not in named]
            if is_reply or not rivals:
                return named[0].name
        elif len(candidates) == 1:
            return candidates[0].name

        if not candidates:
            candidates = remaining
            if not prompt_columns and len(inputs) == 1:
                candidates = self.columns_besides([inputs[0].name])
        if not candidates:
            return None
        choices = {_flag("answer-column", column.name): column.describe() for column in candidates}
        raise self.question("which column holds the answer", choices)

    def prompt_columns(self, answer_column: str | None) -> list[str]:
        """Return the columns that make up the prompt. There are none if nothing could."""
        useful = _useful(self.columns_besides([answer_column or ""]))
        inputs = _likely_inputs(useful)
        if not inputs:
            if not (answer_column and useful):
                return []
            raise self.prompt_question(useful)

        # Another text may be a part of the input, or a note that gives the answer away.
        texts = [column for column in useful if column in inputs or _is_long_text(column)]
        if len(texts) > 1 and not all(map(_is_named_input, texts)):
            raise self.prompt_question(texts)
        if answer_column:
            self._refuse_missing_header(inputs[0], answer_column)
        return [column.name for column in texts]

    def refuse_to_drop_inputs(self, prompt_column: str, answer_column: str) -> None:
        """Ask what the prompt is, if a question has a passage or choices beside it."""
        useful = _useful(self.columns_besides([answer_column]))
        prompt_key = column_key(prompt_column)
        inputs = []
        for column in useful:
            is_long_input = _is_named_input(column) and column.is_long
            if is_long_input or column_key(column.name) == prompt_key:
                inputs.append(column)
        if len(inputs) > 1:
            raise self.prompt_question(inputs)

    def prompt_question(self, candidates: Sequence[Column]) -> UserError:
        """Return the error that asks which of these columns the model is to read."""
        choices = {_flag("prompt-column", column.name): column.describe() for column in candidates}
        if len(candidates) > 1:
            template = joining_template([column.name for column in candidates])
            choices[_flag("prompt-template", template)] = "all of them"
        return self.question("which columns the model is to read", choices)

    def question(self, what: str, choices: dict[str, str]) -> UserError:
        """Return an error that offers flags, each with its explanation."""
        lines = [f"{self.name}: it is not clear {what}. Add one of these:"]
        lines += [f"  {flag}  ({explanation})" for flag, explanation in choices.items()]
        return UserError("\n".join(lines))

    def _refuse_missing_header(self, prompt: Column, answer_column: str) -> None:
        """Refuse a table whose columns are called by a sentence and by one of the labels."""
        if len(names.words_of(prompt.name)) < 3 or names.names_answers(answer_column):
            return
        for column in self.columns:
            is_answer = column_key(column.name) == column_key(answer_column)
            if is_answer and column_key(column.name) in map(column_key, column.cells):
                raise UserError(
                    f"{self.name} seems to begin with a row of data, and not with the names of "
                    "its columns. Add a first line such as: text,label"
                )


def joining_template(columns: Sequence[str]) -> str:
    """Return a template that gives each column a line, after its name."""
    captions = [column.replace("_", " ").capitalize() for column in columns]
    texts = [f"{captions[0]}: ", *(f"\n{caption}: " for caption in captions[1:]), ""]
    return str(PromptTemplate(tuple(texts), tuple(columns)))


def _flag(name: str, value: str) -> str:
    one_line = value.replace("\n", "\\n")
    return f"--{name} {shlex.quote(one_line)}"


def _useful(columns: Sequence[Column]) -> list[Column]:
    """Leave out the bookkeeping, and any column that says the same in every row for no reason."""
    useful = []
    for column in columns:
        is_constant = column.distinct == 1 and len(column.cells) > 1
        is_named = names.names_answers(column.name) or names.names_inputs(column.name)
        if not column.is_bookkeeping and (is_named or not is_constant):
            useful.append(column)
    return useful


def _is_named_input(column: Column) -> bool:
    # A column such as `source` may also say, in a word, where the row came from.
    is_category = column.repeats and not column.is_long and " " not in "".join(column.cells)
    return names.names_inputs(column.name) and not (column.is_numeric or is_category)


def _is_long_text(column: Column) -> bool:
    return column.is_long and not column.repeats


def _likely_inputs(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that are named like inputs, or else those that hold texts."""
    named = [column for column in columns if _is_named_input(column)]
    if named:
        return named
    texts = []
    for column in columns:
        is_text = column.is_long or not column.repeats
        if is_text and not (column.is_numeric or names.names_answers(column.name)):
            texts.append(column)
    return [column for column in texts if column.is_long] or texts
