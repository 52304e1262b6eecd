"""Rows' images: where they are, where in the prompt they go, and whether they can be read."""

import os
from collections.abc import Iterable
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.rows import Row, unpacked
from treadle.tasks.images import WEB, image_source, opened
from treadle.tasks.messages import IMAGE_PARTS, image_of

IMAGE_COLUMNS = ("images", "image")
MARKER = "<image>"  # verl's and LLaVA's


def row_images(row: Row, column: str | None) -> list[Any]:
    value = unpacked(row.lookup(column) if column else None)
    images = value if isinstance(value, list | tuple) else [value]
    return [
        image
        for image in images
        if image is not None and not (isinstance(image, str) and not image)
    ]


def locate_images(row: Row, column: str) -> None:
    """Paths are relative to the data file, which a task or a reward does not know."""

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(located, value))
        is_file = isinstance(value, str) and os.path.isfile(row.folder / value)  # noqa: PTH113 (data URLs are too long)
        return str((row.folder / value).absolute()) if is_file else value

    if own := row.find(column):
        row[own] = located(unpacked(row[own]))


def with_images(prompt: Any, images: list[Any]) -> Any:
    """In the places that an unchecked prompt leaves for them, or else before the user's first words."""
    prompt = [{"role": "user", "content": prompt}] if images and isinstance(prompt, str) else prompt
    if not (
        images
        and isinstance(prompt, list | tuple)
        and all(isinstance(message, dict) for message in prompt)
    ):
        return prompt
    messages = [message | {"content": _parts(message.get("content"))} for message in prompt]
    parts = [
        part for own in messages if isinstance(own["content"], list) for part in own["content"]
    ]
    shown = [part for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]
    if not shown:
        first = next((own for own in messages if own.get("role") == "user"), messages[0])
        shown = [{"type": "image"} for _ in images]
        first["content"] = [*shown, *(first["content"] or ())]
    if places := [part for part in shown if image_of(part) is None]:
        if len(places) != len(images):
            raise ValueError(f"has places for {len(places)} images, and the row has {len(images)}")
        for place, image in zip(places, images, strict=True):
            place["image"] = image
    return messages


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        first, *later = ({"type": "text", "text": text} for text in content.split(MARKER))
        return [first, *(part for text in later for part in ({"type": "image"}, text))]
    if isinstance(content, list):
        return [dict(part) if isinstance(part, dict) else part for part in content]
    return content


def check_images(place: str, row: Row, images: Iterable[Any]) -> None:
    """Each is decoded, so that a bad one shows before the run. Those on the web wait until they are needed."""
    for image in images:
        try:
            if not (source := image_source(image, row.folder)).lower().startswith(WEB):
                opened(source)
        except ValueError as error:
            raise UserError(f"{place}: the image {error}. Mend or remove the row.") from None
