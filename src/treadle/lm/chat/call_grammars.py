"""Writes the grammar of one tool call in a model's own syntax, for llguidance."""

import json
import re
from collections.abc import Callable

from treadle.errors import BadRequest
from treadle.lm.templates.call_syntax import CallSyntax
from treadle.lm.templates.call_values import allowed_types
from treadle.tasks.chat import Schema

# Mistral's templates insist on ids of nine characters, and others number their calls.
ID_RULE = "/[A-Za-z0-9]{1,9}/"


class CallRules:
    """The rules for calls in one syntax."""

    def __init__(
        self,
        syntax: CallSyntax,
        literal_rule: Callable[[str], str],
        json_rule: Callable[[Schema], str],
    ) -> None:
        """The two functions return the rules for a fixed text and for a JSON value."""
        self._syntax = syntax
        self._literal_rule = literal_rule
        self._json_rule = json_rule

    def call(self, name: str, parameters: Schema) -> str:
        """Return the rule for one call to a tool whose arguments have that schema."""
        try:
            return self._call(name, parameters)
        except (TypeError, ValueError, AttributeError):
            raise BadRequest(
                f"tool_choice cannot be enforced: the parameters of {name} are no JSON schema"
            ) from None

    def _call(self, name: str, parameters: Schema) -> str:
        syntax = self._syntax
        head = (syntax.opening + syntax.head).replace("$name", name)
        start = f" {ID_RULE} ".join(map(self._fixed, head.split("$id")))
        end = self._literal_rule(syntax.tail + syntax.closing)
        if not syntax.argument:
            return f"{start} {self._json_rule(parameters)} {end}"
        return f"{start} {self._arguments(parameters)} {end}"

    def _fixed(self, text: str) -> str:
        """Return the rule for a fixed text. A space at its end often belongs to the next token."""
        if text.endswith(" "):
            return f'{self._literal_rule(text)} " "?'
        return self._literal_rule(text)

    def _arguments(self, parameters: Schema) -> str:
        """Return the rule for the required arguments and any others, in the schema's order."""
        properties = parameters.get("properties", {})
        required = parameters.get("required") or ()
        definitions = {
            key: parameters[key] for key in ("$defs", "definitions") if key in parameters
        }
        separator = self._fixed(self._syntax.between_arguments)

        # Going backwards, `rest` is what can follow an argument, and `whole` what can begin here.
        rest = ""
        whole = '""'
        for key, schema in reversed(properties.items()):
            if not isinstance(schema, dict):
                schema = {}
            argument = self._argument(key, definitions | schema)
            if key in required:
                whole = f"{argument} {rest}"
                rest = f"{separator} {argument} {rest}"
            elif separator:
                whole = f"({argument} {rest} | {whole})"
                rest = f"({separator} {argument})? {rest}"
            else:
                whole = f"({argument})? {rest}"
                rest = whole
        return whole

    def _argument(self, key: str, schema: Schema) -> str:
        syntax = self._syntax
        is_text = "string" in allowed_types(schema)
        sample = syntax.argument
        if is_text and syntax.text_argument:
            sample = syntax.text_argument
        before, _, after = sample.partition("$value")
        start = self._literal_rule(before.replace("$key", key))
        if not (is_text and after):
            return f"{start} {self._json_rule(schema)} {self._literal_rule(after)}"
        if "enum" in schema:
            choices = " | ".join(json.dumps(str(choice)) for choice in schema["enum"])
            return f"{start} ({choices}) {self._literal_rule(after)}"
        return f"{start} {self._text_until(after, schema)}"

    def _text_until(self, closing: str, schema: Schema) -> str:
        """Return the rule for text without quotes, and for the tag that closes it."""
        shortest = int(schema.get("minLength", 0))
        longest = int(schema["maxLength"]) if "maxLength" in schema else ""
        text = f"/(?s:.{{{shortest},{longest}}})/"
        # A fixed text's rule is a row of quoted strings and tokens such as <[17]>.
        closing_rule = self._literal_rule(closing)
        first_token = re.search(r"<\[\d+\]>", closing_rule)
        if first_token is None:
            # A lazy rule ends at the first closing tag, which the text can therefore not hold.
            return f"%lark {{\nstart: value\nvalue[lazy]: {text} {closing_rule}\n}}"
        # No text can hold an added token, so the value ends there.
        before_token = closing_rule[: first_token.start()]
        from_token = closing_rule[first_token.start() :]
        return f"%lark {{\nstart: VALUE\nVALUE: {text} {before_token}\n}} {from_token}"
