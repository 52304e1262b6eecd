"""OpenAI's Responses API. Nothing is stored, so a client sends the whole conversation."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.errors import BadRequest
from treadle.gateway import api
from treadle.gateway.api import ApiCall, Body, Event, Fields, Json
from treadle.tasks.chat import Reply, ToolCall, tool_schema
from treadle.tasks.messages import Message


class _Tool(Fields):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _Body(Body):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None


def _messages(body: _Body) -> list[Message]:
    messages: list[Message] = (
        [{"role": "system", "content": body.instructions}] if body.instructions else []
    )
    for item in (
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    ):
        match {"type": "message"} | item:
            case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
                messages.append(
                    {"role": api.openai_role(role), "content": api.content_of(item.get("content"))}
                )
            case {"type": "function_call", "call_id": call, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {"name": name, "arguments": arguments}
                messages[-1].setdefault("tool_calls", []).append({"id": call, "function": function})
            case {"type": "function_call_output", "call_id": call, "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call, "content": api.content_of(output)}
                )
            case {"type": kind} if kind != "reasoning":
                raise BadRequest(
                    f"input has an item of the type {kind!r:.40} that is incomplete or not supported."
                )
    return messages


class Responses(ApiCall):
    id_prefix = "resp_"
    body: _Body

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        body = self.body = _Body.model_validate_json(raw)
        api.refuse(previous_response_id=body.previous_response_id, conversation=body.conversation)
        api.refuse(background=body.background)
        self.request = self._request(
            _messages(body),
            [
                tool_schema(tool.name, tool.description, tool.parameters)
                for tool in body.tools or ()
            ],
            api.openai_choice(body.tool_choice),
            max_tokens=body.max_output_tokens,
            one_call=body.parallel_tool_calls is False,
            json_schema=api.openai_schema((body.text or {}).get("format"), "text.format"),
            continues=False,
        )
        self._numbers, self._message_id = itertools.count(), self.id.replace("resp_", "msg_")
        self._place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}

    def whole(self, reply: Reply) -> Json:
        output = [self._message(reply.text)] if reply.text or not reply.tool_calls else []
        is_cut = reply.end_reason == "truncated" and not reply.tool_calls
        return self._envelope("incomplete" if is_cut else "completed") | {
            "output": [*output, *map(_call, reply.tool_calls)],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def opening(self, so_far: Reply) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._envelope("in_progress"))

    def text(self, more: str, *, is_first: bool) -> Iterator[Event]:
        if is_first:
            item = self._message("") | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._event("content_part.added", part=_part(""), **self._place)
        yield self._event("output_text.delta", delta=more, logprobs=[], **self._place)

    def closing(self, reply: Reply) -> Iterator[Event]:
        response = self.whole(reply)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from () if reply.text else self.text("", is_first=True)
                yield self._event("output_text.done", text=reply.text, logprobs=[], **self._place)
                yield self._event("content_part.done", part=_part(reply.text), **self._place)
            else:
                place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
                begun = item | {"arguments": "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=begun)
                yield self._event("function_call_arguments.delta", delta=arguments, **place)
                yield self._event(
                    "function_call_arguments.done", arguments=arguments, name=item["name"], **place
                )
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: Any) -> Event:
        return Event(
            f"response.{kind}",
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields},
        )

    def _message(self, text: str) -> Json:
        identity = {"type": "message", "id": self._message_id, "role": "assistant"}
        return identity | {"status": "completed", "content": [_part(text)]}

    def _envelope(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.body.model,
            "status": status,
            "output": [],
            "tools": [dict(tool) | {"strict": False} for tool in self.body.tools or ()],
            "tool_choice": self.body.tool_choice or "auto",
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
        }


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _call(call: ToolCall) -> Json:
    identity = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id}
    return identity | {
        "name": call.name,
        "arguments": json.dumps(call.arguments),
        "status": "completed",
    }
