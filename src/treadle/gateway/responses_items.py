"""Reads the `input` items of the Responses API as the messages of a chat.

One reply is several items there: its reasoning, its text and each of its calls. In a chat they
are one message of the assistant.
"""

import base64
import json
from collections.abc import Iterable

from treadle.errors import BadRequest
from treadle.gateway import parsing
from treadle.gateway.api import Json
from treadle.gateway.responses_tools import TOOL_SEARCH, ToolTable, flat_name
from treadle.tasks.messages import Message

# This marks an `encrypted_content` as the gateway's own, which is only in base64.
OWN_REASONING_PREFIX = "treadle:"
# These items hold settings, or record that a built-in tool has run. They have no text to show.
IGNORED_ITEMS = ("configuration_update", "web_search_call", "image_generation_call")


def read_items(items: Iterable[Json], tools: ToolTable) -> list[Message]:
    """Return the items' messages. Some items bring further tools, which are added to `tools`."""
    messages: list[Message] = []
    for item in items:
        # An item without a type is a message.
        _read_item({"type": "message"} | item, messages, tools)
    return messages


def _read_item(item: Json, messages: list[Message], tools: ToolTable) -> None:
    match item:
        case {"type": "message", "role": "system" | "developer" | "user" as role}:
            messages.append({"role": role, "content": parsing.content_of(item.get("content"))})
        case {"type": "agent_message", "content": content}:
            # Codex CLI's agents write to each other in these.
            messages.append({"role": "user", "content": parsing.content_of(_in_clear(content))})

        case {"type": "reasoning"}:
            reasoning = _reasoning_of(item)
            if reasoning:
                reply = {"role": "assistant", "content": "", "reasoning_content": reasoning}
                messages.append(reply)
        case {"type": "message", "role": "assistant"}:
            if not _ends_in_reasoning(messages):
                messages.append({"role": "assistant"})
            messages[-1]["content"] = parsing.content_of(item.get("content"))
        case {"type": "function_call", "call_id": _, "name": name, "arguments": arguments}:
            _add_call(messages, item, name, arguments)
        case {"type": "custom_tool_call", "call_id": _, "name": name, "input": str(text)}:
            _add_call(messages, item, name, {"input": text})
        case {"type": "tool_search_call", "call_id": _, "arguments": arguments}:
            _add_call(messages, item, TOOL_SEARCH, arguments)

        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": call_id,
            "output": output,
        }:
            content = parsing.content_of(output)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        case {"type": "tool_search_output", "call_id": call_id, "tools": found} if _is_list(found):
            names = json.dumps(tools.add(found))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": names})
        case {"type": "additional_tools", "tools": additional} if _is_list(additional):
            tools.add(additional)

        case {"type": kind} if kind not in IGNORED_ITEMS:
            raise BadRequest(
                f"input has an item of the type {kind!r:.40} that is incomplete or not supported."
            )


def _is_list(tools: object) -> bool:
    """Say whether this is a list of JSON objects."""
    return isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)


def _add_call(messages: list[Message], item: Json, name: object, arguments: object) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    function = {"name": flat_name(name, item.get("namespace")), "arguments": arguments}
    messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})


def _in_clear(content: object) -> object:
    """Return content with each encrypted part as text. Our model wrote it, so it is not secret."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        match part:
            case {"type": "encrypted_content", "encrypted_content": text}:
                parts.append({"type": "text", "text": text})
            case _:
                parts.append(part)
    return parts


# Reasoning


def encode_reasoning(reasoning: str) -> str:
    """Return an `encrypted_content`, for clients that send nothing else of the item back."""
    return OWN_REASONING_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _reasoning_of(item: Json) -> str:
    """Return an item's reasoning. A summary is not that, and another provider's cannot be read."""
    if item.get("content"):
        return parsing.text_of(item["content"])
    encoded = str(item.get("encrypted_content"))
    if not encoded.startswith(OWN_REASONING_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(OWN_REASONING_PREFIX), validate=True).decode()
    except ValueError:
        raise BadRequest("input has a reasoning item whose encrypted_content is damaged.") from None


def _ends_in_reasoning(messages: list[Message]) -> bool:
    """Say whether the last message is a reply that has nothing but its reasoning so far."""
    if not messages:
        return False
    last = messages[-1]
    return "reasoning_content" in last and not (last["content"] or "tool_calls" in last)
