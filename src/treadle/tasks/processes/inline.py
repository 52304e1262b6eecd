"""Runs users' code in the trainer's process, where a debugger can reach it and nothing stops it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from treadle.tasks.processes.host import JobHost
from treadle.tasks.processes.protocol import Command, Event, Free, HostMessage, Program, Retire
from treadle.tasks.processes.task_runner import is_in_event_loop


class InlinePool:
    """A `Pool` with one host in this process, which runs only while the pool is polled."""

    def __init__(self, program: Program) -> None:
        self._messages: list[HostMessage] = []
        self._host = JobHost(replace(program, listen=None), self._messages.append)
        self.signatures = self._host.signatures
        # A notebook has an event loop running, and the host's loop cannot run on the same thread.
        self._host_thread: ThreadPoolExecutor | None = None
        if is_in_event_loop():
            self._host_thread = ThreadPoolExecutor(1)

    def send(self, command: Command) -> None:
        """Queue a command for the next poll."""
        self._host.submit(command)

    def poll(self, wait: float) -> list[Event]:
        """Give the host one turn, and return its events."""
        self._run(partial(self._host.turn, wait))
        events: list[Event] = [
            message for message in self._messages if not isinstance(message, Free | Retire)
        ]
        self._messages.clear()
        return events

    def close(self) -> None:
        """Cancel all jobs."""
        self._run(self._host.close)
        if self._host_thread:
            self._host_thread.shutdown()

    def _run(self, function: Callable[[], None]) -> None:
        if self._host_thread:
            self._host_thread.submit(function).result()
        else:
            function()
