"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.gateway import parsing
from treadle.gateway.api import (
    ApiCall,
    Json,
    RequestBody,
    RequestPart,
    StopString,
    StopStrings,
    StreamEvent,
)
from treadle.tasks.chat import Reply, Schema, tool_schema
from treadle.tasks.messages import Message, wire_message


class _ChatFunction(RequestPart):
    """The description of a tool."""

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _ChatTool(RequestPart):
    """An item of `tools`. Only functions are served."""

    type: Literal["function"] = "function"
    function: _ChatFunction


class _ChatMessage(RequestPart):
    """An item of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class _ChatBody(RequestBody):
    """The body of a request."""

    messages: list[_ChatMessage] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopString | StopStrings | None = None
    tools: list[_ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    stream_options: Json | None = None
    # These are read only to be refused.
    n: int | None = None
    logprobs: bool | None = None
    functions: Any = None


class ChatCompletionsCall(ApiCall):
    """A request to /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    body: _ChatBody

    def __init__(self, raw_body: bytes) -> None:
        super().__init__(raw_body)
        body = _ChatBody.model_validate_json(raw_body)
        parsing.refuse_unsupported(
            n=body.n not in (None, 1), logprobs=body.logprobs, functions=body.functions
        )
        self.body = body
        self.request = self._chat_request(
            messages=[_message(message) for message in body.messages],
            tools=[_tool_schema(tool) for tool in body.tools or ()],
            tool_choice=parsing.openai_tool_choice(body.tool_choice),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=_stop_strings(body.stop),
            one_call=body.parallel_tool_calls is False,
            json_schema=parsing.json_schema_of(body.response_format, "response_format"),
            continues=False,
        )

    def response(self, reply: Reply) -> Json:
        """Return a completion with one choice."""
        choice = {
            "index": 0,
            "message": wire_message(reply.messages[-1]),
            "logprobs": None,
            "finish_reason": _finish_reason(reply),
        }
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(reply)}

    def stream_start(self, partial_reply: Reply) -> Iterator[StreamEvent]:
        """Yield a chunk with the role."""
        yield self._chunk({"role": "assistant", "content": ""})

    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield a chunk with the text."""
        yield self._chunk({"content": new_text})

    def stream_end(self, reply: Reply) -> Iterator[StreamEvent]:
        """Yield each tool call whole, the finish reason, and the usage if it was asked for."""
        message = wire_message(reply.messages[-1])
        for index, call in enumerate(message.get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, _finish_reason(reply))
        if self.body.stream_options and self.body.stream_options.get("include_usage"):
            chunk = self._envelope("chat.completion.chunk", choices=[])
            yield StreamEvent(None, chunk | {"usage": _usage(reply)})
        yield StreamEvent(None, "[DONE]")

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> StreamEvent:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return StreamEvent(None, self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.body.model,
            "choices": choices,
        }


def _message(message: _ChatMessage) -> Message:
    return dict(message) | {"content": parsing.content_of(message.content)}


def _tool_schema(tool: _ChatTool) -> Schema:
    return tool_schema(tool.function.name, tool.function.description, tool.function.parameters)


def _stop_strings(stop: str | list[str] | None) -> list[str]:
    if isinstance(stop, str):
        return [stop]
    return stop or []


def _finish_reason(reply: Reply) -> str:
    if reply.tool_calls:
        return "tool_calls"
    if reply.end_reason == "truncated":
        return "length"
    return "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
