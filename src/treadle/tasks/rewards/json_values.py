"""Reads JSON objects and arrays in replies and answers, for comparing."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from treadle.tasks.rewards.references import as_text

FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
Container = dict[str, Any] | list[Any]
Path = tuple[str | int, ...]  # the keys and indices that lead to a value


def container_in(text: str) -> Container | None:
    """Return the object or array that a text is, bare or in a code fence. Numbers keep all their digits."""
    fenced = FENCED.fullmatch(text)
    if fenced:
        text = fenced[1]
    try:
        value = json.loads(
            unicodedata.normalize("NFC", text),
            parse_float=Decimal,
            parse_constant=int,  # which refuses NaN and Infinity, as JSON does
            object_pairs_hook=_without_repeats,
        )
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def expected_container(answer: Any) -> Container | None:
    """Return the object or array that a row's answer is. Raise ValueError if it only begins as one."""
    text = as_text(answer).strip()
    container = container_in(text)
    if container is None and text.startswith(("{", "[")):
        try:  # pandas writes a dictionary into a spreadsheet in Python's spelling
            container = container_in(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            container = None
        if container is None:
            raise ValueError(f"the answer is not valid JSON: {text[:200]!r}")
    return container


def leaves(container: Container) -> Iterator[tuple[Path, Any]]:
    """Yield each value that holds no other, with its place."""
    waiting: list[tuple[Path, Any]] = [((), container)]
    while waiting:
        path, value = waiting.pop()
        if value and isinstance(value, dict):
            waiting += [((*path, key), item) for key, item in value.items()]
        elif value and isinstance(value, list):
            waiting += [((*path, index), item) for index, item in enumerate(value)]
        else:
            yield path, value


def comparable(container: Container) -> dict[Path, Any]:
    """Return what is equal for equal JSON alone. In Python true equals 1, and in JSON it does not."""
    values = {}
    for path, value in leaves(container):
        if isinstance(value, str):
            value = unicodedata.normalize(
                "NFC", value
            )  # an accent may have been written as an escape
        values[path] = (isinstance(value, bool), value)
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice would let a reply offer two answers."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members
