"""Reads conversations, in the layouts of OpenAI, ShareGPT, Anthropic and others, as chat messages.

A turn is an entry of a conversation as the data has it, and a message is what it becomes. What is
not recognised is left for `checked_prompt` to refuse. The texts of the ValueErrors continue a
sentence that begins with the column's name.
"""

import re
from collections.abc import Sequence
from typing import Any

from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.calls import read_call
from treadle.tasks.data.rows import parse_list_cell
from treadle.tasks.messages import Message

# Text such as [{"role": "user", "content": "Hi"}], whether or not it can be parsed.
LIKE_MESSAGES = re.compile(
    r"""
    \s* \[ \s* \{
    (
        (?= .* ["']role["'] ) (?= .* ["'](content|tool_calls)["'] )     # OpenAI's keys
      | (?= .* ["']from["'] ) (?= .* ["']value["'] )                    # ShareGPT's keys
    )
    .* \} \s* \] \s*
    """,
    re.DOTALL | re.VERBOSE,
)
# The `type` of a part of a message's content.
PART_TYPE = re.compile(
    r"""
      (\w+_)? (text|image|audio|video|file|thinking|reasoning) (_\w+)?  # input_text, image_url
    | tool_\w+                                                          # tool_use, tool_result
    """,
    re.VERBOSE,
)
TEXT_PARTS = ("input_text", "output_text")

ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
# The content of a turn with one of these roles is the assistant's call, as JSON.
CALLING_ROLES = ("function_call", "tool_call")
KNOWN_ROLES = ("system", "user", "assistant", "tool", *ROLE_ALIASES, *CALLING_ROLES)
CONTENT_KEYS = ("content", "value", "tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# A loss mark says whether a reply is learned. All of them become this one key, which a message has
# only if it is not learned.
LEARNED = "learned"
# A reply is not learned if one of these is 0 or false. They are OpenAI's, Axolotl's, ms-swift's,
# slime's and their like.
LEARNING_KEYS = (
    "weight",
    "train",
    "training",
    "trainable",
    "learn",
    LEARNED,
    "loss",
    "loss_mask",
    "step_loss_mask",
)
# torchtune's mark means the opposite.
MASKING_KEY = "masked"
# Axolotl can also mark parts of a message.
SPAN_KEYS = ("train_detail", "training_detail")
TRUTH_VALUES = {"1": True, "true": True, "0": False, "false": False}


def messages_in(cell: Any) -> Any:
    """Return the turns that a spreadsheet's cell spells out, or else the cell."""
    if not (isinstance(cell, str) and LIKE_MESSAGES.fullmatch(cell)):
        return cell
    turns = parse_list_cell(cell)
    if isinstance(turns, str):
        raise ValueError(
            "holds a list of messages that is not valid JSON "
            "(put text that only looks so in a message)"
        )
    if "role" in turns[0] or is_turn(turns[0]):
        return turns
    return cell


def is_turn(value: Any) -> bool:
    """Tell a turn from other objects with such keys, as a person with a role."""
    if not isinstance(value, dict):
        return False
    role = str(_given_role(value)).strip().lower()
    return role in KNOWN_ROLES and any(key in value for key in CONTENT_KEYS)


def _given_role(turn: dict[str, Any]) -> Any:
    return turn.get("role") or turn.get("from")


def standard_messages(turns: Any, loss_mask: Any = None) -> Any:
    """Convert a list of turns to messages. Anything else is returned as it is.

    Each reply that is not to be learned gets `LEARNED: False`. `loss_mask` is the row's column of
    that name, which has a 1 or a 0 for each turn.
    """
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, dict) for turn in turns):
        return turns
    if loss_mask is not None:
        turns = _with_loss_mask(turns, loss_mask)
    messages: list[Message] = []
    for turn in turns:
        for message in _convert(turn):
            if messages and _must_merge(messages[-1], message, turn):
                messages[-1] = _merge(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _with_loss_mask(turns: Sequence[dict[str, Any]], loss_mask: Any) -> list[dict[str, Any]]:
    if not isinstance(loss_mask, list | tuple) or len(loss_mask) != len(turns):
        raise ValueError(
            f"has {len(turns)} messages, and the row's loss_mask does not have a 1 or 0 for each"
        )
    return [turn | {"loss_mask": mark} for turn, mark in zip(turns, loss_mask, strict=True)]


def _must_merge(previous: Message, message: Message, turn: dict[str, Any]) -> bool:
    """Return whether a message, which came from `turn`, belongs to the one before it.

    Templates take one system message, and one assistant's message for all the calls of a reply.
    """
    if previous.get("role") != message.get("role"):
        return False
    if message.get("role") == "system":
        return isinstance(previous.get("content"), str) and isinstance(message.get("content"), str)
    return _given_role(turn) in CALLING_ROLES


def _merge(previous: Message, message: Message) -> Message:
    if message["role"] == "system":
        return previous | {"content": f"{previous['content']}\n\n{message['content']}"}
    tool_calls = [*previous.get("tool_calls", ()), *message["tool_calls"]]
    return message | previous | {"tool_calls": tool_calls}


def _convert(turn: dict[str, Any]) -> list[Message]:
    """Convert one turn. It gives one message, and one more for each of Anthropic's tool results."""
    message = {key: value for key, value in turn.items() if value is not None}
    is_sharegpt = "role" not in message and "from" in message and "value" in turn
    if is_sharegpt:
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", None)
    if not isinstance(message.get("role"), str):
        return [turn]

    # Each of these changes the message in place.
    _normalise_role(message)
    _normalise_loss_marks(message)
    _normalise_reasoning(message)
    tool_results = _normalise_content(message)
    if "tool_calls" in message:
        message["tool_calls"] = _standard_calls(message["tool_calls"])

    if tool_results and not message["content"]:
        return tool_results
    return [*tool_results, message]


def _normalise_role(message: Message) -> None:
    """Give the role its usual name, and move a call in an older layout to `tool_calls`."""
    role = message["role"].strip().lower()
    message["role"] = ROLE_ALIASES.get(role, role)
    if role in CALLING_ROLES:
        message["role"] = "assistant"
        message["tool_calls"] = message.pop("content", None)
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")


def _normalise_loss_marks(message: Message) -> None:
    """Remove all loss marks, and set `LEARNED` to False on a reply that any of them excludes."""
    marks = {}
    for key in (*LEARNING_KEYS, MASKING_KEY, *SPAN_KEYS):
        if key in message:
            marks[key] = message.pop(key)
    if message["role"] != "assistant":
        return
    for key, mark in marks.items():
        if not _allows_learning(key, mark):
            message[LEARNED] = False


def _allows_learning(key: str, mark: Any) -> bool:
    if key in SPAN_KEYS:
        if mark:
            raise ValueError(f"has a reply with {key}, but a reply is learned whole or not at all")
        return True
    is_set = TRUTH_VALUES.get(answer_text(mark).strip().lower())
    if is_set is None:
        raise ValueError(
            f"has a reply whose {key} is {mark!r:.40}, where only 1 or 0 can be honoured"
        )
    if key == MASKING_KEY:
        return not is_set
    return is_set


def _normalise_reasoning(message: Message) -> None:
    """Move reasoning, under any of its names, to `reasoning_content`."""
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            reasoning = message.pop(key)
            if reasoning:
                message.setdefault("reasoning_content", reasoning)


def _normalise_content(message: Message) -> list[Message]:
    """Leave only text and images in the content, and return the tool results that were in it."""
    content = message.get("content")
    if _is_json_content(message):
        message["content"] = answer_text(content)
        return []
    parts = _as_parts(content)
    if parts is None:
        return []
    return _take_parts_apart(message, parts)


def _as_parts(content: Any) -> Sequence[dict[str, Any]] | None:
    """Return the content as a list of parts, or None if it does not consist of parts."""
    if isinstance(content, dict):
        content = [content]
    if isinstance(content, list | tuple) and all(map(_is_part, content)):
        return content
    return None


def _is_part(value: Any) -> bool:
    """Return whether this is a part. Audio counts too, so that it is refused and not learned."""
    if not isinstance(value, dict):
        return False
    if value.keys() == {"text"}:
        return True
    part_type = value.get("type")
    return isinstance(part_type, str) and bool(PART_TYPE.fullmatch(part_type))


def _is_json_content(message: Message) -> bool:
    """Return whether the content is a number, or a structured reply or result, to write as JSON."""
    content = message.get("content")
    if isinstance(content, int | float):
        return True
    if message["role"] not in ("assistant", "tool"):
        return False
    if not isinstance(content, dict | list | tuple):
        return False
    if _as_parts(content) is None:
        return True
    if message.get("tool_calls"):
        return False
    # An empty list, or a lone object such as {"text": "hi"}, only looks as if it had parts.
    if isinstance(content, dict):
        return content.get("type") != "text"
    return content == []


def _take_parts_apart(message: Message, parts: Sequence[dict[str, Any]]) -> list[Message]:
    """Move reasoning and calls from the parts to fields of the message, and return tool results."""
    content = []
    tool_results = []
    for part in parts:
        part_type = part.get("type")
        if part_type in ("thinking", "reasoning"):
            thoughts = part.get(part_type) or part.get("text") or ""
            message["reasoning_content"] = message.get("reasoning_content", "") + str(thoughts)
        elif part_type == "tool_use":
            message["tool_calls"] = [*message.get("tool_calls", ()), part]
        elif part_type == "tool_result":
            result = {
                "role": "tool",
                "tool_call_id": part.get("tool_use_id"),
                "content": part.get("content") or "",
            }
            tool_results += _convert(result)
        elif part_type is None or part_type in TEXT_PARTS:
            content.append({"type": "text", "text": part.get("text") or ""})
        else:
            content.append(_with_image_url(part))
    message["content"] = content
    return tool_results


def _with_image_url(part: dict[str, Any]) -> dict[str, Any]:
    """Convert an image part in Anthropic's layout, which has the image under `source`."""
    source = part.get("source")
    if part["type"] != "image" or not isinstance(source, dict):
        return part
    url = source.get("url")
    if not url:
        url = f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image", "image": url}


def _standard_calls(value: Any) -> list[dict[str, Any]]:
    """Convert one call or a list of them, which may be JSON text."""
    items = structure_in(value)
    if not items:
        return []
    if not isinstance(items, list | tuple):
        items = [items]
    calls = []
    for item in items:
        call = read_call(item)
        if call is None:
            raise ValueError(
                f"has a tool call without a function's name and JSON arguments: {item!r:.80}"
            )
        calls.append({"id": item.get("id"), "function": call})
    return calls
