"""The `svg` reward: how much a drawing looks like its target."""

import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from treadle.tasks.images import image_source, open_image
from treadle.tasks.rewards.thoughts import DEFAULT_THOUGHT_FORMAT, ThoughtFormat, after_thoughts

SVG_TAG = re.compile(r"<svg\b|(?P<closing></svg\s*>)")
# These elements would read a file, perhaps the target's.
EMBEDDING_ELEMENTS = ("image", "feImage")
SVG_NAMESPACE = "http://www.w3.org/2000/svg"
XLINK_NAMESPACE = "http://www.w3.org/1999/xlink"


def svg(
    completion: str,
    answer: Any = None,
    image: Any = None,
    images: Any = None,
    thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT,
    *,
    size: int = 128,
) -> float:
    """Return the ink that both pictures have, over the ink that either has.

    That is 1 for the same picture, and 0 for none or a blank one. The target is the answer's SVG,
    or else the row's first image.
    """
    target_ink = _ink(_target(answer, image, images, size), size)
    if not target_ink.any():
        raise ValueError("the row's target is blank")

    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    try:
        drawn_ink = _ink(_render(_last_drawing(reply), size), size)
    except (ValueError, ElementTree.ParseError, RecursionError):
        return 0.0
    intersection = np.minimum(drawn_ink, target_ink).sum()
    union = np.maximum(drawn_ink, target_ink).sum()
    return float(intersection / union)


def _target(answer: Any, image: Any, images: Any, size: int) -> Any:
    drawing = _last_drawing(str(answer))
    if drawing:
        return _render(drawing, size)
    target = images if image is None else image
    if target is None:
        raise ValueError("the row has no target: neither SVG in its answer nor an image")
    if isinstance(target, list):
        return target[0]
    return target


def _last_drawing(text: str) -> str:
    """Return the last `svg` element that is closed, with any that are nested in it.

    A tag that is only talked about is never closed.
    """
    open_tags = []
    start = 0
    end = 0
    for tag in SVG_TAG.finditer(text):
        if not tag["closing"]:
            open_tags.append(tag)
        elif open_tags:
            start = open_tags.pop().start()
            end = tag.end()
    return text[start:end]


def _render(drawing: str, size: int) -> bytes:
    """Return the drawing as a PNG, stretched to a square whatever size it asks for."""
    import resvg_py

    if not drawing:
        drawing = "<svg/>"
    # As within HTML, a drawing may use the prefix `xlink` without declaring it.
    page = ElementTree.fromstring(f'<page xmlns:xlink="{XLINK_NAMESPACE}">{drawing}</page>')
    root = page[0]
    for element in root.iter():
        name_without_namespace = element.tag.rpartition("}")[2]
        if name_without_namespace in EMBEDDING_ELEMENTS:
            raise ValueError("the SVG embeds an image")

    width = root.get("width", "100").removesuffix("px")
    height = root.get("height", "100").removesuffix("px")
    root.attrib.setdefault("viewBox", f"0 0 {width} {height}")
    if root.tag == "svg":
        root.set("xmlns", SVG_NAMESPACE)
    root.set("width", str(size))
    root.set("height", str(size))
    root.set("preserveAspectRatio", "none")
    return bytes(resvg_py.svg_to_bytes(svg_string=ElementTree.tostring(root, "unicode")))


def _ink(image: Any, size: int) -> np.ndarray:
    """Return how far each colour of each pixel is from white: [size, size, colours], 0 to 255."""
    picture = open_image(image_source(image)).resize((size, size))
    return 255 - np.asarray(picture, dtype=float)
