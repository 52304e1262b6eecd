"""Asks the model for a call's replies, and keeps the client waiting until they have come.

A status cannot be taken back, so none is sent until the prompt is accepted. After that the
connection is never silent for long: a stream gets pings, and JSON gets white space before it.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from treadle.gateway.api import ApiCall, StreamEvent
from treadle.gateway.errors import REFUSALS, as_api_error
from treadle.tasks.chat import ChatRequest, Reply

PING_SECONDS = 10.0

# Is called with the partial reply each time that it has grown.
OnProgress = Callable[[Reply], None]
# Starts a model call. Cancelling the future says that its client has left.
AskWithProgress = Callable[[ChatRequest, OnProgress | None], Future[Reply]]


class PendingReplies:
    """The model calls of one HTTP request, one for each choice, as the server's loop sees them.

    Attributes:
        prompt_tokens: The prompt's length, once it is accepted.
        text: The reply's text so far, if that is streamed as it is sampled.
        replies: The whole replies, once all have come.
    """

    def __init__(self, call: ApiCall, request: Request) -> None:
        self.prompt_tokens = 0
        self.text = ""
        self.replies: list[Reply] = []
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._futures: list[Future[Reply]] = []
        self._accepted_choices: set[int] = set()
        # Other threads change nothing here. They queue their changes, for the loop to make.
        self._changes: asyncio.Queue[Callable[[], None]] = asyncio.Queue()
        # The body has been read, so the next message of the request can only be its disconnection.
        self._disconnection = asyncio.ensure_future(request.receive())
        self._disconnection.add_done_callback(lambda _: self.close())

    def start(self, ask: AskWithProgress) -> None:
        """Ask for each choice."""
        on_progress = None
        if self._call.streams_partial_text:
            on_progress = partial(self._queue, self._grow)
        for choice, chat in enumerate(self._call.choice_requests()):
            on_accepted = partial(self._queue, self._accept, choice)
            future = ask(replace(chat, on_accepted=on_accepted), on_progress)
            self._futures.append(future)
            future.add_done_callback(partial(self._queue, self._collect))

    async def wait_until_accepted(self) -> None:
        """Wait until every choice is being sampled, so that no refusal is to be expected."""
        while not self.replies and len(self._accepted_choices) < len(self._futures):
            await self._make_next_change()

    async def wait(self, seconds: float) -> bool:
        """Wait for more text or for the whole replies, and return whether either came in time."""
        known_text = self.text
        try:
            async with asyncio.timeout(seconds):
                while not self.replies and self.text == known_text:
                    await self._make_next_change()
        except TimeoutError:
            return False
        return True

    async def _make_next_change(self) -> None:
        """This raises the error of a refused call, or `ClientDisconnect` if the client has left."""
        change = await self._changes.get()
        change()

    def close(self) -> None:
        """Cancel the calls that have not ended."""
        self._disconnection.cancel()
        for future in self._futures:
            future.cancel()

    def _queue(self, change: Callable[..., None], *arguments: object) -> None:
        # This error means that the server has closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._changes.put_nowait, partial(change, *arguments))

    def _accept(self, choice: int, prompt_tokens: int) -> None:
        self._accepted_choices.add(choice)
        self.prompt_tokens = prompt_tokens

    def _grow(self, partial_reply: Reply) -> None:
        self.text = partial_reply.text

    def _collect(self, ended: Future[Reply]) -> None:
        if ended.cancelled():
            raise ClientDisconnect
        self.prompt_tokens = ended.result().prompt_tokens
        if all(future.done() and not future.cancelled() for future in self._futures):
            self.replies = [future.result() for future in self._futures]


async def response_to(call: ApiCall, pending: PendingReplies) -> Response:
    """Return the HTTP response, which may still wait for the replies while it is being sent."""
    await pending.wait_until_accepted()
    if call.body.stream:
        return StreamingResponse(_event_stream(call, pending), media_type="text/event-stream")
    if await pending.wait(PING_SECONDS):
        return JSONResponse(call.response(pending.replies))
    return StreamingResponse(_slow_json(call, pending), media_type="application/json")


async def _slow_json(call: ApiCall, pending: PendingReplies) -> AsyncIterator[str]:
    try:
        yield "\n"
        while not await pending.wait(PING_SECONDS):
            yield "\n"
        yield json.dumps(call.response(pending.replies))
    except REFUSALS as error:
        yield json.dumps(call.error_body(as_api_error(error)))
    except ClientDisconnect:
        return


async def _event_stream(call: ApiCall, pending: PendingReplies) -> AsyncIterator[str]:
    yield _encode_events(call.stream_start(pending.prompt_tokens))
    sent_length = 0
    try:
        while not pending.replies:
            if not await pending.wait(PING_SECONDS):
                yield _encode_events([call.stream_ping()])
            new_text = pending.text[sent_length:]
            if new_text:
                yield _encode_events(call.stream_text(new_text, is_first=sent_length == 0))
                sent_length += len(new_text)
        yield _encode_events(call.stream_end(pending.replies, sent_length))
    except REFUSALS as error:
        yield _encode_events([call.stream_error(as_api_error(error))])
    except ClientDisconnect:
        return


def _encode_events(events: Iterable[StreamEvent]) -> str:
    lines = []
    for event in events:
        if event.name:
            lines.append(f"event: {event.name}\n")
        if isinstance(event.data, str):
            lines.append(f"data: {event.data}\n\n")
        else:
            lines.append(f"data: {json.dumps(event.data)}\n\n")
    return "".join(lines)
