"""OpenAI's Chat Completions API."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from treadle.gateway import parsing
from treadle.gateway.api import (
    ApiCall,
    ApiError,
    Json,
    RequestBody,
    RequestPart,
    StopString,
    StopStrings,
    StreamEvent,
    TopLogprobs,
    logprob_entries,
)
from treadle.tasks.chat import Reply, Schema, tool_schema
from treadle.tasks.messages import Message, wire_message

MAX_CHOICES = 128  # as at OpenAI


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
    # Servers differ in what they call this, and clients follow them.
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )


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
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    # This is read only to be refused.
    functions: Any = None


class ChatCompletionsCall(ApiCall):
    """A request to /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    body: _ChatBody

    def __init__(self, raw_body: bytes) -> None:
        super().__init__(raw_body)
        body = _ChatBody.model_validate_json(raw_body)
        parsing.refuse_unsupported(functions=body.functions)
        self.body = body
        self.choices = body.n or 1
        self.request = self._chat_request(
            messages=[_message(message) for message in body.messages],
            tools=[_tool_schema(tool) for tool in body.tools or ()],
            tool_choice=parsing.openai_tool_choice(body.tool_choice),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=_stop_strings(body.stop),
            one_call=body.parallel_tool_calls is False,
            json_schema=parsing.json_schema_of(body.response_format, "response_format"),
            continues=False,
            top_logprobs=parsing.top_logprobs_of(body.logprobs, body.top_logprobs),
        )

    def response(self, replies: Sequence[Reply]) -> Json:
        """Return a completion with a choice for each reply."""
        choices = []
        for index, reply in enumerate(replies):
            choice = {
                "index": index,
                "message": wire_message(reply.messages[-1]),
                "logprobs": self._logprobs(reply),
                "finish_reason": _finish_reason(reply),
            }
            choices.append(choice)
        return self._envelope("chat.completion", choices) | {"usage": _usage(replies)}

    def stream_start(self, prompt_tokens: int) -> Iterator[StreamEvent]:
        """Yield a chunk with the role, for each choice."""
        for index in range(self.choices):
            yield self._chunk({"role": "assistant", "content": ""}, index)

    def stream_ping(self) -> StreamEvent:
        """Return a chunk without text, since some clients take no comment for a sign of life."""
        return self._chunk({"content": ""})

    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield a chunk with the text."""
        yield self._chunk({"content": new_text})

    def stream_end(self, replies: Sequence[Reply], sent_length: int) -> Iterator[StreamEvent]:
        """Yield the rest of each choice, and the usage if it was asked for."""
        for index, reply in enumerate(replies):
            yield from self._stream_choice(index, reply, sent_length)
        if self.body.stream_options and self.body.stream_options.get("include_usage"):
            chunk = self._envelope("chat.completion.chunk", choices=[])
            yield StreamEvent(None, chunk | {"usage": _usage(replies)})
        yield StreamEvent(None, "[DONE]")

    def stream_error(self, error: ApiError) -> StreamEvent:
        """Return the error's body in the place of a chunk."""
        return StreamEvent(None, self.error_body(error))

    def _stream_choice(self, index: int, reply: Reply, sent_length: int) -> Iterator[StreamEvent]:
        if reply.reasoning:
            yield self._chunk({"reasoning_content": reply.reasoning}, index)
        rest = reply.text[sent_length:]
        if rest or reply.logprobs:
            yield self._chunk({"content": rest}, index, logprobs=self._logprobs(reply))
        message = wire_message(reply.messages[-1])
        for number, call in enumerate(message.get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": number, **call}]}, index)
        yield self._chunk({}, index, finish_reason=_finish_reason(reply))

    def _logprobs(self, reply: Reply) -> Json | None:
        if self.request.top_logprobs is None:
            return None
        return {"content": logprob_entries(reply), "refusal": None}

    def _chunk(self, delta: Json, index: int = 0, **fields: Any) -> StreamEvent:
        choice = {"index": index, "delta": delta, "finish_reason": None, **fields}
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


def _usage(replies: Sequence[Reply]) -> Json:
    """Count the prompt once, since the choices share it."""
    prompt_tokens = replies[0].prompt_tokens
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
