"""What each process was doing, and when."""

import time
from collections.abc import Callable
from typing import NamedTuple

LEARNER = "learner"  # the lane of the loop itself; any other is a worker's
EVALUATE, OTHER = "evaluate", "other"  # what it does between steps


class Span(NamedTuple):
    lane: str
    activity: str
    start: float  # Unix time
    end: float


class Timeline:
    """Each lane does one thing at a time. It is for one thread, or one lock."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._open: dict[str, tuple[str, float]] = {}
        self._closed: list[Span] = []

    def mark(self, lane: str, activity: str | None) -> None:
        """From now on. None for a worker that has left."""
        before, start = self._open.get(lane, (None, 0.0))
        if activity != before:
            now = self._clock()
            if before:
                self._closed.append(Span(lane, before, start, now))
                del self._open[lane]
            if activity:
                self._open[lane] = activity, now

    def drain(self) -> list[Span]:
        """All since the last time. What still goes on is cut here."""
        now = self._clock()
        spans = [
            *self._closed,
            *(Span(lane, activity, start, now) for lane, (activity, start) in self._open.items()),
        ]
        self._closed, self._open = (
            [],
            {lane: (activity, now) for lane, (activity, _) in self._open.items()},
        )
        return spans
