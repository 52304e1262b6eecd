"""Reads JSON objects and arrays in replies and answers, so that they can be compared."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from treadle.tasks.rewards.references import as_text

CODE_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)

JsonContainer = dict[str, Any] | list[Any]
# The keys and indices that lead to a value.
JsonPath = tuple[str | int, ...]


class TypedValue(NamedTuple):
    """A value that compares as in JSON. In Python `True` equals 1, and in JSON it does not."""

    is_boolean: bool
    value: Any


def parse_container(text: str) -> JsonContainer | None:
    """Return the object or array that a text is, bare or in a code fence, or else None.

    Numbers keep all their digits.
    """
    fenced = CODE_FENCE.fullmatch(text)
    if fenced:
        text = fenced[1]
    try:
        value = json.loads(
            unicodedata.normalize("NFC", text),
            parse_float=Decimal,
            # `int` refuses NaN and Infinity, as JSON does.
            parse_constant=int,
            object_pairs_hook=_refuse_repeated_keys,
        )
    except (ValueError, ArithmeticError, RecursionError):
        return None
    if not isinstance(value, dict | list):
        return None
    return value


def expected_container(answer: Any) -> JsonContainer | None:
    """Return the object or array that a row's answer is, or None if it is something else.

    Raise ValueError if it only begins as one.
    """
    text = as_text(answer).strip()
    container = parse_container(text)
    if container is not None or not text.startswith(("{", "[")):
        return container
    # pandas writes a dictionary into a spreadsheet in Python's spelling.
    container = _parse_python_literal(text)
    if container is None:
        raise ValueError(f"the answer is not valid JSON: {text[:200]!r}")
    return container


def leaves(container: JsonContainer) -> Iterator[tuple[JsonPath, Any]]:
    """Yield the path and the value of all that holds nothing else, empty containers included."""
    stack: list[tuple[JsonPath, Any]] = [((), container)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, dict) and value:
            stack += [((*path, key), item) for key, item in value.items()]
        elif isinstance(value, list) and value:
            stack += [((*path, index), item) for index, item in enumerate(value)]
        else:
            yield path, value


def comparable_leaves(container: JsonContainer) -> dict[JsonPath, TypedValue]:
    """Return the leaves by path. The results for two containers are equal if their JSON is."""
    values = {}
    for path, value in leaves(container):
        if isinstance(value, str):
            # An accent may have been written as an escape, which `parse_container` did not see.
            value = unicodedata.normalize("NFC", value)
        values[path] = TypedValue(isinstance(value, bool), value)
    return values


def _parse_python_literal(text: str) -> JsonContainer | None:
    try:
        return parse_container(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object. A key that is given twice would let a reply offer two answers."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members
