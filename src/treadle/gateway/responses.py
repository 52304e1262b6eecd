"""OpenAI's Responses API. Its tools, input items and store each have a module beside this one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from treadle.gateway import parsing
from treadle.gateway.api import (
    ApiCall,
    ApiError,
    Json,
    RequestBody,
    StreamEvent,
    TopLogprobs,
    logprob_entries,
)
from treadle.gateway.responses_items import encode_reasoning, read_items
from treadle.gateway.responses_store import ResponseStore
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
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    # These are read only to be refused.
    conversation: Any = None
    background: Any = None

    def includes(self, name: str) -> bool:
        """Say whether the client asks for this optional part of a response."""
        return name in (self.include or ())


class ResponsesCall(ApiCall):
    """A request to /v1/responses."""

    id_prefix = "resp_"
    body: _ResponsesBody

    def __init__(self, raw_body: bytes, store: ResponseStore | None = None) -> None:
        super().__init__(raw_body)
        body = _ResponsesBody.model_validate_json(raw_body)
        parsing.refuse_unsupported(conversation=body.conversation, background=body.background)
        self.body = body
        self._store = store or ResponseStore()
        self._input_items = _input_items(body, self._store)
        self._tools = ToolTable(body.tools or ())

        messages = read_items(self._input_items, self._tools)
        # An earlier response's instructions are not carried over.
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
            top_logprobs=parsing.top_logprobs_of(
                body.includes("message.output_text.logprobs"), body.top_logprobs
            ),
            notices=self._tools.notices,
        )
        self._sequence_numbers = itertools.count()
        self._message_id = self.id.replace("resp_", "msg_")

    def response(self, replies: Sequence[Reply]) -> Json:
        """Return a response with items for the reasoning, the text and each call, and store it."""
        (reply,) = replies
        items = [self._tools.call_item(call) for call in reply.tool_calls]
        if reply.text or not items:
            items.insert(0, self._message_item([_text_part(reply.text, logprob_entries(reply))]))
        if reply.reasoning:
            items.insert(0, self._reasoning_item(reply.reasoning))
        if self.body.store is not False:
            self._store.add(self.id, self._input_items + items)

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

    def stream_start(self, prompt_tokens: int) -> Iterator[StreamEvent]:
        """Yield the response without any output, in both events that clients expect."""
        yield self._event("created", response=self._envelope("in_progress"))
        yield self.stream_ping()

    def stream_ping(self) -> StreamEvent:
        """Say again that the response is in progress. Codex CLI takes no comment for a ping."""
        return self._event("in_progress", response=self._envelope("in_progress"))

    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield a delta of the text. The first piece also opens the message and its text part."""
        position = _position(self._message_id, index=0)
        if is_first:
            yield from self._open_item(self._message_item([]), position, _text_part("", []))
        yield self._event("output_text.delta", delta=new_text, logprobs=[], **position)

    def stream_end(self, replies: Sequence[Reply], sent_length: int) -> Iterator[StreamEvent]:
        """Yield what is left of each item, and then the whole response."""
        response = self.response(replies)
        for index, item in enumerate(response["output"]):
            if item["type"] == "reasoning":
                yield from self._stream_reasoning(item, index)
            elif item["type"] == "message":
                yield from self._stream_message(item, index, sent_length)
            else:
                yield from self._stream_call(item, index)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def stream_error(self, error: ApiError) -> StreamEvent:
        """Say that the response has failed. The SDKs raise only for an `error` at the top."""
        cause = {"code": error.code or "invalid_prompt", "message": str(error)}
        response = self._envelope("failed") | {"error": cause}
        return self._event("failed", response=response, error=cause)

    def _stream_reasoning(self, item: Json, index: int) -> Iterator[StreamEvent]:
        position = _position(item["id"], index)
        (part,) = item["content"]
        yield from self._open_item(item, position, part | {"text": ""})
        yield self._event("reasoning_text.delta", delta=part["text"], **position)
        yield self._event("reasoning_text.done", text=part["text"], **position)
        yield self._event("content_part.done", part=part, **position)

    def _stream_message(self, item: Json, index: int, sent_length: int) -> Iterator[StreamEvent]:
        position = _position(item["id"], index)
        (part,) = item["content"]
        if sent_length == 0:
            yield from self._open_item(item, position, _text_part("", []))
        logprobs = part["logprobs"]
        rest = part["text"][sent_length:]
        if rest or sent_length == 0:
            yield self._event("output_text.delta", delta=rest, logprobs=logprobs, **position)
        yield self._event("output_text.done", text=part["text"], logprobs=logprobs, **position)
        yield self._event("content_part.done", part=part, **position)

    def _open_item(self, item: Json, position: Json, empty_part: Json) -> Iterator[StreamEvent]:
        index = position["output_index"]
        empty_item = item | {"status": "in_progress", "content": []}
        yield self._event("output_item.added", output_index=index, item=empty_item)
        yield self._event("content_part.added", part=empty_part, **position)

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

    def _message_item(self, parts: list[Json]) -> Json:
        return {
            "type": "message",
            "id": self._message_id,
            "role": "assistant",
            "status": "completed",
            "content": parts,
        }

    def _reasoning_item(self, reasoning: str) -> Json:
        item: Json = {
            "type": "reasoning",
            "id": self.id.replace("resp_", "rs_"),
            "summary": [],
            "content": [{"type": "reasoning_text", "text": reasoning}],
        }
        if self.body.includes("reasoning.encrypted_content"):
            item["encrypted_content"] = encode_reasoning(reasoning)
        return item

    def _envelope(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.body.model,
            "status": status,
            "output": [],
            "previous_response_id": self.body.previous_response_id,
            "tools": self.body.tools or [],
            "tool_choice": self.body.tool_choice or "auto",
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
        }


def _input_items(body: _ResponsesBody, store: ResponseStore) -> list[Json]:
    """Return the items of the whole conversation, those of any previous response first."""
    earlier = []
    if body.previous_response_id:
        earlier = store.items_of(body.previous_response_id)
    if isinstance(body.input, str):
        return [*earlier, {"role": "user", "content": body.input}]
    return earlier + body.input


def _position(item_id: str, index: int) -> Json:
    """Return the fields by which an event says where in the response its text stands."""
    return {"item_id": item_id, "output_index": index, "content_index": 0}


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
