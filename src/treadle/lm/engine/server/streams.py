"""Many streamed responses at once, read on one thread and handed over through one queue."""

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
    generation: Generation
    start: int  # the tokens that the generation had before it
    reader: Future[None] = field(
        default_factory=Future
    )  # cancelling it hangs up, which aborts the request


Event = Json | ServerFault | None  # None ends a stream


def _unless_hung_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """anyio trips over a Unix socket that gets data just as its reader is cancelled."""
    if not isinstance(context.get("exception"), asyncio.InvalidStateError):
        loop.default_exception_handler(context)


class Streams:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[Stream, Event]] = queue.SimpleQueue()
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._loop.set_exception_handler(_unless_hung_up)
        self._thread = threading.Thread(target=self._serve, name="engine streams", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    def open(self, generation: Generation, server: ServerProcess, route: str, body: Json) -> Stream:
        stream = Stream(generation, len(generation.tokens))
        stream.reader = asyncio.run_coroutine_threadsafe(
            self._read(stream, server, route, body), self._loop
        )
        return stream

    async def _read(self, stream: Stream, server: ServerProcess, route: str, body: Json) -> None:
        try:
            # A client each: a shared pool looks at all its connections for every request.
            async with (
                httpx.AsyncClient(
                    **server.client_options(httpx.AsyncHTTPTransport), timeout=None
                ) as client,
                client.stream("POST", route, json=body) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    check_status(response)
                rest = b""
                async for (
                    chunk
                ) in response.aiter_bytes():  # not by lines of text: a model can write U+2028
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            self._events.put((stream, json.loads(line.removeprefix(b"data: "))))
            self._events.put((stream, None))
        except ServerFault as fault:
            self._events.put((stream, fault))
        except (httpx.HTTPError, OSError, ValueError) as error:
            self._events.put((stream, ServerFault(f"a reply broke off ({error!r})")))

    def events(self, wait: float) -> Iterator[tuple[Stream, Event]]:
        """Those that have arrived, or else the first within `wait` seconds."""
        with suppress(queue.Empty):
            for _ in range(max(1, self._events.qsize())):
                yield self._events.get(timeout=wait)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
