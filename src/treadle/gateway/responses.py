"""OpenAI's Responses API. Nothing is stored, so a client sends the whole conversation."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from treadle.errors import BadRequest
from treadle.gateway import parsing
from treadle.gateway.api import ApiCall, Json, RequestBody, RequestPart, StreamEvent
from treadle.tasks.chat import Reply, ToolCall, tool_schema
from treadle.tasks.messages import Message


class _ResponsesTool(RequestPart):
    """An item of `tools`. Only functions are served."""

    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _ResponsesBody(RequestBody):
    """The body of a request."""

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[_ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    # These are read only to be refused.
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None


class ResponsesCall(ApiCall):
    """A request to /v1/responses."""

    id_prefix = "resp_"
    body: _ResponsesBody

    def __init__(self, raw_body: bytes) -> None:
        super().__init__(raw_body)
        body = _ResponsesBody.model_validate_json(raw_body)
        parsing.refuse_unsupported(
            previous_response_id=body.previous_response_id,
            conversation=body.conversation,
            background=body.background,
        )
        self.body = body
        tools = body.tools or []
        text_options = body.text or {}
        self.request = self._chat_request(
            messages=_conversation(body),
            tools=[tool_schema(tool.name, tool.description, tool.parameters) for tool in tools],
            tool_choice=parsing.openai_tool_choice(body.tool_choice),
            max_tokens=body.max_output_tokens,
            one_call=body.parallel_tool_calls is False,
            json_schema=parsing.json_schema_of(text_options.get("format"), "text.format"),
            continues=False,
        )
        self._sequence_numbers = itertools.count()
        self._message_id = self.id.replace("resp_", "msg_")
        # Each event about the text says where in the response that stands.
        self._text_position = {"item_id": self._message_id, "output_index": 0, "content_index": 0}

    def response(self, reply: Reply) -> Json:
        """Return a response with an item for the text, and one for each tool call."""
        items = [_function_call_item(call) for call in reply.tool_calls]
        if reply.text or not items:
            items.insert(0, self._message_item(reply.text))
        status = "completed"
        incomplete_details = None
        if reply.end_reason == "truncated" and not reply.tool_calls:
            status = "incomplete"
            incomplete_details = {"reason": "max_output_tokens"}
        return self._envelope(status) | {
            "output": items,
            "incomplete_details": incomplete_details,
            "usage": _usage(reply),
        }

    def stream_start(self, partial_reply: Reply) -> Iterator[StreamEvent]:
        """Yield the response without any output, in both events that clients expect."""
        yield self._event("created", response=self._envelope("in_progress"))
        yield self._event("in_progress", response=self._envelope("in_progress"))

    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield a delta of the text. The first piece also opens the message and its text part."""
        position = self._text_position
        if is_first:
            item = self._message_item("") | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._event("content_part.added", part=_text_part(""), **position)
        yield self._event("output_text.delta", delta=new_text, logprobs=[], **position)

    def stream_end(self, reply: Reply) -> Iterator[StreamEvent]:
        """Close the message, and yield each tool call's item and then the whole response."""
        response = self.response(reply)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._end_of_text(reply.text)
            else:
                yield from self._stream_function_call(item, index)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _end_of_text(self, text: str) -> Iterator[StreamEvent]:
        if not text:
            # No piece of text has opened the message.
            yield from self.stream_text("", is_first=True)
        yield self._event("output_text.done", text=text, logprobs=[], **self._text_position)
        yield self._event("content_part.done", part=_text_part(text), **self._text_position)

    def _stream_function_call(self, item: Json, index: int) -> Iterator[StreamEvent]:
        position = {"item_id": item["id"], "output_index": index}
        arguments = item["arguments"]
        empty_item = item | {"arguments": "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=empty_item)
        yield self._event("function_call_arguments.delta", delta=arguments, **position)
        yield self._event(
            "function_call_arguments.done", arguments=arguments, name=item["name"], **position
        )

    def _event(self, kind: str, **fields: Any) -> StreamEvent:
        name = f"response.{kind}"
        sequence_number = next(self._sequence_numbers)
        return StreamEvent(name, {"type": name, "sequence_number": sequence_number, **fields})

    def _message_item(self, text: str) -> Json:
        return {
            "type": "message",
            "id": self._message_id,
            "role": "assistant",
            "status": "completed",
            "content": [_text_part(text)],
        }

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


def _conversation(body: _ResponsesBody) -> list[Message]:
    messages: list[Message] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": body.input}]
    for item in body.input:
        # An item without a type is a message.
        _append_item(messages, {"type": "message"} | item)
    return messages


def _append_item(messages: list[Message], item: Json) -> None:
    match item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            messages.append({"role": role, "content": parsing.content_of(item.get("content"))})
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            # A call is a separate item here, but belongs to the assistant's message in a chat.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            content = parsing.content_of(output)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        case {"type": "reasoning"}:
            pass
        case _:
            raise BadRequest(
                f"input has an item of the type {item['type']!r:.40} "
                "that is incomplete or not supported."
            )


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _function_call_item(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": f"fc_{call.id}",
        "call_id": call.id,
        "name": call.name,
        "arguments": json.dumps(call.arguments),
        "status": "completed",
    }


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
