"""Finds a row's images, puts them into its prompt, and checks that they can be read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.rows import Row, is_empty, parse_list_cell
from treadle.tasks.images import WEB_PREFIXES, image_source, open_image
from treadle.tasks.messages import IMAGE_PARTS, Message, image_of

IMAGE_COLUMNS = ("images", "image")
# This is how verl and LLaVA mark an image's place in a text.
PLACEHOLDER = "<image>"


def row_images(row: Row, column: str | None) -> list[Any]:
    """Return the images in a column, which may hold one or a list of them."""
    if not column:
        return []
    images = parse_list_cell(row.lookup(column))
    if not isinstance(images, list | tuple):
        images = [images]
    return [image for image in images if not is_empty(image)]


def locate_images(row: Row, column: str) -> None:
    """Make the column's paths absolute, in place.

    They are relative to the data file, whose folder a task or a reward does not know.
    """
    name = row.find(column)
    if name:
        row[name] = _with_absolute_paths(parse_list_cell(row[name]), row.folder)


def _with_absolute_paths(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_with_absolute_paths(item, folder) for item in value]
    # `Path.is_file` raises an error for a text as long as a data URL.
    if isinstance(value, str) and os.path.isfile(folder / value):  # noqa: PTH113
        return str((folder / value).absolute())
    return value


def with_images(prompt: Any, images: list[Any]) -> Any:
    """Put images into the places that an unchecked prompt leaves for them.

    If it leaves none, they go before the user's first words.
    """
    if not images:
        return prompt
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not all(isinstance(item, dict) for item in prompt):
        return prompt

    messages = [message | {"content": _copy_as_parts(message.get("content"))} for message in prompt]
    image_parts = _image_parts(messages)
    if not image_parts:
        image_parts = [{"type": "image"} for _ in images]
        question = _first_question(messages)
        other_parts = question["content"] or []
        question["content"] = [*image_parts, *other_parts]

    empty_parts = [part for part in image_parts if image_of(part) is None]
    if not empty_parts:
        return messages
    if len(empty_parts) != len(images):
        raise ValueError(f"has places for {len(empty_parts)} images, and the row has {len(images)}")
    for part, image in zip(empty_parts, images, strict=True):
        part["image"] = image
    return messages


def _copy_as_parts(content: Any) -> Any:
    """Return a message's content as parts that may be changed. A placeholder becomes a part."""
    if not isinstance(content, str | list):
        return content
    parts: list[Any] = []
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict):
                part = dict(part)
            parts.append(part)
        return parts
    for text in content.split(PLACEHOLDER):
        if parts:
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": text})
    return parts


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    parts = []
    for message in messages:
        if isinstance(message["content"], list):
            parts += message["content"]
    return [part for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]


def _first_question(messages: list[Message]) -> Message:
    for message in messages:
        if message.get("role") == "user":
            return message
    return messages[0]


def check_images(place: str, row: Row, images: Iterable[Any]) -> None:
    """Decode each image, so that a bad one shows before the run. Those on the web are left out."""
    for image in images:
        try:
            source = image_source(image, row.folder)
            if not source.lower().startswith(WEB_PREFIXES):
                open_image(source)
        except ValueError as error:
            raise UserError(f"{place}: the image {error}. Mend or remove the row.") from None
