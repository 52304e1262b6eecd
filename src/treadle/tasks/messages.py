"""Prompts: plain text, or chat messages.

A checked message's content is always text. If it has `images`, a mark in that text stands for each.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.tasks.images import image_source

Message = dict[str, Any]
Prompt = str | list[Message]

IMAGE_MARK = "\ufffc"  # Unicode's, for an object within text
IMAGE_PARTS = ("image", "image_url", "input_image")
PARTS = ("text", *IMAGE_PARTS)
SHAPE = 'must be text or a list of messages such as {"role": "user", "content": "..."}'


def checked_prompt(value: Any, folder: Path | None = None) -> Prompt:
    """A clean copy of a prompt, or a ValueError whose text continues "the prompt ...". Images lie in `folder`."""
    if isinstance(value, str):
        if not value.strip():
            raise ValueError("is empty")
        return _checked_text(value)
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{SHAPE}, but is {repr(value)[:60]}")
    return [_checked_message(message, folder) for message in value]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def wire_message(message: Message) -> Message:
    """As Chat Completions has it, where a call's arguments are JSON text."""
    if message.get("images"):
        parts = content_parts(message, lambda url: {"type": "image_url", "image_url": {"url": url}})
        message = {key: value for key, value in message.items() if key != "images"} | {
            "content": parts
        }
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return (
        message | {"content": message["content"] or None, "tool_calls": calls} if calls else message
    )


def _checked_message(message: Any, folder: Path | None) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{SHAPE}, but holds {repr(message)[:60]}")
    role = message["role"].strip().lower()
    if role == "developer":  # OpenAI's newer name, which most templates refuse or pass over
        role = "system"
    content = message.get("content")
    if not re.fullmatch(r"[a-z_]+", role):
        raise ValueError(
            f"has the role {message['role']!r}, where a template expects system, user or assistant"
        )
    if message.get("images") and isinstance(content, str):
        content = content_parts(message, lambda image: {"type": "image", "image": image})
    if isinstance(content, list) and all(
        isinstance(p, dict) and p.get("type") in PARTS for p in content
    ):
        message = message | {
            "images": [_source(part, folder) for part in content if part["type"] != "text"]
        }
        texts = [
            str(p.get("text", "")).replace(IMAGE_MARK, "") if p["type"] == "text" else IMAGE_MARK
            for p in content
        ]
        content = "".join(texts)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(
            f"has a {role} message whose content is not text or images: {repr(content)[:60]}"
        )
    if message.get("tool_calls"):
        message = message | {"tool_calls": [_checked_call(call) for call in message["tool_calls"]]}
    # Parquet gives every message every key that any has, as None, which misleads templates.
    filled = {key: item for key, item in message.items() if item not in (None, [])}
    return filled | {"role": role, "content": _checked_text(content)}


def image_of(part: dict[str, Any]) -> Any:
    """Under any of the keys that OpenAI and transformers use; None for a place that the row's images fill."""
    return next(
        (part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None),
        None,
    )


def _source(part: dict[str, Any], folder: Path | None) -> str:
    if (image := image_of(part)) is None:
        raise ValueError("has a place for an image, and no image for it")
    try:
        return image_source(image, folder)
    except ValueError as error:
        raise ValueError(f"has an image that {error}") from None


def content_parts(
    message: Message, image_part: Callable[[Any], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Images that have no mark come first."""
    images = message.get("images", ())
    texts = message["content"].split(IMAGE_MARK, len(images))
    first, *later = [""] * (len(images) + 1 - len(texts)) + texts
    parts = [{"type": "text", "text": first}]
    for image, text in zip(images, later, strict=True):
        parts += [image_part(image), {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] or parts


def images_in(prompt: Prompt) -> list[str]:
    return [image for message in as_messages(prompt) for image in message.get("images", ())]


def _checked_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as a dictionary, and OpenAI's clients give them as JSON text."""
    try:
        name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
        arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise ValueError(
            f"has a tool call without a function's name and JSON arguments: {call!r:.80}"
        ) from None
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
    if not text:
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    last = max(
        (place for place, message in enumerate(prompt) if message["role"] == "user"), default=0
    )
    return [
        m | {"content": f"{m['content']}\n\n{text}"} if place == last else m
        for place, m in enumerate(prompt)
    ]
