"""Turns Ctrl-C and SIGTERM into a request that the run honours where it can be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from treadle.errors import Interrupted


class StopRequest:
    def __init__(self, on_request: Callable[[], None]) -> None:
        self._on_request = on_request
        self._received: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            self._previous = {n: signal.signal(n, self._handle) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        if self._received is not None:
            raise Interrupted(self._received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        self._on_request()
