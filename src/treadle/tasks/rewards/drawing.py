"""The `svg` reward: how much a drawing looks like its target."""

import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from treadle.tasks.images import image_source, opened

DRAWING = re.compile(r"<svg\b.*?</svg>", re.DOTALL)
EMBEDDING = ("image", "feImage")  # would read a file, perhaps the target's
NAMESPACE = "http://www.w3.org/2000/svg"


def svg(completion: str, answer: Any = None, image: Any = None, size: int = 128) -> float:
    """The ink that both have, over the ink that either has: 1 for the same picture, and 0 for none or a blank one.

    The target is the answer's SVG, or else the row's image.
    """
    if drawings := DRAWING.findall(str(answer)):
        target = _rendered(drawings[-1], size)
    elif image is None:
        raise ValueError("the row has no target: neither SVG in its answer nor an image")
    else:
        target = image
    wanted = _ink(target, size)
    try:
        got = _ink(_rendered(DRAWING.findall(completion)[-1], size), size)
    except (IndexError, ValueError, ElementTree.ParseError, RecursionError):
        return 0.0
    return float(np.minimum(got, wanted).sum() / either) if (either := np.maximum(got, wanted).sum()) else 1.0


def _rendered(drawing: str, size: int) -> bytes:
    """Stretched to a square, whatever size it asks for."""
    import resvg_py

    root = ElementTree.fromstring(drawing)
    if any(element.tag.rpartition("}")[2] in EMBEDDING for element in root.iter()):
        raise ValueError("the SVG embeds an image")
    width, height = (root.get(side, "100").removesuffix("px") for side in ("width", "height"))
    root.attrib = (
        {"viewBox": f"0 0 {width} {height}"} | root.attrib | ({"xmlns": NAMESPACE} if root.tag == "svg" else {})
    )
    root.attrib |= {"width": str(size), "height": str(size), "preserveAspectRatio": "none"}
    return bytes(resvg_py.svg_to_bytes(svg_string=ElementTree.tostring(root, "unicode")))


def _ink(image: Any, size: int) -> np.ndarray:
    """[size, size, colours]: how far each is from white."""
    return 255 - np.asarray(opened(image_source(image)).resize((size, size)), float)
