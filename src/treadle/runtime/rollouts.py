"""The sampling half of the loop: leases go from buffers to a worker, and groups come back."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from treadle.errors import LearnerLost, RunFailed
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import PROBE, STALE, Group, Lease
from treadle.runtime.source import RowSource

EVAL_ROWS_AT_ONCE = 128


class Activity(StrEnum):
    """Where time goes. Each has a metric, NAME_seconds."""

    SAMPLE = "sample"
    WEIGHTS = "weights"
    REWARD = "reward"
    LEARN = "learn"
    WAIT = "wait"


class Worker(Protocol):
    """One in this process, or a pool of them. Each lease that is started comes back from `poll` once."""

    def start(self, lease: Lease) -> None: ...

    def poll(self) -> list[Group]:
        """Work for a moment, and return the groups that ended."""

    def abort(self, lease: Lease, reason: str) -> None:
        """End it soon, as dropped, unless it has ended."""

    @property
    def activity(self) -> Activity:
        """What the next poll will spend its time on."""

    @property
    def saturated(self) -> bool:
        """It would be wasteful to interrupt it now for a learner on the same device."""

    def sleep(self) -> None:
        """Give memory back until the next poll."""


@dataclass
class RolloutManager:
    worker: Worker
    on_progress: Callable[[str], None]
    on_group: Callable[[Group], None]  # hears each as it ends, and raises if the run should stop
    check_stop: Callable[[], None] = lambda: (
        None
    )  # called between polls, where it is safe for it to raise
    check_learner: Callable[[], None] = lambda: None  # raises LearnerLost

    def __post_init__(self) -> None:
        self._open: dict[int, tuple[Lease, Buffer]] = {}
        self._arrived: list[Group] = []
        self._postponed: RunFailed | None = None

    def hand_out(self, buffer: Buffer, version: int, unpublished: int = 0) -> None:
        for lease, reason in buffer.recall(version):
            self.worker.abort(lease, reason)
        for lease in buffer.lease(version, unpublished):
            self._open[lease.id] = lease, buffer
            self.worker.start(lease)

    def poll(self) -> None:
        if failure := self._postponed:
            self._postponed = None
            raise failure
        self.check_learner()
        self._arrived += self.worker.poll()
        while self._arrived:
            group = self._arrived.pop(0)
            _, buffer = self._open.pop(group.lease.id, (None, None))
            if buffer and buffer.commit(group) and group.lease.work.split != PROBE:
                self.on_group(group)

    def poll_in_background(self) -> None:
        """While a learner elsewhere is at work. A reason to stop waits for the next `poll`, so that it can finish."""
        try:
            self.poll()
        except LearnerLost:
            raise
        except RunFailed as failure:
            self._postponed = failure

    def abandon(self) -> None:
        """Forget every open lease."""
        for lease, _ in self._open.values():
            self.worker.abort(lease, STALE)
        self._open = {}

    def evaluate(self, split: str, rows: int, version: int, timeout: float) -> list[Group]:
        """Roll out each row of a set once, with the newest weights. Dropped groups are returned too."""
        buffer = Buffer(RowSource(rows, split=split, epochs=1), EVAL_ROWS_AT_ONCE, timeout=timeout)
        groups: list[Group] = []
        while len(groups) < rows:
            self.check_stop()
            self.on_progress(f"evaluating {len(groups) + len(buffer.batch.ended)}/{rows}")
            self.hand_out(buffer, version)
            self.poll()
            if batch := buffer.take(version):
                groups += batch.ended
                buffer.settle()
        return sorted(groups, key=lambda group: group.lease.work.row)
