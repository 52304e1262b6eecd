"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop where the run can be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from treadle.errors import Interrupted


class StopRequest:
    """A context manager that notes the signals which would end the process, for `check` to raise.

    A second Ctrl-C interrupts at once.
    """

    def __init__(self, on_request: Callable[[], None]) -> None:
        self._on_request = on_request
        self._received: int | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        # Only the main thread may set handlers.
        if threading.current_thread() is not threading.main_thread():
            return self
        caught = [signal.SIGINT, signal.SIGTERM]
        # Under nohup SIGHUP is ignored, because the run is meant to outlive its terminal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            caught.append(signal.SIGHUP)
        for number in caught:
            self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self._received is not None:
            raise Interrupted(self._received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        self._on_request()
