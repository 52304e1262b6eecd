"""Reads the values of arguments in tool calls that are not written in JSON."""

import json
import re
from typing import Any

from treadle.tasks.chat import Schema

# Templates write values as JSON does or as Python does, and often mix the two.
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
WORD = re.compile(r"[^\s,:=()\[\]{}]+")
QUOTED = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'""", re.DOTALL)
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5}|[\\/'\"nrtbf])")
ESCAPED_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
# Gemma 4 puts text between two of these tokens, and escapes nothing.
GEMMA_QUOTE = '<|"|>'
JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def value_of(text: str, schema: Schema) -> Any:
    """Return what an argument without quotes stands for. Only its schema tells 7 from "7"."""
    allowed = allowed_types(schema)
    try:
        value, rest = read_literal(text)
    except (ValueError, RecursionError):
        return text
    if rest.strip() or isinstance(value, str):
        return text
    if "string" in allowed and allowed.isdisjoint(JSON_TYPES[type(value)]):
        return text
    return value


def allowed_types(schema: Any) -> set[str]:
    """Return the names of the JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    for choice in schema.get("enum", ()):
        types |= JSON_TYPES[type(choice)]
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        types |= allowed_types(alternative)
    return types


def read_literal(text: str) -> tuple[Any, str]:
    """Return the value that a text begins with, and the rest of the text, or raise ValueError."""
    text = text.lstrip()
    if text.startswith("["):
        return _read_list(text[1:])
    if text.startswith("{"):
        return _read_object(text[1:])
    if text.startswith(("'", '"', GEMMA_QUOTE)):
        return _read_quoted(text)
    word, rest = _read_word(text)
    if word in CONSTANTS:
        return CONSTANTS[word], rest
    # JSON reads NaN and Infinity too, which no call can hold.
    if not word[-1].isdigit():
        raise ValueError(f"{word} is not a value")
    return json.loads(word), rest


def _read_list(text: str) -> tuple[list[Any], str]:
    items = []
    while not text.lstrip().startswith("]"):
        item, text = read_literal(text)
        items.append(item)
        text = text.lstrip().removeprefix(",")
    return items, text.lstrip()[1:]


def _read_object(text: str) -> tuple[dict[str, Any], str]:
    fields = {}
    text = text.lstrip()
    while not text.startswith("}"):
        if text.startswith(("'", '"', GEMMA_QUOTE)):
            key, text = _read_quoted(text)
        else:
            key, text = _read_word(text)
        fields[key], text = read_literal(text.lstrip().removeprefix(":"))
        text = text.lstrip().removeprefix(",").lstrip()
    return fields, text[1:]


def _read_word(text: str) -> tuple[str, str]:
    word = WORD.match(text)
    if word is None:
        raise ValueError("a value is missing")
    return word[0], text[word.end() :]


def _read_quoted(text: str) -> tuple[str, str]:
    if text.startswith(GEMMA_QUOTE):
        _, value, rest = text.split(GEMMA_QUOTE, maxsplit=2)
        return value, rest
    quoted = QUOTED.match(text)
    if quoted is None:
        raise ValueError("a quotation does not end")
    value = ESCAPE.sub(_unescaped, quoted[0][1:-1])
    # JSON escapes some characters in two halves, which this joins.
    value = value.encode("utf-16", "surrogatepass").decode("utf-16")
    return value, text[quoted.end() :]


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return ESCAPED_LETTERS.get(code, code)
