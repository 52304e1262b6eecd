"""Prompts: plain text, or chat messages."""

import json
import re
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]

SHAPE = 'must be text or a list of messages such as {"role": "user", "content": "..."}'


def checked_prompt(value: Any) -> Prompt:
    """A clean copy of a prompt, or a ValueError whose text continues "the prompt ..."."""
    if isinstance(value, str):
        if not value.strip():
            raise ValueError("is empty")
        return _checked_text(value)
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{SHAPE}, but is {repr(value)[:60]}")
    return [_checked_message(message) for message in value]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def wire_message(message: Message) -> Message:
    """As Chat Completions has it, where a call's arguments are JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message


def _checked_message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{SHAPE}, but holds {repr(message)[:60]}")
    role, content = message["role"].strip().lower(), message.get("content")
    if not re.fullmatch(r"[a-z_]+", role):
        raise ValueError(f"has the role {message['role']!r}, where a template expects system, user or assistant")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f"has a {role} message whose content is not text: {repr(content)[:60]}")
    if message.get("tool_calls"):
        message = message | {"tool_calls": [_checked_call(call) for call in message["tool_calls"]]}
    # Parquet gives every message every key that any has, as None, which misleads templates.
    return {key: item for key, item in message.items() if item not in (None, [])} | {
        "role": role,
        "content": _checked_text(content),
    }


def _checked_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as a dictionary, and OpenAI's clients give them as JSON text."""
    try:
        name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
        arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise ValueError(f"has a tool call without a function's name and JSON arguments: {call!r:.80}") from None
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {"type": "function", **identity, "function": {"name": name, "arguments": arguments}}


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds half of a Unicode character ({text[error.start]!a})") from None
    return text


def followed_by(prompt: Prompt, text: str) -> Prompt:
    """With a paragraph added to the user's last message."""
    if not text or isinstance(prompt, str):
        return f"{prompt}\n\n{text}" if text else prompt
    last = max((place for place, message in enumerate(prompt) if message["role"] == "user"), default=0)
    return [m | {"content": f"{m['content']}\n\n{text}"} if place == last else m for place, m in enumerate(prompt)]
