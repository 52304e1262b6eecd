"""The sampling half of the loop: leases go from a buffer to a worker, and groups come back."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Any, Protocol

from treadle.errors import LearnerLost, RunFailed
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import PROBE, STALE, Group, Lease, Work
from treadle.runtime.source import RowSource

EVAL_ROWS_AT_ONCE = 128


class Activity(StrEnum):
    """Where a step's time goes. Each has a metric, NAME_seconds."""

    SAMPLE = "sample"
    WEIGHTS = "weights"
    REWARD = "reward"
    LEARN = "learn"
    WAIT = "wait"


class Worker(Protocol):
    """Turns leases into groups. It may be one worker in this process, or a pool of them.

    It holds many leases at once, and each that is started comes back from `poll` exactly once.
    """

    def start(self, lease: Lease) -> None:
        """Begin to roll out a lease, without waiting for it."""

    def poll(self) -> list[Group]:
        """Work for a moment, and return the groups that have ended."""

    def refresh_weights(self) -> None:
        """Sample with the newest published weights from now on, also in unfinished episodes."""

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease soon, as dropped for that reason, unless it has ended already."""

    @property
    def activity(self) -> Activity:
        """Say what the next poll will spend its time on."""

    @property
    def saturated(self) -> bool:
        """Say whether it has so much to sample that a learner should not take its device now."""

    def sleep(self) -> None:
        """Give back the memory that the next poll can rebuild."""


class WorkerWrapper:
    """The base of a worker that stands around another, and changes its leases or its groups.

    A subclass supplies `start`, `poll` and `abort`. All else is passed on to the inner worker.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def refresh_weights(self) -> None:
        """Let the inner worker load the newest weights."""
        self._worker.refresh_weights()

    @property
    def activity(self) -> Activity:
        """Say what the inner worker's next poll will spend its time on."""
        return self._worker.activity

    @property
    def saturated(self) -> bool:
        """Say whether the inner worker has much to sample."""
        return self._worker.saturated

    def sleep(self) -> None:
        """Let the inner worker give back its memory."""
        self._worker.sleep()


def _do_nothing(*arguments: object) -> None:
    return None


class RolloutManager:
    """Gives a buffer's leases to a worker, and commits each group to the buffer that leased it.

    Training and evaluation have separate buffers, and share the one worker.
    """

    def __init__(
        self,
        worker: Worker,
        *,
        example_of: Callable[[Work], Any] = _do_nothing,
        on_progress: Callable[[str], None] = _do_nothing,
        on_group: Callable[[Group], None] = _do_nothing,
        check_stop: Callable[[], None] = _do_nothing,
        check_learner: Callable[[], None] = _do_nothing,
    ) -> None:
        """Take the worker, and the functions to call as its work goes on.

        `example_of` gives the example that a lease carries to the worker. `on_group` sees each
        group as it ends, and raises if the run should stop. `check_stop` is called between polls,
        where it is safe to raise. `check_learner` raises LearnerLost if a learner elsewhere died.
        """
        self.worker = worker
        self.on_progress = on_progress
        self.check_stop = check_stop
        self._example_of = example_of
        self._on_group = on_group
        self._check_learner = check_learner
        # The leases that the worker holds, by id, each with the buffer that granted it.
        self._open: dict[int, tuple[Lease, Buffer]] = {}
        # Groups wait here, so that none is lost if `on_group` raises for an earlier one.
        self._arrived: deque[Group] = deque()
        self._postponed_failure: RunFailed | None = None

    def hand_out(self, buffer: Buffer, version: int, unpublished: int = 0) -> None:
        """Abort the leases that have become useless, and start all that the buffer has room for."""
        for lease, reason in buffer.recall(version):
            self.worker.abort(lease, reason)
        for lease in buffer.lease(version, unpublished):
            self._open[lease.id] = (lease, buffer)
            self.worker.start(replace(lease, example=self._example_of(lease.work)))

    def poll(self) -> None:
        """Let the worker work for a moment, and commit the groups that it has finished."""
        if self._postponed_failure is not None:
            failure = self._postponed_failure
            self._postponed_failure = None
            raise failure
        self._check_learner()
        self._arrived.extend(self.worker.poll())
        while self._arrived:
            self._commit(self._arrived.popleft())

    def _commit(self, group: Group) -> None:
        if group.lease.id not in self._open:
            return  # it was abandoned
        _, buffer = self._open.pop(group.lease.id)
        # These were for this one rollout. If the work is leased again, it gets new ones.
        group.lease = replace(group.lease, example=None, note=None)
        has_ended = buffer.commit(group)
        if has_ended and group.lease.work.split != PROBE:
            self._on_group(group)

    def poll_in_background(self) -> None:
        """Keep the worker going while a learner in another process is at work.

        A reason to stop the run waits for the next `poll`, so that the learner can finish.
        """
        try:
            self.poll()
        except LearnerLost:
            raise
        except RunFailed as failure:
            self._postponed_failure = failure

    def abandon(self) -> None:
        """Abort and forget every open lease, before the run goes back to a checkpoint."""
        for lease, _ in self._open.values():
            self.worker.abort(lease, STALE)
        self._open = {}

    def evaluate(self, split: str, rows: int, version: int, timeout: float) -> list[Group]:
        """Roll out each row of a set once, and return the groups in order, dropped ones too."""
        source = RowSource(rows, split=split, epochs=1)
        buffer = Buffer(source, EVAL_ROWS_AT_ONCE, timeout=timeout)
        groups: list[Group] = []
        while len(groups) < rows:
            self.check_stop()
            self.on_progress(f"evaluating {len(groups) + len(buffer.batch.ended)}/{rows}")
            self.hand_out(buffer, version)
            self.poll()
            batch = buffer.take(version)
            if batch is not None:
                groups += batch.ended
                buffer.settle()
        return sorted(groups, key=lambda group: group.lease.work.row)
