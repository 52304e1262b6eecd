"""Reads tool calls as rows write them, and spells calls so that they can be compared."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from treadle.tasks.chat import ToolCall
from treadle.tasks.data.answers import answer_text, structure_in

# {"name": ..., "arguments": {...}}
FunctionCall = dict[str, Any]

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TAGGED_CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)


def read_call(value: Any) -> FunctionCall | None:
    """Read one call, with or without OpenAI's `function` around it. Return None if it is none."""
    if not isinstance(value, dict):
        return None
    function = value.get("function") or value
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    arguments = {}
    for key in ARGUMENT_KEYS:
        if function.get(key):
            arguments = structure_in(function[key])
            break
    if not isinstance(arguments, dict):
        return None
    return {"name": function["name"], "arguments": arguments}


def calls_in(answer: Any, tool_names: Collection[str]) -> list[FunctionCall]:
    """Return the calls that an answer consists of, or none unless all are calls to these tools."""
    items = structure_in(answer)
    if isinstance(items, str):
        items = [structure_in(text) for text in TAGGED_CALL.findall(items)]
    if not isinstance(items, list | tuple):
        items = [items]
    calls = []
    for item in items:
        call = read_call(item)
        if call is None or call["name"] not in tool_names:
            return []
        calls.append(call)
    return calls


def calls_text(calls: Iterable[FunctionCall]) -> str:
    """Spell calls as JSON, so that equal calls give equal text.

    One call is an object, and several are a list. Neither the order of arguments nor that of
    parallel calls has a meaning, so both are sorted.
    """
    texts = sorted(map(_call_text, calls))
    if not texts:
        return ""
    if len(texts) == 1:
        return texts[0]
    return f"[{', '.join(texts)}]"


def made_calls(calls: Iterable[ToolCall]) -> list[FunctionCall]:
    """Return the calls that a model made, in the form that a row's calls have."""
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    """Add calls to a reply whose own spelling of them is unknown, as with a provider's model."""
    lines = [text, calls_text(made_calls(calls))]
    return "\n".join(filter(None, lines))


def _call_text(call: FunctionCall) -> str:
    # Reading the arguments back from JSON sorts their keys at every depth, and turns 2.0 into 2.
    arguments = json.loads(
        answer_text(call["arguments"]), parse_float=_parse_number, object_pairs_hook=_sorted_object
    )
    return json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False)


def _parse_number(text: str) -> float | int:
    number = float(text)
    if number.is_integer():
        return int(number)
    return number


def _sorted_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    return {key: values[key] for key in sorted(values)}
