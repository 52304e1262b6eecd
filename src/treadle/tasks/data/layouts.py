"""Finds each row's prompt, answer and transcript, and refuses rows that could not be trained on.

The sequences that are returned read a row when they are asked for it, so a bad row shows in the first pass over them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data import chat_columns
from treadle.tasks.data.answers import answer_text, from_python_spelling, structure_in
from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.chat_columns import SYSTEM_COLUMNS, TEMPLATE_COLUMN, TOOL_COLUMNS
from treadle.tasks.data.examples import Example, ExampleSequence, no_column
from treadle.tasks.data.pictures import locate_images, row_images, with_images
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, Row, column_key
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.turns import LEARNED, is_turn, messages_in, standard_messages
from treadle.tasks.messages import Message, Prompt, as_messages, checked_prompt
from treadle.tasks.settings import DataSettings

TRANSCRIPT_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION = (
    "instruction"  # Alpaca's and Dolly's, which goes with `input` or `context`, and with `history`
)
RENDERED = "text"  # a transcript that a chat template has written out
REPLY_COLUMNS = ("completion", "output", "response")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")


@dataclass(frozen=True)
class Reading:
    """What the run, beyond its data settings, says about how rows are read."""

    task: str = ""
    accepts_any_item: bool = False
    located_column: str | None = (
        None  # whose paths are made absolute, even if the model is not shown the images
    )


PLAIN_READING = Reading()


def find_column(rows: RowSequence, chosen: str | None, usual: Sequence[str]) -> str | None:
    """Return the chosen name, or else the first usual one, if some row has a value under it."""
    for name in _present(rows, [chosen] if chosen else usual):
        if any(row.lookup(name) is not None for _, row in rows):
            return name
    return None


def _present(rows: RowSequence, names: Sequence[str]) -> tuple[str, ...]:
    columns = set(map(column_key, rows.column_names))
    return tuple(
        name for name in names if {column_key(name), column_key(name.partition(".")[0])} & columns
    )


def to_examples(
    rows: RowSequence, settings: DataSettings, reading: Reading = PLAIN_READING
) -> ExampleSequence:
    """Read rows for rewards: each has a prompt, and may have an answer."""
    prompt_column = find_column(
        rows, settings.prompt_column, (*PROMPT_COLUMNS, *TRANSCRIPT_COLUMNS, INSTRUCTION)
    )
    answer_column = find_column(
        rows, settings.answer_column, _answer_columns(rows, (*ANSWER_COLUMNS, *REPLY_COLUMNS))
    )
    if prompt_column is None:
        remedy = (
            "Name the one with the prompt with --prompt-column; a CSV file needs a header line."
        )
        if any("action" in name for name in rows.column_names):
            remedy += " A machine's log needs --algorithm bc, rebrac or iql."
        place, row = rows[0]
        raise no_column(place, row, settings.prompt_column or "prompt", remedy)
    if settings.answer_column and answer_column is None:
        remedy = "Set --answer-column, which a recipe or a run may have set for you."
        place, row = rows[0]
        raise no_column(place, row, settings.answer_column, remedy)
    reader = _Reader(
        rows, settings, reading, [prompt_column], [answer_column] if answer_column else []
    )
    return ExampleSequence.over(rows, reader.prompt_example)


def to_task_examples(
    rows: RowSequence, settings: DataSettings, reading: Reading = PLAIN_READING
) -> ExampleSequence:
    """Read rows for a task, which writes its own prompts. The rewards of a command may want the answer."""
    column = find_column(rows, settings.answer_column, ANSWER_COLUMNS)
    reader = _Reader(rows, settings, reading, [], [column] if column else [])
    return ExampleSequence.over(rows, reader.task_example)


def to_demonstrations(
    rows: RowSequence, settings: DataSettings, reading: Reading = PLAIN_READING
) -> ExampleSequence:
    """Read rows for supervised learning: each prompt is a whole transcript. The rows' layouts may differ."""
    prompt_columns: Sequence[str] = (*TRANSCRIPT_COLUMNS, *PROMPT_COLUMNS, INSTRUCTION, RENDERED)
    answer_columns = _answer_columns(
        rows, ("completion", *ANSWER_COLUMNS, *REPLY_COLUMNS, "chosen")
    )
    if settings.prompt_column:
        prompt_columns = [settings.prompt_column]
    if settings.answer_column:
        answer_columns = [settings.answer_column]
    return ExampleSequence.over(
        rows, _Reader(rows, settings, reading, prompt_columns, answer_columns).demonstration
    )


def _answer_columns(rows: RowSequence, usual: Sequence[str]) -> Sequence[str]:
    """Beside tools, `answers` holds the calls to make, as in xLAM. Elsewhere it has too many meanings."""
    return (*usual, "answers") if _present(rows, TOOL_COLUMNS) else usual


def _first_filled(row: Row, columns: Sequence[str]) -> tuple[str, Any]:
    """Return the first of the columns that has a value, and that value. An empty cell is the last resort."""
    found: tuple[str, Any] = ("", None)
    for column in columns:
        value = row.lookup(column)
        if value is None:
            continue
        if not isinstance(value, str) or value:
            return column, value
        if not found[0]:
            found = (column, value)
    return found


class _Reader:
    """Makes an example of a row. It looks only for the columns that the data has, since most data has few."""

    def __init__(
        self,
        rows: RowSequence,
        settings: DataSettings,
        reading: Reading,
        prompt_columns: Sequence[str],
        answer_columns: Sequence[str],
    ) -> None:
        self._settings = settings
        self._reading = reading
        self._prompt_columns = _present(rows, prompt_columns)
        self._answer_columns = _present(rows, answer_columns)
        chosen = {
            column_key(name) for name in (settings.prompt_column, settings.answer_column) if name
        }
        self._system_columns = [
            name for name in _present(rows, SYSTEM_COLUMNS) if name not in chosen
        ]
        self._tool_columns = [name for name in _present(rows, TOOL_COLUMNS) if name not in chosen]
        self._template_columns = _present(rows, [TEMPLATE_COLUMN])
        self._transcript_columns = _present(rows, TRANSCRIPT_COLUMNS)
        self._last_resorts = () if settings.answer_column else REPLY_COLUMNS
        self._mask_columns = _present(rows, ["loss_mask"])
        self._tables = tuple(
            str(file) for file in rows.files if file.suffix.lower() in TABLE_SUFFIXES
        )

    def task_example(self, place: str, row: Row) -> Example:
        if self._reading.located_column:
            locate_images(row, self._reading.located_column)
        _, answer = _first_filled(row, self._answer_columns)
        return Example(
            place,
            row,
            answer=answer,
            task=self._reading.task,
            # Only a table has lost its values' types. In other files, text is meant as text.
            meaning=from_python_spelling(answer) if place.startswith(self._tables) else None,
            accepts_any_item=self._reading.accepts_any_item,
            column_images=tuple(row_images(row, self._reading.located_column)),
        )

    def prompt_example(self, place: str, row: Row) -> Example:
        (column,) = self._prompt_columns
        if row.lookup(column) is None:
            raise no_column(place, row, column, "Add it, or remove the row.")
        example = self.task_example(place, row)
        try:
            prompt = self._prompt(row, column)
            reply = _replies_in(example.answer, prompt)[:1]
            if column_key(column) != "prompt":
                # The last resort for an answer, a column such as `output`, yields to the conversation's own reply.
                answer_column, _ = _first_filled(row, self._answer_columns)
                has_answer = example.answer is not None and answer_column not in self._last_resorts
                prompt, last_reply = _before_last_reply(prompt, has_answer=has_answer)
                if last_reply:
                    reply = [last_reply]
                    example = example.with_answer(_said_in(last_reply))
            if isinstance(prompt, list):
                prompt = _unmarked(prompt)
            if reply and reply[0]["role"] == "assistant":
                example = replace(example, meaning=_said_in(reply[0]))
            return self._with_chat_columns(replace(example, prompt=prompt), is_strict=False)
        except ValueError as error:
            raise UserError(f"{place}: '{column}' {error}. Mend or remove the row.") from None

    def demonstration(self, place: str, row: Row) -> Example:
        column, cell = _first_filled(row, self._prompt_columns)
        if cell is None:
            name = self._settings.prompt_column or "messages"
            remedy = "A demonstration is a list of messages, or a --prompt-column with an --answer-column."
            raise no_column(place, row, name, remedy)
        example = self.task_example(place, row)
        self._refuse_undesirable(example)
        try:
            example = replace(example, prompt=self._prompt(row, column))
            example = self._with_chat_columns(example, is_strict=True)
            if (
                column_key(column) == RENDERED
                and isinstance(example.prompt, str)
                and _is_empty(example.answer)
            ):
                return example
            return self._with_transcript(example, column)
        except ValueError as error:
            raise UserError(f"{place}: '{column}' {error}. Mend or remove the row.") from None

    def _refuse_undesirable(self, example: Example) -> None:
        """In TRL's unpaired preferences, a `label` that is false marks a completion that is not to be imitated."""
        if self._settings.answer_column or not {"completion", "label"} <= set(self._answer_columns):
            return
        completion = example.row.lookup("completion")
        if (
            not _is_empty(completion)
            and answer_text(example.row.lookup("label")).lower() == "false"
        ):
            raise UserError(
                f"{example.place}: its label is false, which in preference data marks a bad completion. Remove such "
                "rows or, to learn every completion, pass --answer-column completion."
            )

    def _with_transcript(self, example: Example, column: str) -> Example:
        messages = as_messages(example.prompt)
        is_prompt = column_key(column) not in (*TRANSCRIPT_COLUMNS, INSTRUCTION)
        has_last_reply = messages[-1]["role"] == "assistant"
        answer_column, _ = _first_filled(example.row, self._answer_columns)
        goes_on = has_last_reply and is_prompt and answer_column == "completion"  # as TRL reads it
        lead = ""
        if not _is_empty(example.answer) and (goes_on or not has_last_reply):
            replies = _replies_in(example.answer, messages) or as_messages(
                checked_prompt([example.right_reply()])
            )
            if goes_on and replies[0]["role"] == "assistant" and not messages[-1].get("tool_calls"):
                lead = messages[-1]["content"]
                messages = messages[:-1]
                replies[0] = replies[0] | {"content": lead + replies[0]["content"]}
            if (
                is_prompt
            ):  # replies within it are examples or history, and only the completion is learned
                messages = [message | {LEARNED: False} for message in messages]
            messages = [*messages, *replies]
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise ValueError("has no reply to learn from, and the row has no answer")
        unlearned = frozenset(place for place, message in enumerate(messages) if LEARNED in message)
        example = replace(example, prompt=_unmarked(messages), unlearned=unlearned, lead=lead)
        if not example.learned_places():
            raise ValueError("has no reply to learn from: each is marked as not to be learned")
        return example

    def _prompt(self, row: Row, column: str) -> Prompt:
        """The messages still have their marks on what is learned."""
        prompt = messages_in(row.lookup(column))
        mask = None
        if column_key(column) == INSTRUCTION and isinstance(prompt, str):
            prompt = _instruction_prompt(prompt, row)
        elif column_key(column) in TRANSCRIPT_COLUMNS:
            mask = structure_in(_first_filled(row, self._mask_columns)[1]) or None
        prompt = standard_messages(prompt, mask)
        if self._settings.image_column:
            prompt = with_images(prompt, row_images(row, self._settings.image_column))
        return checked_prompt(prompt, row.folder)

    def _with_chat_columns(self, example: Example, *, is_strict: bool) -> Example:
        """Unless `is_strict`, a column `tools` without schemas may be meant for the rewards."""
        if self._system_columns:
            example = self._with_system(example)
        if self._transcript_columns and isinstance(example.prompt, str) and not example.system:
            _, conversation = _first_filled(example.row, self._transcript_columns)
            example = replace(
                example, system=chat_columns.system_beside(example.prompt, conversation)
            )
        if self._tool_columns:
            example = self._with_tools(example, is_strict=is_strict)
        if self._template_columns:
            _, cell = _first_filled(example.row, self._template_columns)
            example = replace(example, template_kwargs=chat_columns.read_template_kwargs(cell))
        return example

    def _with_system(self, example: Example) -> Example:
        column, cell = _first_filled(example.row, self._system_columns)
        system = chat_columns.read_system(cell)
        if system is None:
            return example.with_remark(
                f"the column '{column}' holds no text, so the model is not shown it"
            )
        in_prompt = chat_columns.system_of(as_messages(example.prompt))
        if in_prompt is None:
            return replace(example, system=system)
        if system.strip() in in_prompt:
            return example
        return example.with_remark(
            f"the prompt's own system message is used, and not the column '{column}'"
        )

    def _with_tools(self, example: Example, *, is_strict: bool) -> Example:
        column, cell = _first_filled(example.row, self._tool_columns)
        if chat_columns.is_blank(cell):
            return example
        must_be_schemas = is_strict and column == "tools"
        if not (must_be_schemas or chat_columns.may_be_schemas(cell, column)):
            return example.with_remark(
                f"the column '{column}' holds no JSON schemas, so the model is not shown it"
            )
        tools = chat_columns.read_tools(cell)
        system = chat_columns.system_of(as_messages(example.prompt)) or example.system
        return example if chat_columns.lists_tools(system, tools) else replace(example, tools=tools)


def _is_empty(answer: Any) -> bool:
    return answer is None or (isinstance(answer, str) and not answer)


def _instruction_prompt(instruction: str, row: Row) -> Any:
    """Join the columns as LLaMA-Factory does: `history` holds earlier pairs of a question and its reply."""
    _, given = _first_filled(row, ("input", "context"))
    question = instruction
    if not _is_empty(given):
        question = f"{instruction}\n{answer_text(given)}".strip("\n")
    history = structure_in(row.lookup("history"))
    if chat_columns.is_blank(history):
        return question
    if not isinstance(history, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    ):
        raise ValueError(
            "comes with a history that is not a list of pairs, each of a question and its reply"
        )
    messages = []
    for asked, replied in history:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return [*messages, {"role": "user", "content": question}]


def _replies_in(answer: Any, prompt: Prompt) -> list[Message]:
    """Return the messages that an answer consists of, if it does.

    Text that spells out messages which do not begin as a reply is itself what the model is to write.
    """
    turns = [answer] if isinstance(answer, dict) else messages_in(answer)
    if not isinstance(turns, list) or not turns or not all(map(is_turn, turns)):
        return []
    messages = as_messages(checked_prompt(standard_messages(turns)))
    asked = [
        (message["role"], message["content"])
        for message in as_messages(prompt)
        if message["role"] != "system"
    ]
    spoken = [message for message in messages if message["role"] != "system"]
    opening = [(message["role"], message["content"]) for message in spoken[: len(asked)]]
    if opening == asked and len(spoken) > len(asked):  # `chosen` often repeats the prompt
        messages = spoken[len(asked) :]
    roles = [message["role"] for message in messages]
    if roles[0] == "assistant" or (isinstance(answer, list) and "assistant" in roles):
        return messages
    return []


def _before_last_reply(prompt: Prompt, *, has_answer: bool) -> tuple[Prompt, Message | None]:
    """Split a finished conversation, as supervised data has it, into a prompt and the reply that is its reference.

    A row that has an answer needs no other. A reply that is marked as not to be learned is no reference, so the last
    one that is learned is taken.
    """
    if isinstance(prompt, str) or len(prompt) < 2 or prompt[-1]["role"] != "assistant":
        return prompt, None
    if has_answer:
        return prompt[:-1], None
    for place in range(len(prompt) - 1, 0, -1):
        if prompt[place]["role"] == "assistant" and LEARNED not in prompt[place]:
            return prompt[:place], prompt[place]
    return prompt[:-1], None


def _said_in(reply: Message) -> str:
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return calls_text(calls) or reply["content"]


def _unmarked(messages: list[Message]) -> list[Message]:
    return [
        {key: value for key, value in message.items() if key != LEARNED} for message in messages
    ]
