"""Hashes examples, so that held-out rows which also occur in the training data can be found.

An identity is a number that is equal for two rows which put the same question to a model, however
their files hold them. An example has several: one for the whole row, and some for its prompts. A
prompt's context is its system message and the names of its tools.
"""

import hashlib
import json
import re
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.chat_columns import system_of
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import PROMPT_COLUMNS, column_key
from treadle.tasks.images import as_data_url, image_source, is_image
from treadle.tasks.messages import Message, as_messages, images_in

# What divides the turns of a rendered transcript. \uff5c is DeepSeek's full-width bar.
TURN_MARK = re.compile(
    r"""
      <[|\uff5c][^<>]*> (?:user|assistant)?     # <|im_start|>user
    | <\w+_of_turn> (?:user|model)?             # <start_of_turn>model
    | \[/?INST\]
    """,
    re.VERBOSE,
)
BOOKKEEPING_COLUMNS = ("id", "idx", "index", "uid", "uuid", "split", "unnamed:_0", "")
# This stands for any context, and the other for that of a row without a system message and tools.
ANY_CONTEXT = "any"
NO_CONTEXT = [""]


class IdentityCollector:
    """Gathers the identities of one set's examples, in arrays that take little memory."""

    def __init__(
        self, image_column: str | None, *, is_held_out: bool, are_transcripts: bool
    ) -> None:
        self._image_column = image_column
        self._is_held_out = is_held_out
        self._are_transcripts = are_transcripts
        self._example_count = 0
        # Each array of identities has one beside it, with the index of each identity's example.
        self._identities = array("Q")
        self._indices = array("q")
        self._task_questions = array("Q")
        self._task_indices = array("q")

    def add(self, example: Example) -> None:
        """Record the identities of the set's next example."""
        index = self._example_count
        self._example_count += 1
        identities = [_row_identity(example, self._image_column)]
        if not self._is_held_out:
            identities += _trained_identities(example, is_transcript=self._are_transcripts)
        elif example.prompt:
            identities += _held_out_identities(example)
        else:
            question = _task_question_identity(example)
            if question is not None:
                self._task_questions.append(question)
                self._task_indices.append(index)
        if example.sampled:
            identities += example.sampled.row_identities
        self._identities.extend(identities)
        self._indices.extend([index] * len(identities))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the identities, and for each the index of its example. Both are [identities]."""
        questions = np.array(self._task_questions, np.uint64)
        question_indices = np.array(self._task_indices, np.int64)
        # A text that several of a task's rows share, such as "Play the game", identifies none.
        _, first_positions, counts = np.unique(questions, return_index=True, return_counts=True)
        unshared = first_positions[counts == 1]
        identities = np.concatenate([np.array(self._identities, np.uint64), questions[unshared]])
        indices = np.concatenate([np.array(self._indices, np.int64), question_indices[unshared]])
        return identities, indices


def _trained_identities(example: Example, *, is_transcript: bool) -> list[int]:
    """Identify each prompt that a training row teaches a reply to."""
    identities = []
    for messages in _trained_prompts(example, is_transcript):
        question = _question(messages)
        identities.append(_digest([_context(example, messages), question]))
        identities.append(_digest([ANY_CONTEXT, question]))
    return identities


def _trained_prompts(example: Example, is_transcript: bool) -> list[list[Message]]:
    if not example.prompt:
        return []
    if not is_transcript:
        return [as_messages(example.prompt)]
    if isinstance(example.prompt, str):
        # Only its template knows which turns of a rendered transcript are questions. Each may be.
        return [as_messages(turn) for turn in TURN_MARK.split(example.prompt) if turn.strip()]
    return [example.prompt[:index] for index in example.learned_indices()]


def _held_out_identities(example: Example) -> list[int]:
    """Identify the training prompts that would give a held-out row's prompt away.

    The same question in another context is another prompt. But one file may spell out what another
    leaves to the recipe or to a task, so a row without a context matches its question in any.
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
    """Identify a whole row, of which a task may use any part. A table's "5" equals JSON's 5."""
    row = example.row
    # A question with its answer is the same row under any id. In other rows, an id may be all that
    # a task has.
    is_complete = example.answer is not None and any(column in row for column in PROMPT_COLUMNS)
    parts = []
    for name in sorted(row, key=column_key):
        key = column_key(name)
        if is_complete and key in BOOKKEEPING_COLUMNS:
            continue
        if image_column and key == column_key(image_column):
            text = " ".join(map(_image_text, example.column_images))
        else:
            text = _cell_text(row.lookup(name))
        if text:
            parts += [key, text]
    # The same relative path names another image in each folder.
    parts += map(_image_text, images_in(example.prompt))
    return _digest(["row", *parts])


def _context(example: Example, messages: Sequence[Message]) -> list[str]:
    """Return the row's system message and the names of its tools."""
    system = system_of(messages) or example.system
    tool_names = sorted(str(tool["function"]["name"]) for tool in example.tools)
    return [_normalise(system), *tool_names]


def _question(messages: Sequence[Message]) -> list[str]:
    """Return what follows the system message, without regard to letter case and spacing."""
    if system_of(messages) is not None:
        messages = messages[1:]
    parts = []
    for message in messages:
        parts += [message["role"], _normalise(message["content"])]
        parts += map(_image_text, message.get("images", ()))
        if "tool_calls" in message:
            parts.append(calls_text(call["function"] for call in message["tool_calls"]))
    return parts


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if is_image(value):
        return _image_text(value)
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = structure_in(value)
    return _normalise(answer_text(value))


def _image_text(image: Any) -> str:
    """Return an image's bytes as a data URL, whatever its name. One on the web has its address."""
    try:
        return as_data_url(image_source(image))
    except ValueError:
        # `str` would shorten an array.
        return answer_text(image)


def _normalise(text: str) -> str:
    words = unicodedata.normalize("NFC", text).casefold().split()
    return " ".join(words)


def _digest(parts: list[Any]) -> int:
    """Hash to 64 bits. A million rows on each side then match falsely once in millions of runs."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest)
