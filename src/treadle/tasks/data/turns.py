"""Reads conversations, in the layouts of OpenAI, ShareGPT, Anthropic and others, as chat messages.

The texts of the ValueErrors continue "the column ...". What is not recognised is left for `checked_prompt` to refuse.
"""

import re
from typing import Any

from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.calls import read_call
from treadle.tasks.data.rows import unpacked
from treadle.tasks.messages import Message

LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{
    ( (?=.*["']role["'])(?=.*["'](content|tool_calls)["']) | (?=.*["']from["'])(?=.*["']value["']) )
    .*\}\s*\]\s*""",
    re.DOTALL | re.VERBOSE,
)
ROLES = {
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
CALLING_ROLES = ("function_call", "tool_call")  # whose content is the assistant's call, as JSON
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("input_text", "output_text")
PART_TYPE = re.compile(r"(\w+_)?(text|image|audio|video|file|thinking|reasoning)(_\w+)?|tool_\w+")

# A message is not learned if one of these is 0 or false: OpenAI's, Axolotl's, ms-swift's, slime's and their like.
LEARNED = "learned"  # the one key that all the marks become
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
MASKING_KEY = "masked"  # torchtune's, which means the opposite
SPAN_KEYS = ("train_detail", "training_detail")  # Axolotl's marks on parts of a message
TRUTH_VALUES = {"1": True, "true": True, "0": False, "false": False}


def messages_in(cell: Any) -> Any:
    """Return the messages that a spreadsheet's cell spells out, or else the cell."""
    if not (isinstance(cell, str) and LIKE_MESSAGES.fullmatch(cell)):
        return cell
    messages = unpacked(cell)
    if isinstance(messages, str):
        raise ValueError(
            "holds a list of messages that is not valid JSON (put text that only looks so in a message)"
        )
    if "role" not in messages[0] and not is_turn(messages[0]):
        return cell
    return messages


def is_turn(value: Any) -> bool:
    """Tell a message from other objects with such keys, as a person with a role or a payment from someone."""
    if not isinstance(value, dict):
        return False
    speaker = str(value.get("role") or value.get("from")).strip().lower()
    is_known = speaker in ("system", "user", "assistant", "tool", *ROLES, *CALLING_ROLES)
    return is_known and any(
        key in value for key in ("content", "value", "tool_calls", "function_call")
    )


def standard_messages(turns: Any, mask: Any = None) -> Any:
    """Convert a list of turns. Each message that is not to be learned gets `LEARNED: False`.

    `mask` is a row's `loss_mask`, which has a 1 or a 0 for each turn.
    """
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, dict) for turn in turns):
        return turns
    if mask is not None:
        if not isinstance(mask, list | tuple) or len(mask) != len(turns):
            raise ValueError(
                f"has {len(turns)} messages, and the row's loss_mask does not have a 1 or 0 for each"
            )
        turns = [turn | {"loss_mask": mark} for turn, mark in zip(turns, mask, strict=True)]
    messages: list[Message] = []
    for turn in turns:
        for message in _converted(turn):
            if messages and _belongs_to(messages[-1], message, turn):
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _converted(turn: dict[str, Any]) -> list[Message]:
    """One turn is one message, except that each of Anthropic's tool results is a message of its own."""
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and "from" in message and "value" in turn:
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", None)
    if not isinstance(message.get("role"), str):
        return [turn]
    role = message["role"].strip().lower()
    message["role"] = ROLES.get(role, role)
    if role in CALLING_ROLES:
        message["role"] = "assistant"
        message["tool_calls"] = message.pop("content", None)
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    _gather_marks(message)
    _gather_reasoning(message)
    results = _take_parts_apart(message)
    if "tool_calls" in message:
        message["tool_calls"] = _standard_calls(message["tool_calls"])
    if results and not message["content"]:
        return results
    return [*results, message]


def _gather_marks(message: Message) -> None:
    marks = {
        key: message.pop(key) for key in (*LEARNING_KEYS, MASKING_KEY, *SPAN_KEYS) if key in message
    }
    if message["role"] != "assistant":
        return
    for key, mark in marks.items():
        if key in SPAN_KEYS:
            if mark:
                raise ValueError(
                    f"has a reply with {key}, but a reply is learned whole or not at all"
                )
            continue
        is_set = TRUTH_VALUES.get(answer_text(mark).strip().lower())
        if is_set is None:
            raise ValueError(
                f"has a reply whose {key} is {mark!r:.40}, where only 1 or 0 can be honoured"
            )
        is_learned = not is_set if key == MASKING_KEY else is_set
        if not is_learned:
            message[LEARNED] = False


def _gather_reasoning(message: Message) -> None:
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            reasoning = message.pop(key)
            if reasoning:
                message.setdefault("reasoning_content", reasoning)


def _take_parts_apart(message: Message) -> list[Message]:
    """Leave only text and images in the content, and return the tool results that were in it."""
    content = message.get("content")
    is_structured = message["role"] in ("assistant", "tool") and not message.get("tool_calls")
    if is_structured and (
        content == [] or (isinstance(content, dict) and content.get("type") != "text")
    ):
        message["content"] = answer_text(content)
        return []
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list | tuple):
        if isinstance(content, int | float):
            message["content"] = answer_text(content)
        return []
    if not all(map(_is_part, parts)):
        if message["role"] in ("assistant", "tool"):  # a structured reply or result
            message["content"] = answer_text(content)
        return []
    kept = []
    results = []
    for part in parts:
        kind = part.get("type")
        if kind in ("thinking", "reasoning"):
            thoughts = part.get(kind) or part.get("text") or ""
            message["reasoning_content"] = message.get("reasoning_content", "") + str(thoughts)
        elif kind == "tool_use":
            message["tool_calls"] = [*message.get("tool_calls", ()), part]
        elif kind == "tool_result":
            result = {
                "role": "tool",
                "tool_call_id": part.get("tool_use_id"),
                "content": part.get("content") or "",
            }
            results += _converted(result)
        elif kind is None or kind in TEXT_PARTS:
            kept.append({"type": "text", "text": part.get("text") or ""})
        else:
            kept.append(_with_image_url(part))
    message["content"] = kept
    return results


def _is_part(value: Any) -> bool:
    """Audio and the like count too, so that they are refused and not taught as JSON."""
    if not isinstance(value, dict):
        return False
    if value.keys() == {"text"}:
        return True
    kind = value.get("type")
    return isinstance(kind, str) and bool(PART_TYPE.fullmatch(kind))


def _with_image_url(part: dict[str, Any]) -> dict[str, Any]:
    """Anthropic puts an image under `source`."""
    source = part.get("source")
    if part["type"] != "image" or not isinstance(source, dict):
        return part
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image", "image": url}


def _standard_calls(value: Any) -> list[dict[str, Any]]:
    items = structure_in(value) or []
    calls = []
    for item in items if isinstance(items, list | tuple) else [items]:
        call = read_call(item)
        if call is None:
            raise ValueError(
                f"has a tool call without a function's name and JSON arguments: {item!r:.80}"
            )
        calls.append({"id": item.get("id"), "function": call})
    return calls


def _belongs_to(before: Message, message: Message, turn: dict[str, Any]) -> bool:
    """Templates take one system message, and one assistant's message for all the calls of a turn."""
    if before.get("role") != message.get("role"):
        return False
    if message.get("role") == "system":
        return all(isinstance(system.get("content"), str) for system in (before, message))
    return (turn.get("role") or turn.get("from")) in CALLING_ROLES


def _joined(before: Message, message: Message) -> Message:
    if message["role"] == "system":
        return before | {"content": f"{before['content']}\n\n{message['content']}"}
    return (
        message | before | {"tool_calls": [*before.get("tool_calls", ()), *message["tool_calls"]]}
    )
