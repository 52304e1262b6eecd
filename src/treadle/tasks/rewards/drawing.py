"""The `svg` reward: how much a drawing looks like its target."""

import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from treadle.tasks.images import image_source, opened
from treadle.tasks.rewards.thoughts import USUAL_FORMAT, ThoughtFormat, after_thoughts

TAG = re.compile(r"<svg\b|(</svg\s*>)")
EMBEDDING = ("image", "feImage")  # would read a file, perhaps the target's
NAMESPACE, LINKS = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"


def svg(
    completion: str,
    answer: Any = None,
    image: Any = None,
    images: Any = None,
    thought_format: ThoughtFormat = USUAL_FORMAT,
    *,
    size: int = 128,
) -> float:
    """The ink that both have, over the ink that either has: 1 for the same picture, and 0 for none or a blank one.

    The target is the answer's SVG, or else the row's first image.
    """
    if drawing := _last_drawing(str(answer)):
        target = _rendered(drawing, size)
    elif (target := images if image is None else image) is None:
        raise ValueError("the row has no target: neither SVG in its answer nor an image")
    if not (wanted := _ink(target[0] if isinstance(target, list) else target, size)).any():
        raise ValueError("the row's target is blank")
    reply = after_thoughts(completion, thought_format) or ""
    try:
        got = _ink(_rendered(_last_drawing(reply), size), size)
    except (ValueError, ElementTree.ParseError, RecursionError):
        return 0.0
    return float(np.minimum(got, wanted).sum() / np.maximum(got, wanted).sum())


def _last_drawing(text: str) -> str:
    """With any that are nested in it. A tag that is only talked about is never closed."""
    starts, start, end = [], 0, 0
    for tag in TAG.finditer(text):
        if not tag[1]:
            starts.append(tag.start())
        elif starts:
            start, end = starts.pop(), tag.end()
    return text[start:end]


def _rendered(drawing: str, size: int) -> bytes:
    """Stretched to a square, whatever size it asks for."""
    import resvg_py

    root = ElementTree.fromstring(f'<page xmlns:xlink="{LINKS}">{drawing or "<svg/>"}</page>')[
        0
    ]  # as within HTML
    if any(element.tag.rpartition("}")[2] in EMBEDDING for element in root.iter()):
        raise ValueError("the SVG embeds an image")
    width, height = (root.get(side, "100").removesuffix("px") for side in ("width", "height"))
    root.attrib.setdefault("viewBox", f"0 0 {width} {height}")
    if root.tag == "svg":
        root.set("xmlns", NAMESPACE)
    root.attrib |= {"width": str(size), "height": str(size), "preserveAspectRatio": "none"}
    return bytes(resvg_py.svg_to_bytes(svg_string=ElementTree.tostring(root, "unicode")))


def _ink(image: Any, size: int) -> np.ndarray:
    """[size, size, colours]: how far each is from white."""
    return 255 - np.asarray(opened(image_source(image)).resize((size, size)), float)
