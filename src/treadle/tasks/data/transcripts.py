"""Joins a prompt and its answer into a transcript, and splits a transcript into the two.

The texts of the ValueErrors continue a sentence that begins with the name of the prompt's column.
"""

from dataclasses import replace
from typing import Any

from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import is_empty
from treadle.tasks.data.turns import LEARNED, is_turn, messages_in, standard_messages
from treadle.tasks.messages import Message, Prompt, as_messages, checked_prompt


def as_demonstration(example: Example, *, is_only_prompt: bool, is_completion: bool) -> Example:
    """Return the example with a whole transcript as its prompt, and with what is learned of it.

    Args:
        example: Its prompt's messages still have their loss marks.
        is_only_prompt: The messages come from a column of prompts, not of whole conversations.
        is_completion: The answer comes from the column `completion`.
    """
    messages = as_messages(example.prompt)
    last = messages[-1]
    ends_with_reply = last["role"] == "assistant"
    # As TRL reads it, a completion continues a prompt that ends with a reply.
    is_continued = ends_with_reply and is_only_prompt and is_completion
    needs_answer = is_continued or not ends_with_reply

    lead = ""
    if needs_answer and not is_empty(example.answer):
        replies = _answer_as_replies(example, messages)
        if is_continued and replies[0]["role"] == "assistant" and not last.get("tool_calls"):
            lead = last["content"]
            messages = messages[:-1]
            replies[0] = replies[0] | {"content": lead + replies[0]["content"]}
        if is_only_prompt:
            # Replies within a prompt are examples or history. Only the answer is learned.
            messages = [message | {LEARNED: False} for message in messages]
        messages = [*messages, *replies]

    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("has no reply to learn from, and the row has no answer")
    unlearned = frozenset(index for index, message in enumerate(messages) if LEARNED in message)
    example = replace(example, prompt=without_loss_marks(messages), unlearned=unlearned, lead=lead)
    if not example.learned_indices():
        raise ValueError("has no reply to learn from: each is marked as not to be learned")
    return example


def _answer_as_replies(example: Example, prompt: Prompt) -> list[Message]:
    replies = replies_in(example.answer, prompt)
    if replies:
        return replies
    return as_messages(checked_prompt([example.reference_message()]))


def replies_in(answer: Any, prompt: Prompt) -> list[Message]:
    """Return the messages that an answer consists of, or none if it is an ordinary answer."""
    if isinstance(answer, dict):
        turns = [answer]
    else:
        turns = messages_in(answer)
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return []
    messages = as_messages(checked_prompt(standard_messages(turns)))
    messages = _without_repeated_prompt(messages, as_messages(prompt))
    roles = [message["role"] for message in messages]
    if roles[0] == "assistant":
        return messages
    # Where text spells out messages that do not begin with a reply, the model is to write it.
    if isinstance(answer, list) and "assistant" in roles:
        return messages
    return []


def _without_repeated_prompt(messages: list[Message], prompt: list[Message]) -> list[Message]:
    """Remove the prompt from the start of an answer's messages. `chosen` often repeats it."""
    prompt_turns = _without_system(prompt)
    turns = _without_system(messages)
    if len(turns) <= len(prompt_turns):
        return messages
    for turn, prompt_turn in zip(turns, prompt_turns, strict=False):
        if turn["role"] != prompt_turn["role"] or turn["content"] != prompt_turn["content"]:
            return messages
    return turns[len(prompt_turns) :]


def _without_system(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] != "system"]


def split_off_last_reply(prompt: Prompt, *, has_answer: bool) -> tuple[Prompt, Message | None]:
    """Split a finished conversation into a prompt and the reply that is its reference.

    A row that has an answer needs no other reference, and only loses its last reply. A reply that
    is marked as not to be learned is no reference, so the last one that is learned is taken.
    """
    if isinstance(prompt, str) or len(prompt) < 2 or prompt[-1]["role"] != "assistant":
        return prompt, None
    if has_answer:
        return prompt[:-1], None
    for index in reversed(range(1, len(prompt))):
        message = prompt[index]
        if message["role"] == "assistant" and LEARNED not in message:
            return prompt[:index], message
    return prompt[:-1], None


def reply_as_answer(reply: Message) -> str:
    """Return the text of a reply's tool calls or, if it has none, its content."""
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    if calls:
        return calls_text(calls)
    return reply["content"]


def without_loss_marks(messages: list[Message]) -> list[Message]:
    """Return copies of the messages without the key that says what is learned."""
    copies = [dict(message) for message in messages]
    for message in copies:
        message.pop(LEARNED, None)
    return copies
