"""The forms that a reply can be held to: one of some labels, or JSON that fits a schema."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle.algorithms.classification import label_key
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.tasks.chat import Schema
from treadle.tasks.rewards import builtin
from treadle.tasks.rewards.json_values import CODE_FENCE

STRING_OR_SPACE = re.compile(r'(?P<string>"(?:\\.|[^"\\])*")|(?P<mark>[,:])|\s+')


class Prediction(NamedTuple):
    """A model's answer to one prompt.

    Attributes:
        text: The answer, without any thoughts before it.
        confidence: The probability that the model gives to this very answer, from 0 to 1. For an
            untrained model's label, it is that label's share among the labels. It is None if there
            is no answer.
        problem: Why the answer is missing or not whole. It is usually empty.
    """

    text: str
    confidence: float | None
    problem: str = ""


class LabelSet:
    """The labels that a reply must be one of."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._by_key: dict[str, str] = {}
        for label in labels:
            if not label.strip():
                raise UserError("labels: one of them is empty. Remove it.")
            self._by_key.setdefault(label_key(label), label)
        self.labels = list(self._by_key.values())

    @property
    def instruction(self) -> str:
        """Return what to tell a model that has not learned these labels."""
        return "Classify the message. Reply with only one of these:\n" + "\n".join(self.labels)

    def read(self, answer: str) -> str | None:
        """Return the label that an answer is, as the reward `exact` judges it, or else None."""
        if label_key(answer) in self._by_key:
            return self._by_key[label_key(answer)]
        return next((label for label in self.labels if builtin.exact(answer, label)), None)


class JsonForm:
    """The JSON schema that a reply must fit."""

    def __init__(self, given: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Take the schema itself, its text, or the path of its file."""
        # These are slow to import.
        import jsonschema
        import referencing

        self.schema: Schema = dict(given) if isinstance(given, Mapping) else _read_schema(given)
        validator_class = jsonschema.validators.validator_for(self.schema)
        try:
            validator_class.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise UserError(f"json_schema is not a JSON schema: {error.message}.") from None
        # With an empty registry, a reference to another address is never fetched.
        self._validator = validator_class(self.schema, registry=referencing.Registry())

    @property
    def schema_to_generate(self) -> Schema:
        """Return the schema without room for further keys, which a model may add without end."""
        # Parts that are combined each list only some of an object's keys.
        if '"allOf"' in json.dumps(self.schema):
            return self.schema
        closed: Schema = _with_closed_objects(self.schema)
        return closed

    @property
    def instruction(self) -> str:
        """Return what to tell a model that has not learned this schema."""
        schema = json.dumps(self.schema, ensure_ascii=False)
        return f"Reply with only JSON that fits this schema: {schema}"

    def read(self, answer: str) -> str | None:
        """Return an answer's JSON, evenly spaced and without a code fence, if it fits."""
        fenced = CODE_FENCE.fullmatch(answer)
        text = (fenced[1] if fenced else answer).strip()
        try:
            # `int` refuses NaN and Infinity, as JSON does.
            value = json.loads(text, parse_constant=int)
        except (ValueError, RecursionError):
            return None
        if not self._validator.is_valid(value):
            return None
        return STRING_OR_SPACE.sub(_evenly_spaced, text)


Form = LabelSet | JsonForm


def _with_closed_objects(schema: Any) -> Any:
    """Forbid unlisted keys in each object that lists all that it needs, and is silent on others."""
    if isinstance(schema, list):
        return [_with_closed_objects(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    listed = schema.get("properties")
    has_alternatives = not schema.keys().isdisjoint(["anyOf", "oneOf", "$ref"])
    if listed and has_alternatives:
        return schema
    if listed and set(schema.get("required", [])) <= listed.keys():
        closed.setdefault("additionalProperties", False)
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _with_closed_objects(part) for name, part in schema[key].items()}
    for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        closed[key] = _with_closed_objects(schema[key])
    return closed


def _evenly_spaced(match: re.Match[str]) -> str:
    """Keep a string, put one space after a comma or a colon, and drop all other white space."""
    if match["mark"]:
        return f"{match['mark']} "
    return match["string"] or ""


def _read_schema(given: str | os.PathLike[str]) -> Schema:
    text = os.fspath(given)
    try:
        if not text.lstrip().startswith("{"):
            text = user_path(given).read_text("utf-8-sig")
        schema = json.loads(text)
    except OSError as error:
        raise UserError(f"json_schema: cannot read {given}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"json_schema: {given} is not JSON in UTF-8: {error}.") from None
    if not isinstance(schema, dict):
        raise UserError(f'json_schema: {given} must be an object, such as {{"type": "object"}}.')
    return schema
