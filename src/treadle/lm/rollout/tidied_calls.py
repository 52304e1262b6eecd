"""Puts the model's own tool calls back where a client has only tidied them.

Claude Code, for one, sends a call back with its arguments in another order, with their defaults
filled in, and without spaces at the ends of lines. The next turn would then not continue the tokens
that were sampled. A call that differs in any other way was rewritten on purpose, and stays so.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.tasks.chat import ChatRequest, Schema, ToolCall
from treadle.tasks.messages import as_messages


def with_own_calls(chat: ChatRequest, own_calls: Mapping[str, ToolCall]) -> ChatRequest:
    """Return the request with each tidied call as it is in `own_calls`, which go by their ids."""
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in chat.tools}

    def restored(returned: dict[str, Any]) -> dict[str, Any]:
        own = own_calls.get(returned.get("id", ""))
        function = returned["function"]
        if own is None or own.name != function["name"]:
            return returned
        defaults = _defaults_in(parameters.get(own.name, {}))
        if _tidied(defaults | own.arguments) != _tidied(defaults | function["arguments"]):
            return returned
        return own.in_message()

    messages = []
    for message in as_messages(chat.prompt):
        if message.get("tool_calls"):
            messages.append(message | {"tool_calls": list(map(restored, message["tool_calls"]))})
        else:
            messages.append(message)
    return replace(chat, prompt=messages)


def _defaults_in(parameters: Schema) -> dict[str, Any]:
    properties = parameters.get("properties")
    if not isinstance(properties, dict):
        return {}
    defaults = {}
    for name, schema in properties.items():
        if isinstance(schema, dict) and "default" in schema:
            defaults[name] = schema["default"]
    return defaults


def _tidied(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with no white space at the ends of their texts' lines."""
    tidied = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, str):
            tidied[name] = "\n".join(line.rstrip() for line in value.split("\n"))
    return tidied
