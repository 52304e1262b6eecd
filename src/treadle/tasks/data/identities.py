"""Numbers that are equal for two rows which put the same question to a model, however their files hold them."""

import hashlib
import json
import re
import unicodedata
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.chat_columns import system_of
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import PROMPT_COLUMNS, column_key
from treadle.tasks.images import image_source, inlined, is_image
from treadle.tasks.messages import Message, as_messages, images_in

TURN_MARK = re.compile(
    r"<[|\uff5c][^<>]*>(?:user|assistant)?|<\w+_of_turn>(?:user|model)?|\[/?INST\]"
)
BOOKKEEPING_COLUMNS = ("id", "idx", "index", "uid", "uuid", "split", "unnamed:_0", "")
ANY_CONTEXT = "any"  # stands for a system message and tools, whatever they are
NO_CONTEXT = [""]


class IdentityCollector:
    """Gathers the identities of one set's examples, in arrays that take little memory."""

    def __init__(
        self, image_column: str | None, *, is_held_out: bool, are_transcripts: bool
    ) -> None:
        self._image_column = image_column
        self._is_held_out = is_held_out
        self._are_transcripts = are_transcripts
        self._examples = 0
        self._identities = array("Q")
        self._owners = array("q")
        self._task_questions = array("Q")
        self._task_owners = array("q")

    def add(self, example: Example) -> None:
        found = [_row_identity(example, self._image_column)]
        if not self._is_held_out:
            found += _trained_identities(example, is_transcript=self._are_transcripts)
        elif example.prompt:
            found += _held_out_identities(example)
        else:
            question = _task_question_identity(example)
            if question is not None:
                self._task_questions.append(question)
                self._task_owners.append(self._examples)
        self._identities.extend(found)
        self._owners.extend([self._examples] * len(found))
        self._examples += 1

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the identities, and for each the index of the example that has it."""
        questions = np.array(self._task_questions, np.uint64)
        _, first_places, counts = np.unique(questions, return_index=True, return_counts=True)
        # A text that several of a task's rows share, such as "Play the game", says nothing about any one of them.
        telling = first_places[counts == 1]
        identities = np.concatenate([np.array(self._identities, np.uint64), questions[telling]])
        owners = np.concatenate(
            [np.array(self._owners, np.int64), np.array(self._task_owners, np.int64)[telling]]
        )
        return identities, owners


def _trained_identities(example: Example, *, is_transcript: bool) -> list[int]:
    """Identify each prompt that a training row teaches a reply to."""
    if not is_transcript:
        prompts = [as_messages(example.prompt)] if example.prompt else []
    elif isinstance(example.prompt, str):
        # Which of a rendered transcript's turns are questions only its template knows, so each may be one.
        prompts = [as_messages(turn) for turn in TURN_MARK.split(example.prompt) if turn.strip()]
    else:
        prompts = [example.prompt[:place] for place in example.learned_places()]
    identities = []
    for messages in prompts:
        question = _question(messages)
        identities += [
            _digest([_context(example, messages), question]),
            _digest([ANY_CONTEXT, question]),
        ]
    return identities


def _held_out_identities(example: Example) -> list[int]:
    """Identify the training prompts that would give a held-out row's prompt away.

    The same question under another system message is another prompt. But one file may spell out what another leaves
    to the recipe or to a task, so a row without a system message and tools matches its question under any.
    """
    messages = as_messages(example.prompt)
    question = _question(messages)
    context = _context(example, messages)
    if context == NO_CONTEXT:
        return [_digest([ANY_CONTEXT, question])]
    return [_digest([context, question]), _digest([NO_CONTEXT, question])]


def _task_question_identity(example: Example) -> int | None:
    """Identify the question that a task's row holds, as a warm-up's transcript would ask it."""
    for column in PROMPT_COLUMNS:
        text = example.row.lookup(column)
        if isinstance(text, str):
            return _digest([ANY_CONTEXT, _question(as_messages(text))])
    return None


def _row_identity(example: Example, image_column: str | None) -> int:
    """Identify a whole row, of which a task may use any part. A table's `5` is the same as JSON's."""
    row = example.row
    # A question with its answer is the same row under any number. In other rows, an id may be all that a task has.
    is_complete = example.answer is not None and any(column in row for column in PROMPT_COLUMNS)
    parts = []
    for name in sorted(row, key=column_key):
        if is_complete and column_key(name) in BOOKKEEPING_COLUMNS:
            continue
        if image_column and column_key(name) == column_key(image_column):
            text = " ".join(map(_picture, example.column_images))
        else:
            text = _cell_text(row.lookup(name))
        if text:
            parts += [column_key(name), text]
    parts += map(
        _picture, images_in(example.prompt)
    )  # a relative path names another picture in each folder
    return _digest(["row", *parts])


def _context(example: Example, messages: Sequence[Message]) -> list[str]:
    """Return the row's system message and the names of its tools."""
    system = system_of(messages) or example.system
    return [_folded(system), *sorted(str(tool["function"]["name"]) for tool in example.tools)]


def _question(messages: Sequence[Message]) -> list[str]:
    """Return what follows the system message, up to letter case and spacing."""
    if system_of(messages) is not None:
        messages = messages[1:]
    parts = []
    for message in messages:
        parts += [message["role"], _folded(message["content"])]
        parts += [_picture(image) for image in message.get("images", ())]
        if "tool_calls" in message:
            parts.append(calls_text(call["function"] for call in message["tool_calls"]))
    return parts


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if is_image(value):
        return _picture(value)
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = structure_in(value)
    return _folded(answer_text(value))


def _picture(image: Any) -> str:
    """The same bytes are the same picture, under any name. One on the web is known by its address."""
    with suppress(ValueError):
        return inlined(image_source(image))
    return answer_text(image)  # `str` would shorten an array


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _digest(parts: list[Any]) -> int:
    """With 64 bits, a million rows on each side have a false match about once in a few million runs."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest())
