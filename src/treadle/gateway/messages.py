"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.gateway import api
from treadle.gateway.api import ApiCall, Body, Event, Fields, Json, Refusal, StopStrings
from treadle.tasks.chat import Reply, ToolCall, tool_schema
from treadle.tasks.messages import Message

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}
STOP_REASONS = {"truncated": "max_tokens", "stop": "stop_sequence"}


class _Tool(Fields):
    type: Literal["custom"] | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json


class _Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]

    def plain(self) -> Iterator[Message]:
        parts, calls, results = [], [], []
        for block in (
            [{"type": "text", "text": self.content}]
            if isinstance(self.content, str)
            else self.content
        ):
            match block:
                case {"type": "tool_use", "id": call, "name": name, "input": arguments}:
                    calls.append({"id": call, "function": {"name": name, "arguments": arguments}})
                case {"type": "tool_result", "tool_use_id": call}:
                    content = api.content_of(block.get("content"))
                    results.append({"role": "tool", "tool_call_id": call, "content": content})
                case _ if block.get("type") not in ("thinking", "redacted_thinking"):
                    parts.append(block)
        yield from results
        if parts or not results:
            yield {"role": self.role, "content": api.content_of(parts), "tool_calls": calls}


class _Body(Body):
    messages: list[_Message] = Field(min_length=1)
    system: Any = None
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    output_config: Json | None = None
    output_format: Json | None = None


class Messages(ApiCall):
    id_prefix = "msg_"
    body: _Body

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        body = self.body = _Body.model_validate_json(raw)
        system = [{"role": "system", "content": api.text_of(body.system)}] if body.system else []
        choice, form = (
            body.tool_choice or _Choice(),
            body.output_format or (body.output_config or {}).get("format"),
        )
        self.request = self._request(
            [*system, *(plain for message in body.messages for plain in message.plain())],
            [
                tool_schema(tool.name, tool.description, tool.input_schema)
                for tool in body.tools or ()
            ],
            {"any": "required", "tool": f"={choice.name}"}.get(choice.type, choice.type),
            max_tokens=body.max_tokens,
            stop=tuple(body.stop_sequences or ()),
            one_call=choice.disable_parallel_tool_use,
            json_schema=api.openai_schema(form, "output_config.format"),
        )

    def whole(self, reply: Reply) -> Json:
        text = [{"type": "text", "text": reply.text}] if reply.text or not reply.tool_calls else []
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.body.model,
            "content": [*text, *map(_use, reply.tool_calls)],
            "stop_reason": "tool_use"
            if reply.tool_calls
            else STOP_REASONS.get(reply.end_reason, "end_turn"),
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.completion_tokens,
            },
        }

    def opening(self, so_far: Reply) -> Iterator[Event]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event(
            "message_start", message=self.whole(replace(so_far, completion_tokens=0)) | empty
        )

    def text(self, more: str, *, is_first: bool) -> Iterator[Event]:
        if is_first:
            yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        yield _event("content_block_delta", index=0, delta={"type": "text_delta", "text": more})

    def closing(self, reply: Reply) -> Iterator[Event]:
        message = self.whole(reply)
        for index, block in enumerate(message["content"]):
            if block["type"] == "tool_use":
                yield _event(
                    "content_block_start", index=index, content_block=block | {"input": {}}
                )
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield _event("content_block_delta", index=index, delta=delta)
            elif not reply.text:
                yield from self.text("", is_first=True)
            yield _event("content_block_stop", index=index)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
        words = (
            "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
        )  # clients look for them
        return {"type": "error", "error": {"type": kind, "message": f"{words}{refusal}"}}


class CountTokens(Messages):
    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self.request, self.body.stream = replace(self.request, max_tokens=0), False

    def whole(self, reply: Reply) -> Json:
        return {"input_tokens": reply.prompt_tokens}


def _use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _event(kind: str, **fields: Any) -> Event:
    return Event(kind, {"type": kind, **fields})
