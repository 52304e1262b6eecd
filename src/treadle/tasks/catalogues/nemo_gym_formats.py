"""Translates between chat messages and the Responses format, in which NeMo Gym has its rows."""

import json
from collections.abc import Sequence
from typing import Any

from treadle.errors import UserError
from treadle.tasks.chat import Reply, Schema, ToolCall, tool_schema
from treadle.tasks.messages import Message
from treadle.tasks.rewards.thoughts import ThoughtFormat, after_thoughts

Item = dict[str, Any]  # of a request's `input` or a response's `output`


def prompt_of(parameters: dict[str, Any]) -> list[Message]:
    """Return the conversation that a row's `responses_create_params` begin."""
    items = parameters["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = []
    if parameters.get("instructions"):
        messages.append({"role": "system", "content": parameters["instructions"]})
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": _text_of(item["content"])})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = ToolCall(item["call_id"], item["name"], json.loads(item["arguments"]))
            messages[-1].setdefault("tool_calls", []).append(call.in_message())
        elif kind == "function_call_output":
            content = _text_of(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        elif kind != "reasoning":
            raise UserError(f"A row's input has an item of the type '{kind}', which is not read.")
    return messages


def _text_of(content: str | list[Item]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if "text" not in part:
            raise UserError(f"A row's input has a part of the type '{part.get('type')}', not text.")
    return "".join(part["text"] for part in content)


def tools_of(parameters: dict[str, Any]) -> list[Schema]:
    """Return the tools that a row offers."""
    tools = parameters.get("tools") or []
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise UserError(f"A row has a tool of the type '{tool['type']}', not a function.")
    return [
        tool_schema(tool["name"], tool.get("description"), tool.get("parameters")) for tool in tools
    ]


def response_of(
    parameters: dict[str, Any], replies: Sequence[Reply], conversation: Sequence[Message]
) -> dict[str, Any]:
    """Return the model's replies and the tools' results as one response."""
    output: list[Item] = []
    # Each reply's messages end with the reply, so what follows it is in the next one's.
    later_conversations = [*(reply.messages for reply in replies[1:]), conversation]
    for reply, later in zip(replies, later_conversations, strict=True):
        output += _items_of(reply)
        for message in later[len(reply.messages) :]:
            if message["role"] == "tool":
                result = {"call_id": message["tool_call_id"], "output": message["content"]}
                output.append({"type": "function_call_output", **result})

    is_cut_off = replies[-1].end_reason == "truncated"
    return {
        "id": "response",
        "object": "response",
        "created_at": 0,
        "model": "treadle",
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": output,
        "tools": parameters.get("tools") or [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }


def _items_of(reply: Reply) -> list[Item]:
    items: list[Item] = []
    # A server grades the answer alone, since NeMo Gym's model servers take the thoughts out.
    thought_format = ThoughtFormat(reply.starts_in_thoughts, reply.thought_marks)
    text = after_thoughts(reply.text, thought_format) or ""
    if text or not reply.tool_calls:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"id": f"message_{reply.index}", "role": "assistant", "content": content}
        items.append({"type": "message", "status": "completed", **message})
    for call in reply.tool_calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        items.append({"type": "function_call", "call_id": call.id, **function})
    return items
