"""Spells a row's answer as a model is to write it, and reads values that a cell holds as text."""

import ast
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# `json.loads` and `ast.literal_eval` raise these for text that they cannot read.
PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def answer_text(answer: Any) -> str:
    """Spell an answer: text stays as it is, a number is written plainly, and all else is JSON."""
    value = _as_json_value(answer)
    if isinstance(value, str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        # pandas turns a column of whole numbers into floats as soon as one cell is empty.
        return f"{Decimal(repr(value)):f}".removesuffix(".0")
    if isinstance(answer, Decimal):
        return f"{answer:f}"
    return json.dumps(value, ensure_ascii=False)


def _as_json_value(value: Any) -> Any:
    """Convert a value to the types that JSON has."""
    # NumPy's arrays and numbers have this method.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {answer_text(key): _as_json_value(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json_value, value), key=str)
    if isinstance(value, list | tuple):
        return [_as_json_value(item) for item in value]
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)


def structure_in(cell: Any) -> Any:
    """Return the value that a cell holds in JSON's spelling or in Python's, or else the cell."""
    return from_python_spelling(_from_json(cell))


def from_python_spelling(cell: Any) -> Any:
    """Return the dictionary or list that pandas wrote into a table's cell, or else the cell."""
    if not isinstance(cell, str) or not cell.startswith(("{", "[")):
        return cell
    is_json = _from_json(cell) is not cell
    if is_json:
        return cell
    try:
        value = ast.literal_eval(cell)
    except PARSE_ERRORS:
        return cell
    # Python spells a value in one way only. Other text that merely parses was written by a person,
    # and is meant as text.
    if isinstance(value, dict | list) and repr(value) == cell:
        return value
    return cell


def _from_json(cell: Any) -> Any:
    """Return the value that a cell holds as JSON text, or else the cell."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except PARSE_ERRORS:
        return cell
