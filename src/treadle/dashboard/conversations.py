"""Turns an episode's record into conversations, with each model call on the reply that it made."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# A call's context is left out. It is long, and the messages before the reply show it.
SHOWN_CALL_KEYS = ("pieces", "logprobs", "versions", "forced", "trained", "is_frozen", "end_reason")
SPECIAL_TOKEN = re.compile("<.+>")

# These are JSON objects: the column `detail` of an episode, and one of its messages or calls.
Detail = dict[str, Any]
StoredMessage = dict[str, Any]
StoredCall = dict[str, Any]


class _Thread(NamedTuple):
    """One conversation, and the indices of the calls that made its replies, the last first."""

    call_indices: list[int]
    messages: list[StoredMessage]


def threads(detail: Detail) -> list[dict[str, Any]]:
    """Return the episode's conversations in the order in which they began.

    A conversation's `parent` is the index of the one that set it to work, as an agent does a
    sub-agent.
    """
    calls = detail.get("calls", [])
    ordered_threads = sorted(_find_threads(detail), key=lambda thread: min(thread.call_indices))
    thread_of_call = {}
    for index, thread in enumerate(ordered_threads):
        for call_index in thread.call_indices:
            thread_of_call[call_index] = index
    turn_rewards = {turn["call"]: turn["reward"] for turn in detail.get("turns", ())}

    shown = []
    for index, thread in enumerate(ordered_threads):
        first_call = calls[min(thread.call_indices)]
        last_call = calls[thread.call_indices[0]]
        parent = thread_of_call.get(first_call["caller"])
        if parent is not None and parent >= index:
            # Only an earlier conversation can be a parent, so that the page draws a tree.
            parent = None
        messages = [_with_call(message, calls, turn_rewards) for message in thread.messages]
        shown.append(
            {
                "role": last_call["role"],
                "policy": last_call["policy"],
                "parent": parent,
                "messages": messages,
            }
        )
    return shown


def _conversations(detail: Detail) -> list[dict[str, Any]]:
    """Return each stored conversation's `messages`, and the index of the `call` that ended it."""
    if detail.get("conversations"):
        return detail["conversations"]
    if detail.get("calls"):
        return [{"call": len(detail["calls"]) - 1, "messages": detail["messages"]}]
    return []


def _find_threads(detail: Detail) -> Iterator[_Thread]:
    calls = detail.get("calls", [])
    unmatched = set(range(len(calls)))
    for conversation in _conversations(detail):
        thread = _match_calls(conversation, calls, unmatched)
        if thread.call_indices:
            unmatched.difference_update(thread.call_indices)
            yield thread
    # The conversations of these calls were not kept, only what they sampled.
    for index in unmatched:
        reply = {
            "role": "assistant",
            "content": _text_without_end_token(calls[index]),
            "call": index,
        }
        yield _Thread([index], [reply])


def _text_without_end_token(call: StoredCall) -> str:
    """Return what a call sampled, as a message would have it."""
    if call["pieces"] and call["end_reason"] != "truncated":
        last_piece = call["pieces"][-1]
        if SPECIAL_TOKEN.fullmatch(last_piece):
            return call["text"].removesuffix(last_piece)
    return call["text"]


def _match_calls(
    conversation: dict[str, Any], calls: list[StoredCall], unmatched: set[int]
) -> _Thread:
    """Give each reply the index of its `call`, going backwards from the one that ended them.

    A reply that no call made, such as a worked example's, gets none.
    """
    messages = [dict(message) for message in conversation["messages"]]
    call_indices: list[int] = []
    for message in reversed(messages):
        message.pop("call", None)
        if message["role"] != "assistant":
            continue
        if call_indices:
            earlier = [index for index in unmatched if index < call_indices[-1]]
            role = calls[conversation["call"]]["role"]
            index = _latest_call_that_made(message, role, calls, earlier)
        else:
            index = conversation["call"]
        if index is not None:
            message["call"] = index
            call_indices.append(index)
    return _Thread(call_indices, messages)


def _latest_call_that_made(
    reply: StoredMessage, role: str, calls: list[StoredCall], candidates: list[int]
) -> int | None:
    for index in sorted(candidates, reverse=True):
        call = calls[index]
        text_fits = not call["pieces"] or reply["content"].strip() in call["text"]
        if call["role"] == role and text_fits:
            return index
    return None


def _with_call(
    message: StoredMessage, calls: list[StoredCall], turn_rewards: dict[int, float]
) -> StoredMessage:
    """Return the message with what the page shows of its call in place of the call's index."""
    index = message.get("call")
    if index is None:
        return message
    call = {key: calls[index][key] for key in SHOWN_CALL_KEYS}
    call["reward"] = turn_rewards.get(index)
    return message | {"call": call}
