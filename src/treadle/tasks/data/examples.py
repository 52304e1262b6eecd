"""Finds each row's prompt and answer, and refuses rows that could not be trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.data.pictures import row_images, with_images
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, PlacedRow, Row, column_key, unpacked
from treadle.tasks.messages import Message, Prompt, as_messages, checked_prompt
from treadle.tasks.settings import DataSettings

LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{(?=.*["']role["'])(?=.*["']content["']).*\}\s*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class Example:
    place: str
    row: Row
    prompt: Prompt = ""  # empty for a task, which writes its own prompts
    answer: Any = None
    task: str = ""  # its name in a mix


def find_column(rows: Sequence[PlacedRow], chosen: str | None, usual: Sequence[str]) -> str | None:
    names = [chosen] if chosen else usual
    return next((name for name in names if any(row.lookup(name) is not None for _, row in rows)), None)


def to_examples(rows: Sequence[PlacedRow], settings: DataSettings) -> list[Example]:
    prompt_column = find_column(rows, settings.prompt_column, PROMPT_COLUMNS)
    answer_column = find_column(rows, settings.answer_column, ANSWER_COLUMNS)
    if prompt_column is None:
        remedy = "Name the one with the prompt with --prompt-column; a CSV file needs a header line."
        remedy += " A machine's log needs --algorithm bc, rebrac or iql." * any("action" in key for key in rows[0].row)
        raise no_column(*rows[0], settings.prompt_column or "prompt", remedy)
    if settings.answer_column and answer_column is None:
        remedy = "Set --answer-column, which a recipe or a run may have set for you."
        raise no_column(*rows[0], settings.answer_column, remedy)
    return [_example(place, row, prompt_column, answer_column, settings) for place, row in rows]


def to_task_examples(rows: Sequence[PlacedRow], settings: DataSettings) -> list[Example]:
    """A task writes its own prompts. The rewards of a command may want the answer."""
    column = find_column(rows, settings.answer_column, ANSWER_COLUMNS)
    return [Example(place, row, answer=row.lookup(column) if column else None) for place, row in rows]


def to_demonstrations(rows: Sequence[PlacedRow], settings: DataSettings) -> list[Example]:
    """Each prompt is a whole transcript, and each answer its tools."""
    examples = []
    for place, row in rows:
        prompt_column = find_column([PlacedRow(place, row)], settings.prompt_column, ("messages", *PROMPT_COLUMNS))
        answer_column = find_column([PlacedRow(place, row)], settings.answer_column, ("completion", *ANSWER_COLUMNS))
        if (prompt := prompt_column and row.lookup(prompt_column)) is None:
            raise no_column(place, row, settings.prompt_column or "messages", "A demonstration is a list of messages.")
        try:
            messages = as_messages(_prompt(prompt, row, settings))
            answer = row.lookup(answer_column) if answer_column else None
            if answer not in (None, "") and not any(message["role"] == "assistant" for message in messages[-1:]):
                messages = [*messages, *_reply(answer)]
            if not any(message["role"] == "assistant" for message in messages[1:]):
                raise ValueError("has no reply to learn from, and the row has no answer")
            examples.append(Example(place, row, messages, _tools(row.lookup("tools"))))
        except ValueError as error:
            raise UserError(f"{place}: '{prompt_column}' {error}. Mend or remove the row.") from None
    return examples


def _reply(answer: Any) -> list[Message]:
    """Text that spells out messages which do not begin as a reply is itself what the model is to write."""
    if isinstance(spelled := messages_in(answer), list):
        messages = as_messages(checked_prompt(spelled))
        if spelled is answer or messages[0]["role"] == "assistant":
            return messages
    return as_messages(checked_prompt([{"role": "assistant", "content": str(answer)}]))


def _tools(value: Any) -> tuple[Schema, ...]:
    try:
        functions = [own.get("function", own) for own in (() if value in (None, "", "[]", "null") else unpacked(value))]
        return tuple(tool_schema(own["name"], own.get("description"), own.get("parameters")) for own in functions)
    except (TypeError, LookupError, AttributeError):
        raise ValueError("comes with tools that are not a list of JSON schemas with names") from None


def no_column(place: str, row: Row, name: str, remedy: str) -> UserError:
    if name in row:
        return UserError(f"{place}: '{name}' is empty. Fill it in, or remove the row.")
    columns = ", ".join(repr(column[:40]) for column in row)
    return UserError(f"{place} has no column '{name}'; its columns are {columns}.{did_you_mean(name, row)} {remedy}")


def _example(place: str, row: Row, prompt_column: str, answer_column: str | None, settings: DataSettings) -> Example:
    value = row.lookup(prompt_column)
    if value is None:
        raise no_column(place, row, prompt_column, "Add it, or remove the row.")
    try:
        prompt = _prompt(value, row, settings)
    except ValueError as error:
        raise UserError(f"{place}: '{prompt_column}' {error}. Mend or remove the row.") from None
    answer = row.lookup(answer_column) if answer_column else None
    is_transcript = column_key(prompt_column) != "prompt" and len(prompt) > 1
    if is_transcript and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        # A finished conversation, as supervised data has: its last reply is the reference, not part of the prompt.
        prompt, answer = prompt[:-1], prompt[-1]["content"] if answer is None else answer
    return Example(place, row, prompt, answer)


def _prompt(cell: Any, row: Row, settings: DataSettings) -> Prompt:
    return checked_prompt(with_images(messages_in(cell), row_images(row, settings.image_column)), row.folder)


def messages_in(cell: Any) -> Any:
    """Those that a spreadsheet's cell spells out, or else the cell."""
    if not (isinstance(cell, str) and LIKE_MESSAGES.fullmatch(cell)):
        return cell
    if isinstance(messages := unpacked(cell), str):
        raise ValueError("holds a list of messages that is not valid JSON (put text that only looks so in a message)")
    return messages
