"""Finds each row's prompt, answer and transcript, and refuses rows that could not be trained on.

There is one function for each use of rows: `to_examples` for rewards, `to_task_examples` for a
task, and `to_demonstrations` for supervised learning. The sequences that they return read a row
when it is asked for, so a bad row shows in the first pass over them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.algorithms.classification import label_key
from treadle.errors import UserError
from treadle.tasks.data.answers import answer_text, from_python_spelling, structure_in
from treadle.tasks.data.chat_columns import TOOL_COLUMNS, TRANSCRIPT_COLUMNS, ChatColumns, is_blank
from treadle.tasks.data.examples import Example, ExampleSequence, missing_column_error
from treadle.tasks.data.files import DELIMITED, WORKBOOKS
from treadle.tasks.data.images import locate_images, row_images, with_images
from treadle.tasks.data.plain_tables import filled_template, refuse_missing_columns
from treadle.tasks.data.rows import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    Row,
    column_key,
    first_filled,
    is_empty,
)
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.transcripts import (
    as_demonstration,
    replies_in,
    reply_as_answer,
    split_off_last_reply,
    without_loss_marks,
)
from treadle.tasks.data.turns import messages_in, standard_messages
from treadle.tasks.messages import Message, Prompt, checked_prompt
from treadle.tasks.prompt_templates import parse_template
from treadle.tasks.settings import DataSettings

# Alpaca's and Dolly's column, which goes with `input` or `context`, and with `history`.
INSTRUCTION_COLUMN = "instruction"
# It holds a transcript that a chat template has written out.
RENDERED_COLUMN = "text"
REPLY_COLUMNS = ("completion", "output", "response")
USUAL_PROMPTS = (*PROMPT_COLUMNS, *TRANSCRIPT_COLUMNS, INSTRUCTION_COLUMN)


@dataclass(frozen=True)
class ReadOptions:
    """What the run, beyond its data settings, says about how rows are read.

    Attributes:
        task: The name of the rows' task in a mix.
        accepts_any_item: The rewards read an answer that is a list as a choice of right answers.
        image_column: Its paths are made absolute, even if the model is not shown the images.
    """

    task: str = ""
    accepts_any_item: bool = False
    image_column: str | None = None


DEFAULT_OPTIONS = ReadOptions()


def to_examples(
    rows: RowSequence, settings: DataSettings, options: ReadOptions = DEFAULT_OPTIONS
) -> ExampleSequence:
    """Read rows for rewards: each has a prompt, and may have an answer."""
    prompt_column = find_column(rows, settings.prompt_column, USUAL_PROMPTS)
    answer_column = find_column(rows, settings.answer_column, usual_answers(rows))
    if settings.prompt_template:
        _check_template(rows, settings)
    elif prompt_column is None:
        remedy = (
            "Name the one with the prompt with --prompt-column; a CSV file needs a header line."
        )
        if any("action" in name for name in rows.column_names):
            remedy += " A machine's log needs --algorithm bc, rebrac or iql."
        else:
            remedy += (
                " If it is a machine's log, give --algorithm bc, rebrac or iql, and name its "
                "columns: --set columns.observation=A,B --set columns.action=C."
            )
        place, row = rows[0]
        raise missing_column_error(place, row, settings.prompt_column or "prompt", remedy)
    if settings.answer_column and answer_column is None:
        remedy = (
            "Set --answer-column, which a recipe or a run may have set for you. "
            "For rows that have no answers, use treadle predict."
        )
        place, row = rows[0]
        raise missing_column_error(place, row, settings.answer_column, remedy)
    builder = _ExampleBuilder(
        rows, settings, options, _as_list(prompt_column), _as_list(answer_column)
    )
    if settings.prompt_template:
        return ExampleSequence.over(rows, builder.template_example)
    return ExampleSequence.over(rows, builder.prompt_example)


def to_task_examples(
    rows: RowSequence, settings: DataSettings, options: ReadOptions = DEFAULT_OPTIONS
) -> ExampleSequence:
    """Read rows for a task, which writes its own prompts. Its rewards may still want the answer."""
    answer_column = find_column(rows, settings.answer_column, ANSWER_COLUMNS)
    builder = _ExampleBuilder(rows, settings, options, [], _as_list(answer_column))
    return ExampleSequence.over(rows, builder.task_example)


def to_demonstrations(
    rows: RowSequence, settings: DataSettings, options: ReadOptions = DEFAULT_OPTIONS
) -> ExampleSequence:
    """Read rows for supervised learning: each prompt is a whole transcript.

    The rows' layouts may differ, so each row uses the first of the columns that it fills.
    """
    prompt_columns = [*TRANSCRIPT_COLUMNS, *PROMPT_COLUMNS, INSTRUCTION_COLUMN, RENDERED_COLUMN]
    if settings.prompt_column:
        prompt_columns = [settings.prompt_column]
    usual_columns = ("completion", *ANSWER_COLUMNS, *REPLY_COLUMNS, "chosen")
    answer_columns = _with_call_column(rows, usual_columns)
    if settings.answer_column:
        answer_columns = [settings.answer_column]
    builder = _ExampleBuilder(rows, settings, options, prompt_columns, answer_columns)
    if settings.prompt_template:
        _check_template(rows, settings)
        return ExampleSequence.over(rows, builder.template_demonstration)
    return ExampleSequence.over(rows, builder.demonstration)


def usual_answers(rows: RowSequence) -> Sequence[str]:
    """Return the names under which rewards look for an answer, in order of preference."""
    return _with_call_column(rows, (*ANSWER_COLUMNS, *REPLY_COLUMNS))


def _check_template(rows: RowSequence, settings: DataSettings) -> None:
    if settings.prompt_column:
        raise UserError("Both prompt_column and prompt_template are set. Keep one of them.")
    refuse_missing_columns(parse_template(str(settings.prompt_template)), rows)


def find_column(rows: RowSequence, chosen: str | None, usual: Sequence[str]) -> str | None:
    """Return the chosen name, or else the first usual one, if some row has a value under it."""
    candidates = [chosen] if chosen else usual
    for name in rows.columns_among(candidates):
        if any(row.lookup(name) is not None for _, row in rows):
            return name
    return None


def _with_call_column(rows: RowSequence, answer_columns: Sequence[str]) -> Sequence[str]:
    """Add `answers` for rows that have tools, where it holds the calls to make, as in xLAM.

    In other data that name has too many meanings.
    """
    if rows.columns_among(TOOL_COLUMNS):
        return (*answer_columns, "answers")
    return answer_columns


def _as_list(column: str | None) -> list[str]:
    if column is None:
        return []
    return [column]


class _ExampleBuilder:
    """Makes an example of a row. To save time, it looks only in the columns that the data has."""

    def __init__(
        self,
        rows: RowSequence,
        settings: DataSettings,
        options: ReadOptions,
        prompt_columns: Sequence[str],
        answer_columns: Sequence[str],
    ) -> None:
        self._settings = settings
        self._options = options
        self._prompt_columns = rows.columns_among(prompt_columns)
        self._answer_columns = rows.columns_among(answer_columns)
        self._mask_columns = rows.columns_among(["loss_mask"])
        self._labels = {label_key(label): label for label in settings.labels}
        chosen = list(filter(None, (settings.prompt_column, settings.answer_column)))
        if settings.prompt_template:
            chosen += parse_template(settings.prompt_template).columns
        self._chat_columns = ChatColumns(rows, taken=set(map(column_key, chosen)))
        table_suffixes = (*DELIMITED, *WORKBOOKS)
        self._table_files = tuple(
            str(file) for file in rows.files if file.suffix.lower() in table_suffixes
        )

    def task_example(self, place: str, row: Row) -> Example:
        """Return an example with the row's answer and images, but no prompt."""
        image_column = self._options.image_column
        if image_column:
            locate_images(row, image_column)
        answer = first_filled(row, self._answer_columns).value
        parsed_answer = None
        # Only a table has lost its values' types. In other files, text is meant as text.
        if place.startswith(self._table_files):
            parsed_answer = from_python_spelling(answer)
        if self._labels and answer is not None:
            parsed_answer = self._labels.get(label_key(answer_text(answer)), parsed_answer)
        return Example(
            place,
            row,
            answer=answer,
            task=self._options.task,
            parsed_answer=parsed_answer,
            accepts_any_item=self._options.accepts_any_item,
            column_images=tuple(row_images(row, image_column)),
        )

    def prompt_example(self, place: str, row: Row) -> Example:
        """Return an example with a prompt for the model to answer."""
        (column,) = self._prompt_columns
        if row.lookup(column) is None:
            raise missing_column_error(place, row, column, "Add it, or remove the row.")
        example = self.task_example(place, row)
        try:
            example = self._with_prompt(example, column)
            return self._chat_columns.add_to(example, tools_must_be_schemas=False)
        except ValueError as error:
            raise _bad_row(place, column, error) from None

    def demonstration(self, place: str, row: Row) -> Example:
        """Return an example whose prompt is a whole transcript."""
        column, cell = first_filled(row, self._prompt_columns)
        if cell is None:
            remedy = (
                "A demonstration is a list of messages, or a --prompt-column with an "
                "--answer-column."
            )
            raise missing_column_error(
                place, row, self._settings.prompt_column or "messages", remedy
            )
        example = self.task_example(place, row)
        self._refuse_undesirable(example)
        try:
            example = replace(example, prompt=self._read_prompt(row, column))
            example = self._chat_columns.add_to(example, tools_must_be_schemas=True)
            return self._with_transcript(example, column)
        except ValueError as error:
            raise _bad_row(place, column, error) from None

    def template_example(self, place: str, row: Row) -> Example:
        """Return an example whose prompt the template builds."""
        template = parse_template(str(self._settings.prompt_template))
        example = self.task_example(place, row)
        try:
            prompt: Prompt = checked_prompt(filled_template(template, row))
            if self._settings.image_column:
                prompt = with_images(prompt, row_images(row, self._settings.image_column))
            example = replace(example, prompt=checked_prompt(prompt, row.folder))
            return self._chat_columns.add_to(example, tools_must_be_schemas=False)
        except ValueError as error:
            raise _bad_row(place, "prompt_template", error) from None

    def template_demonstration(self, place: str, row: Row) -> Example:
        """Return a transcript of the prompt that the template builds, and the row's answer."""
        example = self.template_example(place, row)
        self._refuse_undesirable(example)
        try:
            return as_demonstration(example, is_only_prompt=True, is_completion=False)
        except ValueError as error:
            raise _bad_row(place, "prompt_template", error) from None

    def _read_prompt(self, row: Row, column: str) -> Prompt:
        """Return the checked prompt. Its messages still have their loss marks."""
        prompt = messages_in(row.lookup(column))
        loss_mask = None
        if column_key(column) == INSTRUCTION_COLUMN and isinstance(prompt, str):
            prompt = _instruction_prompt(prompt, row)
        elif column_key(column) in TRANSCRIPT_COLUMNS:
            mask_cell = first_filled(row, self._mask_columns)
            loss_mask = structure_in(mask_cell.value) or None
        prompt = standard_messages(prompt, loss_mask)
        if self._settings.image_column:
            prompt = with_images(prompt, row_images(row, self._settings.image_column))
        return checked_prompt(prompt, row.folder)

    def _with_prompt(self, example: Example, column: str) -> Example:
        """Add the prompt, and take the answer from a reply where the row gives it as one."""
        prompt = self._read_prompt(example.row, column)
        replies = replies_in(example.answer, prompt)

        # Under any other name, the column may hold a finished conversation.
        if column_key(column) != "prompt":
            has_answer = self._has_definite_answer(example)
            prompt, last_reply = split_off_last_reply(prompt, has_answer=has_answer)
            if last_reply:
                replies = [last_reply]
                example = example.with_answer(reply_as_answer(last_reply))

        if replies and replies[0]["role"] == "assistant":
            example = replace(example, parsed_answer=reply_as_answer(replies[0]))
        if isinstance(prompt, list):
            prompt = without_loss_marks(prompt)
        return replace(example, prompt=prompt)

    def _has_definite_answer(self, example: Example) -> bool:
        """Return whether the row's answer counts for more than its conversation's last reply."""
        if example.answer is None:
            return False
        if self._settings.answer_column:
            return True
        # A column such as `output` is only the last resort for an answer.
        return first_filled(example.row, self._answer_columns).column not in REPLY_COLUMNS

    def _with_transcript(self, example: Example, column: str) -> Example:
        key = column_key(column)
        if key == RENDERED_COLUMN and isinstance(example.prompt, str) and is_empty(example.answer):
            # The transcript is rendered, and only the chat template can take it apart.
            return example
        answer_column = first_filled(example.row, self._answer_columns).column
        return as_demonstration(
            example,
            is_only_prompt=key not in (*TRANSCRIPT_COLUMNS, INSTRUCTION_COLUMN),
            is_completion=answer_column == "completion",
        )

    def _refuse_undesirable(self, example: Example) -> None:
        """Refuse a completion whose `label` is false, as in TRL's unpaired preferences."""
        if self._settings.answer_column:
            return
        if "completion" not in self._answer_columns or "label" not in self._answer_columns:
            return
        if is_empty(example.row.lookup("completion")):
            return
        if answer_text(example.row.lookup("label")).lower() == "false":
            raise UserError(
                f"{example.place}: its label is false, which in preference data marks a bad "
                "completion. Remove such rows or, to learn every completion, pass "
                "--answer-column completion."
            )


def _bad_row(place: str, column: str, error: ValueError) -> UserError:
    return UserError(f"{place}: '{column}' {error}. Mend or remove the row.")


def _instruction_prompt(instruction: str, row: Row) -> Prompt:
    """Join an instruction with its input and its history, as LLaMA-Factory does."""
    question = instruction
    given_input = first_filled(row, ("input", "context")).value
    if not is_empty(given_input):
        question = f"{instruction}\n{answer_text(given_input)}".strip("\n")

    history = structure_in(row.lookup("history"))
    if is_blank(history):
        return question
    if not (isinstance(history, list) and all(map(_is_pair, history))):
        raise ValueError(
            "comes with a history that is not a list of pairs, each of a question and its reply"
        )
    messages: list[Message] = []
    for earlier_question, reply in history:
        messages.append({"role": "user", "content": earlier_question})
        messages.append({"role": "assistant", "content": reply})
    return [*messages, {"role": "user", "content": question}]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2
