"""Runs users' code in the trainer's own process, where a debugger can reach it and nothing can stop it."""

import asyncio
import contextlib
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treadle.tasks.processes.host import Host
from treadle.tasks.processes.protocol import Command, Event, Free, Program


class Inline:
    """A `Pool` whose event loop turns only while it is polled."""

    def __init__(self, program: Program) -> None:
        self._host = Host(program, self._hear)
        self.signatures = self._host.signatures
        self._events: list[Event] = []
        self._heard = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._helper = None
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()  # a notebook's: a second loop cannot run on its thread
            self._helper = ThreadPoolExecutor(1)

    def send(self, command: Command) -> None:
        self._loop.call_soon_threadsafe(self._host.handle, command)

    def poll(self, wait: float) -> list[Event]:
        self._run(self._listen(wait))
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        self._run(_cancel_other_tasks())
        self._loop.close()
        if self._helper:
            self._helper.shutdown()

    def _hear(self, event: Event | Free) -> None:
        if not isinstance(event, Free):
            self._events.append(event)
            self._heard.set()

    async def _listen(self, wait: float) -> None:
        self._heard.clear()
        if not self._events:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._heard.wait(), max(wait, 1e-4))

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        if self._helper:
            self._helper.submit(self._loop.run_until_complete, coroutine).result()
        else:
            self._loop.run_until_complete(coroutine)


async def _cancel_other_tasks() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)
