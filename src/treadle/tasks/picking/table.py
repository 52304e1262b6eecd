"""Finds the columns with the prompt and the answer, by their names and by what they hold."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from treadle.errors import UserError
from treadle.tasks.data.chat_columns import SYSTEM_COLUMNS, TEMPLATE_COLUMN, TOOL_COLUMNS
from treadle.tasks.data.images import IMAGE_COLUMNS
from treadle.tasks.data.plain_tables import cell_text
from treadle.tasks.data.rows import PROMPT_COLUMNS, column_key
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.picking import names
from treadle.tasks.picking.columns import Column, sample_of
from treadle.tasks.prompt_templates import PromptTemplate

# These columns have a meaning of their own.
RESERVED_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, TEMPLATE_COLUMN, *IMAGE_COLUMNS)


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
                self.columns.append(Column(name, cells))

    def columns_besides(self, taken: Collection[str]) -> list[Column]:
        """Return the columns that do not have one of these names, nor hold a `column.key`."""
        outer_names = [name.partition(".")[0] for name in taken]
        keys = set(map(column_key, [*taken, *outer_names]))
        return [column for column in self.columns if column_key(column.name) not in keys]

    def _column(self, name: str | None) -> Column | None:
        for column in self.columns:
            if column_key(column.name) == column_key(name or ""):
                return column
        return None

    def answer_column(self, prompt_columns: Collection[str]) -> str | None:
        """Return the column with the answers, or None if the table has only a prompt.

        `prompt_columns` is empty if those are not known yet.
        """
        remaining = self.columns_besides(prompt_columns)
        useful = _useful(remaining)
        if prompt_columns:
            inputs = [column for column in useful if _is_named_input(column)]
        else:
            inputs = _likely_inputs(useful)
            if not inputs:
                return None
        candidates = _best_forms([column for column in useful if column not in inputs])

        named = [column for column in candidates if names.names_answers(column.name)]
        if len(named) == 1 and not _has_rivals(named[0], candidates, prompt_columns):
            return named[0].name
        if named:
            raise self._answer_question(candidates)

        if not candidates:
            # Only inputs and bookkeeping are left, so the user must say if one is the answer.
            if not prompt_columns and len(inputs) == 1:
                remaining = self.columns_besides([inputs[0].name])
            if not remaining:
                return None
            raise self._answer_question(remaining)

        # No name points to the answer, so it may be among the columns that were set aside.
        candidates += [column for column in remaining if _is_doubtful_bookkeeping(column)]
        has_several_inputs = len(inputs) + len(prompt_columns) > 1
        if has_several_inputs and all(map(_is_origin, candidates)):
            candidates += inputs
        if len(candidates) > 1:
            raise self._answer_question(candidates)
        return candidates[0].name

    def _answer_question(self, candidates: Sequence[Column]) -> UserError:
        choices = {_flag("answer-column", column.name): column.describe() for column in candidates}
        return self.question("which column holds the answer", choices)

    def in_words(self, answer_column: str) -> str:
        """Return `label_text` for a `label` that numbers the same classes, or else the column."""
        answer = self._column(answer_column)
        if answer is None or not answer.is_numeric:
            return answer_column
        best = _best_form(answer, self.columns)
        return answer_column if best.is_numeric else best.name

    def prompt_columns(self, answer_column: str | None) -> list[str]:
        """Return the columns that make up the prompt. There are none if nothing could."""
        useful = _useful(self.columns_besides([answer_column or ""]))
        harmless = self._without_restatements(useful, answer_column)
        inputs = _likely_inputs(harmless)
        if not inputs and len(useful) == 1 and _is_named_input(useful[0]):
            # The table has a few texts many times over.
            return [useful[0].name]
        if not inputs:
            if not (answer_column and useful):
                return []
            raise self.prompt_question(useful)

        # Another text may be a part of the input, or a note that gives the answer away.
        parts = [*inputs, *filter(_is_long_text, harmless), *self._series(answer_column)]
        # Words from the text may say what the label is about, as an `aspect` does.
        parts += [column for column in harmless if column.quotes(inputs[0])]
        texts = [column for column in self.columns if column in parts]
        if len(texts) > 1 and (
            not _belong_together(texts) or self._one_tells(texts, answer_column)
        ):
            raise self.prompt_question(texts)
        if answer_column:
            self._refuse_missing_header(inputs[0], answer_column)
        return [column.name for column in texts]

    def refuse_to_drop_inputs(self, prompt_column: str, answer_column: str) -> None:
        """Ask what the prompt is, if a question has a passage or choices beside it."""
        answer = self._column(answer_column)
        others = _useful(self.columns_besides([prompt_column, answer_column]))
        parts = self._series(answer_column)
        for column in self._without_restatements(others, answer_column):
            is_second_input = _is_named_input(column) and (column.is_long or not column.repeats)
            # A label may be a verdict on a second text, such as a response.
            may_be_judged = answer is not None and answer.repeats and _is_long_text(column)
            if is_second_input or may_be_judged or names.names_choices(column.name):
                parts.append(column)
        prompt = self._column(prompt_column)
        inputs = [column for column in self.columns if column is prompt or column in parts]
        if len(inputs) > 1:
            raise self.prompt_question(inputs)

    def _without_restatements(
        self, columns: Sequence[Column], answer_column: str | None
    ) -> list[Column]:
        """Leave out the columns that explain the answer, or that say it in another way."""
        answer = self._column(answer_column)
        if answer is None:
            return list(columns)
        return [column for column in columns if not _restates(column, answer)]

    def _one_tells(self, texts: Sequence[Column], answer_column: str | None) -> bool:
        """Return whether a text with far fewer values than another is enough to tell the answer."""
        answer = self._column(answer_column)
        most = max(column.distinct for column in texts)
        coarse = [column for column in texts if column.distinct <= most / 2]
        return answer is not None and any(column.determines(answer) for column in coarse)

    def _series(self, answer_column: str | None) -> list[Column]:
        """Return the columns that are lettered or numbered in turn, as a question's choices are."""
        answer = self._column(answer_column)
        answered_letters = set(filter(str.isalpha, answer.values)) if answer else set()
        members = []
        for column in self.columns_besides([answer_column or ""]):
            is_id = column.is_bookkeeping and column.only_marks_rows
            is_choice = column_key(column.name)[-1:] in answered_letters
            may_be_input = is_choice or (column.is_varied and not is_id)
            if names.series_of(column.name) is not None and may_be_input:
                members.append(column)
        sizes = Counter(names.series_of(column.name) for column in members)
        return [column for column in members if sizes[names.series_of(column.name)] > 1]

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
        is_named = names.names_answers(column.name) or names.names_inputs(column.name)
        if not column.is_bookkeeping and (is_named or not column.is_constant):
            useful.append(column)
    return useful


def _is_doubtful_bookkeeping(column: Column) -> bool:
    return column.is_bookkeeping and not (column.only_marks_rows or column.is_constant)


def _is_origin(column: Column) -> bool:
    return names.ends_in(column.name, names.ORIGIN_WORDS) and column.repeats and not column.is_long


def _has_rivals(
    named: Column, candidates: Sequence[Column], prompt_columns: Collection[str]
) -> bool:
    """Return whether other columns could as well be the answer as the one that is named so."""
    if names.names_the_answer(named.name):
        return False
    others = [column for column in candidates if column is not named]
    # Beside a question, any column may be its answer, and the labels may only sort the questions.
    is_question = any(column_key(column) in PROMPT_COLUMNS for column in prompt_columns)
    if is_question and named.repeats and not all(map(_is_origin, others)):
        return True
    return any(column.repeats and not _is_origin(column) for column in others)


def _best_forms(columns: Sequence[Column]) -> list[Column]:
    """Leave out each column for which another says the same in a better form."""
    return [column for column in columns if _best_form(column, columns) is column]


def _best_form(column: Column, columns: Sequence[Column]) -> Column:
    """Of columns such as `label` and `label_text` that say the same, return the one to teach."""
    words = names.words_of(column.name)
    forms = [column]
    for other in columns:
        if other is not column and names.has_word(other.name, words) and other.mirrors(column):
            forms.append(other)
    return min(forms, key=_rank_as_answer)


def _rank_as_answer(column: Column) -> tuple[bool, bool, int, str]:
    # Words come before numbers, since a model knows what they mean.
    return (not names.names_answers(column.name), column.is_numeric, len(column.name), column.name)


def _restates(column: Column, answer: Column) -> bool:
    """Return whether a column is like `rationale`, or like `label_description` beside `label`."""
    if column.mirrors(answer) or names.ends_in(column.name, names.EXPLANATION_WORDS):
        return True
    is_named_after_it = set(names.words_of(answer.name)) < set(names.words_of(column.name))
    is_about_it = is_named_after_it and names.names_answers(answer.name)
    return is_about_it and not names.names_choices(column.name)


def _is_named_input(column: Column) -> bool:
    if names.names_choices(column.name):
        return True
    is_category = column.repeats and not column.is_long and " " not in "".join(column.cells)
    is_text = not (column.is_numeric or is_category or _is_origin(column))
    return is_text and names.names_inputs(column.name)


def _belong_together(texts: Sequence[Column]) -> bool:
    """Return whether texts are named like `subject` and `body`, as the parts of one input.

    A `selected_text` or an `annotator_comment` beside a `text` may have been added with the label.
    """
    qualifiers = {names.qualifiers_of(column.name) for column in texts}
    return len(qualifiers) == 1 and all(map(_is_named_input, texts))


def _is_long_text(column: Column) -> bool:
    return column.is_long and not column.repeats


def _likely_inputs(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that are named like inputs, or else those that hold texts."""
    named = [column for column in columns if _is_named_input(column)]
    # Choices are nothing without the text that they belong to.
    if not all(names.names_choices(column.name) for column in named):
        return named
    texts = []
    for column in columns:
        is_text = column.is_long or not column.repeats
        is_other = column in named or column.is_numeric or names.names_answers(column.name)
        if is_text and not is_other:
            texts.append(column)
    long_texts = [column for column in texts if column.is_long]
    # Where there is no other text, a `response` or a `summary` is what the model reads.
    return [*(long_texts or texts or filter(_is_long_text, columns)), *named]
