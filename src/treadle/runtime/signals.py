"""Turns Ctrl-C, SIGTERM and a closed terminal into a request that the run honours where it can be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from treadle.errors import Interrupted


class StopRequest:
    """Catches the signals that end a process, for as long as it is entered."""

    def __init__(self, on_request: Callable[[], None]) -> None:
        self._on_request = on_request
        self._received: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        if (
            threading.current_thread() is not threading.main_thread()
        ):  # only that one may set handlers
            return self
        caught = [signal.SIGINT, signal.SIGTERM]
        if (
            signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        ):  # under nohup, the run is meant to outlive its terminal
            caught.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._handle) for number in caught}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self._received is not None:
            raise Interrupted(self._received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        self._on_request()
