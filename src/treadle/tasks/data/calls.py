"""Tool calls as rows write them, and the one spelling in which a reply's calls are compared with a row's."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from treadle.tasks.chat import ToolCall
from treadle.tasks.data.answers import answer_text, structure_in

Call = dict[str, Any]  # {"name": ..., "arguments": {...}}

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TAGGED_CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)


def read_call(value: Any) -> Call | None:
    """Read one call, with or without OpenAI's `function` around it. Return None if the value is not a call."""
    if not isinstance(value, dict):
        return None
    function = value.get("function") or value
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    arguments: Any = next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {})
    arguments = structure_in(arguments)
    if not isinstance(arguments, dict):
        return None
    return {"name": function["name"], "arguments": arguments}


def calls_in(answer: Any, tool_names: Collection[str]) -> list[Call]:
    """Return the calls that an answer consists of, or none if it is anything but calls to these tools."""
    value = structure_in(answer)
    if isinstance(value, str):
        value = [structure_in(text) for text in TAGGED_CALL.findall(value)]
    if not isinstance(value, list | tuple):
        value = [value]
    calls = []
    for item in value:
        call = read_call(item)
        if call is None or call["name"] not in tool_names:
            return []
        calls.append(call)
    return calls


def calls_text(calls: Iterable[Call]) -> str:
    """Spell calls as JSON, so that equal calls give equal text: an object for one, and a list for several.

    Neither the order of arguments nor that of parallel calls has a meaning, so both are sorted.
    """
    texts = []
    for call in calls:
        arguments = json.loads(
            answer_text(call["arguments"]), parse_float=_number, object_pairs_hook=_sorted_object
        )
        texts.append(json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False))
    if len(texts) <= 1:
        return "".join(texts)
    return f"[{', '.join(sorted(texts))}]"


def made_calls(calls: Iterable[ToolCall]) -> list[Call]:
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    """Add calls to a reply whose own spelling of them is unknown, as that of a provider's model is."""
    return "\n".join(filter(None, [text, calls_text(made_calls(calls))]))


def _number(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() else number


def _sorted_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(sorted(pairs, key=lambda pair: pair[0]))
