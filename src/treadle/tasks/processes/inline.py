"""Runs users' code in the trainer's own process, where a debugger can reach it and nothing can stop it."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from treadle.tasks.processes.host import Host
from treadle.tasks.processes.protocol import Command, Event, Free, Program, Retire


class Inline:
    """A `Pool` whose host turns only while it is polled."""

    def __init__(self, program: Program) -> None:
        self._news: list[Event | Free | Retire] = []
        self._host = Host(replace(program, listen=None), self._news.append)
        self.signatures = self._host.signatures
        self._helper = None
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()  # a notebook's: a second loop cannot run on its thread
            self._helper = ThreadPoolExecutor(1)

    def send(self, command: Command) -> None:
        self._host.submit(command)

    def poll(self, wait: float) -> list[Event]:
        self._call(lambda: self._host.turn(wait))
        events = [event for event in self._news if not isinstance(event, Free | Retire)]
        self._news.clear()
        return events

    def close(self) -> None:
        self._call(self._host.close)
        if self._helper:
            self._helper.shutdown()

    def _call(self, function: Callable[[], None]) -> None:
        if self._helper:
            self._helper.submit(function).result()
        else:
            function()
