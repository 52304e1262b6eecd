"""Prompts, which are plain text or chat messages, and the one form that they are brought into.

A checked message's `content` is always text. If it has `images`, an `IMAGE_MARK` in that text
stands for each. The message of each ValueError that is raised here continues "the prompt ...".
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.tasks.images import image_source

Message = dict[str, Any]
Prompt = str | list[Message]

IMAGE_MARK = "\ufffc"  # Unicode's character for an object within text
# The types of content parts, as OpenAI and transformers call them.
IMAGE_PARTS = ("image", "image_url", "input_image")
KNOWN_PARTS = ("text", *IMAGE_PARTS)
EXPECTED_FORM = 'must be text or a list of messages such as {"role": "user", "content": "..."}'


def as_messages(prompt: Prompt) -> list[Message]:
    """Return a prompt's messages. Plain text becomes one message from the user."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt


def images_in(prompt: Prompt) -> list[str]:
    """Return the sources of all of a prompt's images, in order."""
    images = []
    for message in as_messages(prompt):
        images += message.get("images", ())
    return images


def followed_by(prompt: Prompt, text: str) -> Prompt:
    """Return the prompt with a paragraph added to the user's last message."""
    if not text:
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    user_indices = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    last = max(user_indices, default=0)
    messages = list(prompt)
    messages[last] = prompt[last] | {"content": f"{prompt[last]['content']}\n\n{text}"}
    return messages


def wire_message(message: Message) -> Message:
    """Return a checked message in the form of Chat Completions.

    There, images are parts of the content, and a tool call's arguments are JSON text.
    """
    message = dict(message)
    if message.get("images"):
        message["content"] = content_parts(message, _image_url_part)
        del message["images"]
    if message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [_wire_call(call) for call in message["tool_calls"]]
    return message


def _image_url_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _wire_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}


def content_parts(
    message: Message, image_part: Callable[[Any], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Split a message's content into text parts and, at its marks, what `image_part` makes."""
    images = message.get("images", ())
    texts = message["content"].split(IMAGE_MARK, len(images))
    # Images that have no mark come first.
    while len(texts) < len(images) + 1:
        texts.insert(0, "")

    parts = [{"type": "text", "text": texts[0]}]
    for image, text in zip(images, texts[1:], strict=True):
        parts.append(image_part(image))
        parts.append({"type": "text", "text": text})
    if not images:
        return parts
    return [part for part in parts if part.get("text") != ""]


def image_of(part: dict[str, Any]) -> Any:
    """Return a content part's image, or None if it is a place that the row's images fill."""
    for key in ("image", "image_url", "url", "path"):
        if part.get(key) is not None:
            return part[key]
    return None


def checked_prompt(value: Any, folder: Path | None = None) -> Prompt:
    """Return a checked copy of a prompt. The paths of its images are relative to `folder`."""
    if isinstance(value, str):
        if not value.strip():
            raise ValueError("is empty")
        return _checked_text(value)
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{EXPECTED_FORM}, but is {value!r:.60}")
    return [_checked_message(message, folder) for message in value]


def _checked_message(message: Any, folder: Path | None) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{EXPECTED_FORM}, but holds {message!r:.60}")
    message = dict(message)
    role = _checked_role(message["role"])

    content = message.get("content")
    if message.get("images") and isinstance(content, str):
        content = content_parts(message, _image_part)
    if isinstance(content, list) and all(map(_is_known_part, content)):
        image_parts = [part for part in content if part["type"] != "text"]
        message["images"] = [_checked_image(part, folder) for part in image_parts]
        content = "".join(map(_text_or_mark, content))
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(
            f"has a {role} message whose content is not text or images: {content!r:.60}"
        )

    if message.get("tool_calls"):
        message["tool_calls"] = [_checked_call(call) for call in message["tool_calls"]]
    # Parquet gives every message every key that any has, as None, which misleads templates.
    filled = {key: value for key, value in message.items() if value not in (None, [])}
    return filled | {"role": role, "content": _checked_text(content)}


def _checked_role(given: str) -> str:
    role = given.strip().lower()
    if role == "developer":
        # This is OpenAI's newer name, which most templates refuse or pass over.
        return "system"
    if not re.fullmatch(r"[a-z_]+", role):
        raise ValueError(
            f"has the role {given!r}, where a template expects system, user or assistant"
        )
    return role


def _image_part(image: Any) -> dict[str, Any]:
    return {"type": "image", "image": image}


def _is_known_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in KNOWN_PARTS


def _text_or_mark(part: dict[str, Any]) -> str:
    if part["type"] != "text":
        return IMAGE_MARK
    return str(part.get("text", "")).replace(IMAGE_MARK, "")


def _checked_image(part: dict[str, Any], folder: Path | None) -> str:
    image = image_of(part)
    if image is None:
        raise ValueError("has a place for an image, and no image for it")
    try:
        return image_source(image, folder)
    except ValueError as error:
        raise ValueError(f"has an image that {error}") from None


def _checked_call(call: Any) -> dict[str, Any]:
    try:
        name = str(call["function"]["name"])
        arguments = call["function"].get("arguments") or {}
        # OpenAI's clients give the arguments as JSON text, and templates take a dictionary.
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        arguments = dict(arguments)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise ValueError(
            f"has a tool call without a function's name and JSON arguments: {call!r:.80}"
        ) from None

    checked: dict[str, Any] = {"type": "function"}
    if call.get("id"):
        checked["id"] = str(call["id"])
    checked["function"] = {"name": name, "arguments": arguments}
    return checked


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds half of a Unicode character ({text[error.start]!a})") from None
    return text


def text_with_calls(reply: Message) -> str:
    """Return a reply's text for people to read, with a line for each of its calls to tools."""
    lines = [reply["content"]]
    for call in reply.get("tool_calls") or ():
        lines.append(json.dumps(call["function"], ensure_ascii=False, default=str))
    return "\n".join(filter(None, lines))
