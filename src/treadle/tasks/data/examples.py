"""Finds each row's prompt and answer, and refuses rows that could not be trained on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, PlacedRow, Row, column_key
from treadle.tasks.messages import Prompt, checked_prompt
from treadle.tasks.settings import DataSettings


@dataclass(frozen=True)
class Example:
    place: str
    row: Row
    prompt: Prompt = ""  # empty for a task, which writes its own prompts
    answer: Any = None


def find_column(rows: Sequence[PlacedRow], chosen: str | None, usual: Sequence[str]) -> str | None:
    names = [chosen] if chosen else usual
    return next((name for name in names if any(row.lookup(name) is not None for _, row in rows)), None)


def to_examples(rows: Sequence[PlacedRow], settings: DataSettings) -> list[Example]:
    prompt_column = find_column(rows, settings.prompt_column, PROMPT_COLUMNS)
    answer_column = find_column(rows, settings.answer_column, ANSWER_COLUMNS)
    if prompt_column is None:
        remedy = "Name the one with the prompt with --prompt-column; a CSV file needs a header line."
        raise no_column(*rows[0], settings.prompt_column or "prompt", remedy)
    if settings.answer_column and answer_column is None:
        raise no_column(
            *rows[0], settings.answer_column, "Set --answer-column, which a recipe or a run may have set for you."
        )
    return [_example(place, row, prompt_column, answer_column) for place, row in rows]


def no_column(place: str, row: Row, name: str, remedy: str) -> UserError:
    if name in row:
        return UserError(f"{place}: '{name}' is empty. Fill it in, or remove the row.")
    columns = ", ".join(repr(column[:40]) for column in row)
    return UserError(f"{place} has no column '{name}'; its columns are {columns}.{did_you_mean(name, row)} {remedy}")


def _example(place: str, row: Row, prompt_column: str, answer_column: str | None) -> Example:
    value = row.lookup(prompt_column)
    if value is None:
        raise no_column(place, row, prompt_column, "Add it, or remove the row.")
    try:
        prompt = checked_prompt(_messages_in_cell(value))
    except ValueError as error:
        raise UserError(f"{place}: '{prompt_column}' {error}. Mend or remove the row.") from None
    answer = row.lookup(answer_column) if answer_column else None
    is_transcript = column_key(prompt_column) != "prompt" and len(prompt) > 1
    if is_transcript and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        # A finished conversation, as supervised data has: its last reply is the reference, not part of the prompt.
        prompt, answer = prompt[:-1], prompt[-1]["content"] if answer is None else answer
    return Example(place, row, prompt, answer)


def _messages_in_cell(value: Any) -> Any:
    """A spreadsheet can hold messages only as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        try:
            return json.loads(value)
        except ValueError:
            pass  # a prompt that only talks about such a list
    return value
