"""Puts numbers and users' names into C, so that a name stays text wherever it stands."""

import re
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

MAX_TEXT = 200  # characters. C99 promises strings of 4,095 bytes
MAX_IDENTIFIER = 40  # characters, before any prefix. C99 promises 63
PLAIN_BYTE = re.compile(rb"[\w .,:;()\[\]%/+-]")
SMALLEST_FLOAT = np.finfo(np.float32).tiny


def number(value: float) -> str:
    """Return the shortest literal that gives this float32."""
    # Some compilers warn of subnormal numbers, and some processors read them as 0 anyway.
    if abs(value) < SMALLEST_FLOAT:
        return "0.0f"
    return f"{np.float32(value)!s}f"


def _initialiser(literals: Iterable[str]) -> str:
    """Return an array's literals in braces, on as many lines as they need."""
    lines = textwrap.wrap(", ".join(literals), 96, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join(["{", *lines]) + "\n}"


def floats(values: np.ndarray) -> str:
    """Return the initialiser of a flat array of floats."""
    return _initialiser(map(number, np.ravel(values).tolist()))


def integers(values: Iterable[float]) -> str:
    """Return the initialiser of an array of whole numbers."""
    return _initialiser(str(int(value)) for value in values)


def string(text: str) -> str:
    """Return a literal of the text in UTF-8. All but plain ASCII is escaped."""
    pieces = []
    for byte in text[:MAX_TEXT].encode(errors="replace"):
        if PLAIN_BYTE.fullmatch(bytes([byte])):
            pieces.append(chr(byte))
        else:
            pieces.append(f"\\{byte:03o}")
    return f'"{"".join(pieces)}"'


def comment(text: str) -> str:
    """Return the text on one line, such that it can neither end a comment nor open one."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    # Two question marks begin a trigraph, and a backslash at a line's end joins it to the next.
    spaced = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)
    return spaced.replace("\\", "|")


def identifier(text: str) -> str:
    """Return the text's ASCII letters and digits, with one underscore for all that is between."""
    words = re.findall(r"[A-Za-z0-9]+", text)
    return "_".join(words)[:MAX_IDENTIFIER].rstrip("_")


def macro_names(names: Sequence[str]) -> list[str]:
    """Return a different identifier in capitals for each name. One that repeats gets its index."""
    macros: dict[str, None] = {}
    for index, name in enumerate(names):
        macro = identifier(name).upper() or str(index)
        while macro in macros:
            macro = f"{macro}_{index}"
        macros[macro] = None
    return list(macros)
