"""Reads many streamed responses at once on one thread, and passes them on through one queue."""

import asyncio
import json
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from treadle.lm.engine.requests import Generation
from treadle.lm.engine.server.backends import Json
from treadle.lm.engine.server.process import ServerFault, ServerProcess, check_status


@dataclass(eq=False)
class Stream:
    """One request to the server. A generation needs another after each interruption."""

    generation: Generation
    start: int  # how many tokens the generation had before it
    # Cancelling this hangs up, which aborts the request.
    reader: Future[None] = field(default_factory=Future)


Event = Json | ServerFault | None  # None ends a stream


class Streams:
    """Owns the thread that reads the responses."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[Stream, Event]] = queue.SimpleQueue()
        self._closed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report_unless_hung_up)
        self._thread = threading.Thread(target=self._serve, name="engine streams", daemon=True)
        self._thread.start()

    def open(self, generation: Generation, server: ServerProcess, route: str, body: Json) -> Stream:
        """Send a request, and begin to read its response."""
        stream = Stream(generation, start=len(generation.tokens))
        reading = self._read(stream, server, route, body)
        stream.reader = asyncio.run_coroutine_threadsafe(reading, self._loop)
        return stream

    def events(self, wait: float) -> Iterator[tuple[Stream, Event]]:
        """Yield the events that have arrived, or else the first one within `wait` seconds."""
        with suppress(queue.Empty):
            for _ in range(max(1, self._events.qsize())):
                yield self._events.get(timeout=wait)

    def close(self) -> None:
        """Hang up on all responses, and end the thread."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    async def _read(self, stream: Stream, server: ServerProcess, route: str, body: Json) -> None:
        try:
            # Each stream has a client, since a shared pool looks at all its connections for every
            # request.
            options = server.client_options(httpx.AsyncHTTPTransport)
            async with (
                httpx.AsyncClient(**options, timeout=None) as client,
                client.stream("POST", route, json=body) as response,
            ):
                await self._read_events(stream, response)
            self._events.put((stream, None))
        except ServerFault as fault:
            self._events.put((stream, fault))
        except (httpx.HTTPError, OSError, ValueError) as error:
            self._events.put((stream, ServerFault(f"a reply broke off ({error!r})")))

    async def _read_events(self, stream: Stream, response: httpx.Response) -> None:
        if not response.is_success:
            await response.aread()
            check_status(response)
        # Lines are split as bytes. As text they would also break at U+2028, which a model can say.
        partial_line = b""
        async for chunk in response.aiter_bytes():
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    self._events.put((stream, json.loads(line.removeprefix(b"data: "))))


def _report_unless_hung_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Ignore the error of anyio when a Unix socket gets data just as its reader is cancelled."""
    if not isinstance(context.get("exception"), asyncio.InvalidStateError):
        loop.default_exception_handler(context)
