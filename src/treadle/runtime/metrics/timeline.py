"""What each process was doing, and when. The dashboard draws one lane for each process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

LEARNER = "learner"  # the lane of the loop itself; any other is a worker's

# These are the loop's activities between steps.
EVALUATE = "evaluate"
CHECKPOINT = "checkpoint"  # saving a checkpoint or the model
OTHER = "other"


class Span(NamedTuple):
    """A stretch of time in which one process did one thing."""

    lane: str
    activity: str
    start: float  # Unix time
    end: float


class _OpenSpan(NamedTuple):
    """An activity that has not ended."""

    activity: str
    start: float


class Timeline:
    """Collects the spans of lanes that each do one thing at a time. It is not thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._open: dict[str, _OpenSpan] = {}  # by lane
        self._closed: list[Span] = []

    def mark(self, lane: str, activity: str | None) -> None:
        """Note what a lane does from this moment on. None stands for a worker that has left."""
        current = self._open.get(lane)
        current_activity = current.activity if current else None
        if activity == current_activity:
            return
        now = self._clock()
        if current:
            self._closed.append(Span(lane, current.activity, current.start, now))
            del self._open[lane]
        if activity:
            self._open[lane] = _OpenSpan(activity, now)

    @contextmanager
    def during(self, lane: str, activity: str) -> Iterator[None]:
        """Note what a lane does in a block, after which it goes back to what it did before."""
        before = self._open.get(lane)
        self.mark(lane, activity)
        try:
            yield
        finally:
            self.mark(lane, before.activity if before else OTHER)

    def drain(self) -> list[Span]:
        """Return the spans since the last call. An activity that goes on is cut at this moment."""
        now = self._clock()
        spans = self._closed
        self._closed = []
        for lane, current in self._open.items():
            spans.append(Span(lane, current.activity, current.start, now))
            self._open[lane] = _OpenSpan(current.activity, now)
        return spans
