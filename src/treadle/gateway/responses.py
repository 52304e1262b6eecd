"""OpenAI's Responses API. Nothing is stored, so a client sends the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from treadle.gateway import parsing
from treadle.gateway.api import ApiCall, Json, RequestBody, StreamEvent
from treadle.gateway.responses_items import read_items
from treadle.gateway.responses_tools import ToolTable
from treadle.tasks.chat import Reply

# For each type of call: the name of the events that stream it, and the field that they fill.
CALL_STREAMS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _ResponsesBody(RequestBody):
    """The body of a request."""

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[Json] | None = None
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
        self._tools = ToolTable(body.tools or ())
        messages = read_items(_input_items(body), self._tools)
        if body.instructions:
            messages.insert(0, {"role": "system", "content": body.instructions})
        text_options = body.text or {}
        self.request = self._chat_request(
            messages=messages,
            tools=self._tools.schemas,
            tool_choice=parsing.openai_tool_choice(body.tool_choice),
            max_tokens=body.max_output_tokens,
            one_call=body.parallel_tool_calls is False,
            json_schema=parsing.json_schema_of(text_options.get("format"), "text.format"),
            continues=False,
            notices=self._tools.notices,
        )
        self._sequence_numbers = itertools.count()
        self._message_id = self.id.replace("resp_", "msg_")
        # Each event about the text says where in the response that stands.
        self._text_position = {"item_id": self._message_id, "output_index": 0, "content_index": 0}

    def response(self, reply: Reply) -> Json:
        """Return a response with an item for the text, and one for each tool call."""
        items = [self._tools.call_item(call) for call in reply.tool_calls]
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
                yield from self._stream_call(item, index)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _end_of_text(self, text: str) -> Iterator[StreamEvent]:
        if not text:
            # No piece of text has opened the message.
            yield from self.stream_text("", is_first=True)
        yield self._event("output_text.done", text=text, logprobs=[], **self._text_position)
        yield self._event("content_part.done", part=_text_part(text), **self._text_position)

    def _stream_call(self, item: Json, index: int) -> Iterator[StreamEvent]:
        if item["type"] not in CALL_STREAMS:
            yield self._event("output_item.added", output_index=index, item=item)
            return
        event_name, field = CALL_STREAMS[item["type"]]
        position = {"item_id": item["id"], "output_index": index}
        empty_item = item | {field: "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=empty_item)
        yield self._event(f"{event_name}.delta", delta=item[field], **position)
        whole = {"name": item["name"], field: item[field]}
        yield self._event(f"{event_name}.done", **whole, **position)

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
            "tools": self.body.tools or [],
            "tool_choice": self.body.tool_choice or "auto",
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
        }


def _input_items(body: _ResponsesBody) -> list[Json]:
    if isinstance(body.input, str):
        return [{"role": "user", "content": body.input}]
    return body.input


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
