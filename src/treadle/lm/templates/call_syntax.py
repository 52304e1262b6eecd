"""Reads tool calls that a model writes in a syntax of its own, such as XML or Python's.

A syntax is described by samples of its text, with blanks such as `$name`. `known_syntaxes.py` has
the table of them, and `lm/chat/call_grammars.py` makes grammars from the same samples.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from treadle.lm.templates.call_values import read_literal, value_of
from treadle.tasks.chat import Schema

BLANK = re.compile(r"(\$name|\$key|\$id)")
BLANK_PATTERNS = {
    "$name": r'(?P<name>[^\s<>\[\]{}()"|]{1,200})',
    "$key": r'(?P<key>[^\n<>{}(),"]{1,200}?)',
    # The model's own id or number for a call is not used.
    "$id": r"[\w-]{1,40}",
}
NamedArguments = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls. In reading, the white space of its samples is optional.

    Attributes:
        mark: A reply that holds this is meant to make a call.
        call: One call, with the blanks `$name` and `$arguments`.
        argument: One argument, with `$key` and `$value`. If this is empty, the arguments are a JSON
            object. A value that a tag closes has no quotes, and any other is a literal.
        text_argument: An argument whose value is text, if that is written in another way.
        text_quotes: What may stand around a value, to show that it is text.
        between_arguments: What stands between two arguments.
        opening: What stands before the first call.
        between_calls: What stands between two calls, apart from white space.
        closing: What follows the last call.
        head_pattern: Finds all that stands before the arguments, if models vary that.
    """

    mark: str
    call: str
    argument: str = ""
    text_argument: str = ""
    text_quotes: tuple[str, str] | None = None
    between_arguments: str = ""
    opening: str = ""
    between_calls: str = ""
    closing: str = ""
    head_pattern: str = ""

    @property
    def head(self) -> str:
        """What stands before a call's arguments."""
        return self.call.partition("$arguments")[0]

    @property
    def tail(self) -> str:
        """What follows a call's arguments."""
        return self.call.partition("$arguments")[2]

    def read(self, text: str, parameters: Mapping[str, Schema]) -> tuple[str, list[NamedArguments]]:
        """Return a reply without its calls, and the calls. Raise ValueError if one is unreadable.

        `parameters` has the schema of each tool's arguments, by the tool's name.
        """
        prose = ""
        calls = []
        while True:
            head = self._head_after(self.opening).search(text)
            if head is None:
                break
            prose += text[: head.start()]
            while head is not None:
                properties = parameters.get(head["name"], {}).get("properties", {})
                arguments, text = self._read_arguments(text[head.end() :], properties)
                calls.append((head["name"], arguments))
                text = _after(self.tail, text).lstrip()
                head = self._head_after(self.between_calls).match(text)
            text = _after(self.closing, text)
        prose += text
        if self.mark in prose:
            raise ValueError("a call is malformed")
        return prose, calls

    def _head_after(self, before: str) -> re.Pattern[str]:
        if self.head_pattern:
            return re.compile(self.head_pattern)
        return _pattern(before + self.head)

    def _read_arguments(self, text: str, properties: Schema) -> tuple[dict[str, Any], str]:
        """Return the arguments that a text begins with, and the rest of the text."""
        if not self.argument:
            text = text.lstrip()
            arguments, end = json.JSONDecoder().raw_decode(text)
            return arguments, text[end:]
        arguments = {}
        while not _pattern(self.tail).match(text.lstrip()):
            key, value, text = self._read_argument(text.lstrip(), properties)
            arguments[key] = value
            text = text.lstrip().removeprefix(self.between_arguments.strip())
        return arguments, text

    def _read_argument(self, text: str, properties: Schema) -> tuple[str, Any, str]:
        """Return the first argument's key and value, and the rest of the text."""
        for sample in filter(None, [self.text_argument, self.argument]):
            before, _, after = sample.partition("$value")
            start = _pattern(before).match(text)
            if start is None:
                continue
            key = start["key"].strip()
            text = text[start.end() :]
            if not after:
                return key, *read_literal(text)
            value, rest = text.split(after.strip(), maxsplit=1)
            # The line breaks that frame a value are not part of it. Any further ones are.
            if before.endswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            if sample == self.text_argument:
                return key, value, rest
            return key, self._typed(value, properties.get(key, {})), rest
        raise ValueError("an argument is malformed")

    def _typed(self, value: str, schema: Schema) -> Any:
        if self.text_quotes:
            opening, closing = self.text_quotes
            if value.startswith(opening) and value.endswith(closing):
                return value.removeprefix(opening).removesuffix(closing)
        return value_of(value, schema)


@cache
def _pattern(sample: str) -> re.Pattern[str]:
    """Return a pattern for a sample, without the white space at its two ends."""
    pattern = ""
    for piece in BLANK.split(sample.strip()):
        if piece == "$name" and "?P<name>" in pattern:
            pattern += "(?P=name)"
        elif piece in BLANK_PATTERNS:
            pattern += BLANK_PATTERNS[piece]
        else:
            # Models also put line breaks between tags that the template writes without them.
            words = re.split(r"\s+|(?<=>)(?=<)", piece)
            pattern += r"\s*".join(map(re.escape, words))
    return re.compile(pattern)


def _after(sample: str, text: str) -> str:
    """Return what follows the sample, which the text must begin with."""
    text = text.lstrip()
    match = _pattern(sample).match(text)
    if match is None:
        raise ValueError(f"a call lacks {sample.strip()}")
    return text[match.end() :]
