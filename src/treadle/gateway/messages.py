"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.gateway import parsing
from treadle.gateway.api import (
    ApiCall,
    ApiError,
    Json,
    RequestBody,
    RequestPart,
    StopStrings,
    StreamEvent,
    ToolChoice,
)
from treadle.tasks.chat import Reply, Schema, ToolCall, tool_schema
from treadle.tasks.messages import Message

# Anthropic's names for HTTP statuses, and for a reply's `end_reason`.
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}
STOP_REASONS = {"truncated": "max_tokens", "stop": "stop_sequence"}
# Claude Code begins its system prompt with this line, which is meant for Anthropic's servers. It
# changes from one request to the next, so with it no call would continue an earlier one.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# Clients keep only thoughts that have a signature. The gateway never checks it.
SIGNATURE = "treadle"


class _AnthropicTool(RequestPart):
    """An item of `tools`. Only the client's tools are served, not Anthropic's built-in ones."""

    type: Literal["custom"] | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json


class _AnthropicToolChoice(RequestPart):
    """The field `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _AnthropicMessage(RequestPart):
    """An item of `messages`, whose content is text or a list of blocks."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _MessagesBody(RequestBody):
    """The body of a request."""

    messages: list[_AnthropicMessage] = Field(min_length=1)
    system: Any = None
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings | None = None
    tools: list[_AnthropicTool] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    output_config: Json | None = None
    output_format: Json | None = None


class MessagesCall(ApiCall):
    """A request to /v1/messages."""

    id_prefix = "msg_"
    body: _MessagesBody

    def __init__(self, raw_body: bytes) -> None:
        super().__init__(raw_body)
        body = _MessagesBody.model_validate_json(raw_body)
        self.body = body
        choice = body.tool_choice or _AnthropicToolChoice()
        self.request = self._chat_request(
            messages=_conversation(body),
            tools=[_tool_schema(tool) for tool in body.tools or ()],
            tool_choice=_tool_choice(choice),
            max_tokens=body.max_tokens,
            stop=body.stop_sequences or (),
            one_call=choice.disable_parallel_tool_use,
            json_schema=_output_schema(body),
            continues=True,
        )

    def response(self, replies: Sequence[Reply]) -> Json:
        """Return a message with blocks for the thoughts, the text and each tool call."""
        (reply,) = replies
        blocks = [_tool_use_block(call) for call in reply.tool_calls]
        if reply.text or not blocks:
            blocks.insert(0, {"type": "text", "text": reply.text})
        if reply.reasoning:
            thoughts = {"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}
            blocks.insert(0, thoughts)
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.body.model,
            "content": blocks,
            "stop_reason": _stop_reason(reply),
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.completion_tokens,
            },
        }

    def stream_start(self, prompt_tokens: int) -> Iterator[StreamEvent]:
        """Yield the message without any content."""
        message = self.response([Reply("", [], "", prompt_tokens=prompt_tokens)])
        yield _event("message_start", message=message | {"content": [], "stop_reason": None})

    def stream_ping(self) -> StreamEvent:
        """Return the event that this API has for that."""
        return _event("ping")

    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield a delta of the text block, which the first piece opens."""
        return _stream_text(0, new_text, is_first=is_first)

    def stream_end(self, replies: Sequence[Reply], sent_length: int) -> Iterator[StreamEvent]:
        """Yield what is left of each block, and the end of the message."""
        message = self.response(replies)
        for index, block in enumerate(message["content"]):
            rest = block.get("text", "")[sent_length:]
            if block["type"] == "thinking":
                yield from _stream_thoughts(index, block)
            elif block["type"] == "tool_use":
                yield from _stream_call(index, block)
            elif rest or sent_length == 0:
                yield from _stream_text(index, rest, is_first=sent_length == 0)
            yield _event("content_block_stop", index=index)
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    def stream_error(self, error: ApiError) -> StreamEvent:
        """Return the error's body as an event."""
        return StreamEvent("error", self.error_body(error))

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """Return the body of an error response in Anthropic's form."""
        message = str(error)
        if error.code == "context_length_exceeded":
            # Clients look for these words.
            message = f"prompt is too long: {message}"
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class CountTokensCall(MessagesCall):
    """A request to /v1/messages/count_tokens, for which nothing is sampled."""

    def __init__(self, raw_body: bytes) -> None:
        super().__init__(raw_body)
        self.request = replace(self.request, max_tokens=0)
        self.body.stream = False

    def response(self, replies: Sequence[Reply]) -> Json:
        """Return the length of the prompt."""
        return {"input_tokens": replies[0].prompt_tokens}


def _conversation(body: _MessagesBody) -> list[Message]:
    messages: list[Message] = []
    system = _system_text(body.system)
    if system:
        messages.append({"role": "system", "content": system})
    for message in body.messages:
        messages += _chat_messages(message)
    return messages


def _system_text(system: Any) -> str:
    if isinstance(system, list):
        texts = [parsing.text_of([block]) for block in system]
    else:
        texts = [parsing.text_of(system)]
    return "".join(BILLING_LINE.sub("", text) for text in texts)


def _chat_messages(message: _AnthropicMessage) -> list[Message]:
    """Convert one message. Each tool result in it becomes a separate message before the rest."""
    blocks = message.content
    if isinstance(blocks, str):
        blocks = [{"type": "text", "text": blocks}]

    messages: list[Message] = []
    calls = []
    parts = []
    thoughts = []
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": call_id}:
                result = parsing.content_of(block.get("content"))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(block)
    if parts or not messages:
        rest = {"role": message.role, "content": parsing.content_of(parts), "tool_calls": calls}
        messages.append(rest | {"reasoning_content": "\n\n".join(thoughts) or None})
    return messages


def _tool_schema(tool: _AnthropicTool) -> Schema:
    return tool_schema(tool.name, tool.description, tool.input_schema)


def _tool_choice(choice: _AnthropicToolChoice) -> ToolChoice:
    if choice.type == "any":
        return ToolChoice("required")
    if choice.type == "tool":
        return ToolChoice("named", str(choice.name))
    return ToolChoice(choice.type)


def _output_schema(body: _MessagesBody) -> Schema | None:
    output_format = body.output_format
    if not output_format:
        output_config = body.output_config or {}
        output_format = output_config.get("format")
    return parsing.json_schema_of(output_format, "output_config.format")


def _stop_reason(reply: Reply) -> str:
    if reply.tool_calls:
        return "tool_use"
    return STOP_REASONS.get(reply.end_reason, "end_turn")


def _tool_use_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _stream_thoughts(index: int, block: Json) -> Iterator[StreamEvent]:
    empty_block = block | {"thinking": "", "signature": ""}
    yield _event("content_block_start", index=index, content_block=empty_block)
    yield _delta(index, type="thinking_delta", thinking=block["thinking"])
    yield _delta(index, type="signature_delta", signature=block["signature"])


def _stream_text(index: int, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
    if is_first:
        yield _event("content_block_start", index=index, content_block={"type": "text", "text": ""})
    yield _delta(index, type="text_delta", text=new_text)


def _stream_call(index: int, block: Json) -> Iterator[StreamEvent]:
    yield _event("content_block_start", index=index, content_block=block | {"input": {}})
    yield _delta(index, type="input_json_delta", partial_json=json.dumps(block["input"]))


def _delta(index: int, **delta: str) -> StreamEvent:
    return _event("content_block_delta", index=index, delta=delta)


def _event(kind: str, **fields: Any) -> StreamEvent:
    return StreamEvent(kind, {"type": kind, **fields})
