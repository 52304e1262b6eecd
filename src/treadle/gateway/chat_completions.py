"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.gateway import api
from treadle.gateway.api import ApiCall, Body, Event, Fields, Json, StopString, StopStrings
from treadle.tasks.chat import Reply, tool_schema
from treadle.tasks.messages import Message, wire_message


class _Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Message:
        return dict(self) | {
            "role": api.openai_role(self.role),
            "content": api.content_of(self.content),
        }


class _Body(Body):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopString | StopStrings | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    stream_options: Json | None = None
    n: int | None = None
    logprobs: bool | None = None
    functions: Any = None


class ChatCompletions(ApiCall):
    id_prefix = "chatcmpl-"
    body: _Body

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        body = self.body = _Body.model_validate_json(raw)
        api.refuse(n=body.n not in (None, 1), logprobs=body.logprobs, functions=body.functions)
        self.request = self._request(
            [message.plain() for message in body.messages],
            [tool_schema(**dict(tool.function)) for tool in body.tools or ()],
            api.openai_choice(body.tool_choice),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
            one_call=body.parallel_tool_calls is False,
            json_schema=api.openai_schema(body.response_format, "response_format"),
            continues=False,
        )

    def whole(self, reply: Reply) -> Json:
        message = wire_message(reply.messages[-1])
        choice = {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": _finish_reason(reply),
        }
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(reply)}

    def opening(self, so_far: Reply) -> Iterator[Event]:
        yield self._chunk({"role": "assistant", "content": ""})

    def text(self, more: str, *, is_first: bool) -> Iterator[Event]:
        yield self._chunk({"content": more})

    def closing(self, reply: Reply) -> Iterator[Event]:
        for index, call in enumerate(wire_message(reply.messages[-1]).get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, _finish_reason(reply))
        if (self.body.stream_options or {}).get("include_usage"):
            yield Event(
                None, self._envelope("chat.completion.chunk", []) | {"usage": _usage(reply)}
            )
        yield Event(None, "[DONE]")

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Event:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return Event(None, self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.body.model,
            "choices": choices,
        }


def _finish_reason(reply: Reply) -> str:
    return (
        "tool_calls"
        if reply.tool_calls
        else "length"
        if reply.end_reason == "truncated"
        else "stop"
    )


def _usage(reply: Reply) -> Json:
    prompt, completion = reply.prompt_tokens, reply.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
