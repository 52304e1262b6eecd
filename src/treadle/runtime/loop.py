"""The one loop: lease, roll out, commit, take, update, publish."""

import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from treadle.errors import RunFailed
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import PROBE, Batch, Group, Metrics
from treadle.runtime.rollouts import Activity, RolloutManager
from treadle.runtime.timeline import LEARNER, Span, Timeline

PROBE_EVERY = 10  # steps
PATIENCE_SECONDS = (
    0.5  # of an idle device, before the learner starts on part of a batch, which shares less
)


class Learner(Protocol):
    """It may annotate the payloads that it is given."""

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Start on part of a step's batch, or on a probe. The weights stay as they are."""

    def update(self, groups: list[Group], step: int) -> Metrics:
        """Take the rest of the batch and change the weights. Raises RunFailed only while they are as they were."""

    def save(self, checkpoint: Path) -> None: ...

    def restore(self, checkpoint: Path | None) -> None:
        """Called before the first step, and after LearnerLost. Without a checkpoint the run starts afresh."""

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """What writes each of the run's result folders, by name, in order. One is `model`."""


@dataclass
class Loop:
    buffer: Buffer
    rollouts: RolloutManager
    learner: Learner
    publish: Callable[[int], Metrics]  # gives the workers the learner's weights, as that version
    shares_device: bool  # the worker and the learner are both in this process, and take turns
    probe_timeout: float | None  # None for a domain that has no probe
    probe_every: int = PROBE_EVERY
    publish_every: int = 1
    end_step: Callable[[float], Metrics] = (
        lambda seconds: {}
    )  # hears how long learning and publishing took
    worker_spans: Callable[[], list[Span]] = (
        list  # of those in other processes, since it was last asked
    )
    version: int = 0  # the number of updates so far
    updating: bool = (
        False  # true while the buffer, the learner and the version do not describe the same step
    )

    def __post_init__(self) -> None:
        self._seconds = dict.fromkeys(Activity, 0.0)
        self.timeline = Timeline()
        self._unpublished = 0  # updates
        self._started = 0  # groups of the batch that the learner has been given

    def begin(self) -> None:
        """At a version that workers know nothing of."""
        self._unpublished = self._started = 0
        self.publish(self.version)

    def catch_up(self) -> None:
        """Before rollouts that need this very version."""
        if self._unpublished:
            self.begin()

    def withdraw(self, workers: Set[str]) -> None:
        self.buffer.withdraw(workers, self._started)

    def step(self) -> tuple[Batch, Metrics]:
        """Sample a batch and learn from it. A batch without groups means that the source has run out,
        and is the caller's to settle.
        """
        self._seconds = dict.fromkeys(Activity, 0.0)
        # Lag hides a disagreement in ordinary groups.
        if self.probe_timeout and self.buffer.staleness and self.version % self.probe_every == 1:
            with self._timed(Activity.SAMPLE):
                self.catch_up()
                probe = self.rollouts.evaluate(PROBE, 1, self.version, self.probe_timeout)
            with self._learning():
                self.learner.accumulate(probe, self.version + 1)
        batch, rest = self._collect()
        if not batch.groups:
            return batch, {}
        lags = [self.version - group.oldest_version for group in batch.groups]
        metrics = self._update(rest) | {
            "staleness_max": max(lags),
            "staleness_mean": sum(lags) / len(lags),
        }
        return batch, metrics | {
            f"{activity}_seconds": seconds for activity, seconds in self._seconds.items()
        }

    def _collect(self) -> tuple[Batch, list[Group]]:
        """The next batch, and the part of it that the learner has not started on."""
        buffer, worker, last_busy = self.buffer, self.rollouts.worker, time.perf_counter()
        while True:
            self.rollouts.check_stop()
            with self._timed(
                Activity.SAMPLE, is_shown=False
            ):  # an instant, which would cut every span in two
                self.rollouts.hand_out(buffer, self.version, self._unpublished)
            batch = None if self.shares_device and worker.saturated else buffer.take(self.version)
            rest = sorted(buffer.batch.groups[self._started :], key=lambda group: group.lease.order)
            if batch:
                self._started = len(batch.groups)
                return batch, rest
            if rest and time.perf_counter() - last_busy > PATIENCE_SECONDS:
                self._started += len(rest)
                with self._learning():
                    self.learner.accumulate(rest, self.version + 1)
                last_busy = time.perf_counter()
            self.rollouts.on_progress(f"sampling {len(buffer.batch.groups)}/{buffer.batch_size}")
            with self._timed(activity := worker.activity):
                self.rollouts.poll()
            if self.shares_device and Activity.SAMPLE in (activity, worker.activity):
                last_busy = time.perf_counter()

    def _update(self, groups: list[Group]) -> Metrics:
        self.updating = True
        try:
            with self._learning():
                metrics = self.learner.update(groups, self.version + 1).metrics
        except RunFailed:
            self.updating = False
            raise
        waited, self._unpublished = (
            self._seconds[Activity.WEIGHTS],
            (self._unpublished + 1) % self.publish_every,
        )
        with self._timed(Activity.WEIGHTS):
            metrics |= {"weight_bytes": 0} if self._unpublished else self.publish(self.version + 1)
        self.buffer.settle()
        self.version, self._started, self.updating = self.version + 1, 0, False
        return metrics | self.end_step(
            self._seconds[Activity.LEARN] + self._seconds[Activity.WEIGHTS] - waited
        )

    def prepare_to_save(self) -> None:
        while not self.buffer.can_save(self.version):
            self.rollouts.on_progress("finishing the rollouts of older weights, for a checkpoint")
            self.rollouts.hand_out(self.buffer, self.version)
            self.rollouts.poll()

    @contextmanager
    def _learning(self) -> Iterator[None]:
        self.rollouts.on_progress("learning")
        with self._timed(Activity.LEARN):
            if self.shares_device:
                self.rollouts.worker.sleep()
            yield

    @contextmanager
    def _timed(self, activity: Activity, *, is_shown: bool = True) -> Iterator[None]:
        started = time.perf_counter()
        if is_shown:
            self.timeline.mark(LEARNER, activity)
        yield
        self._seconds[activity] += time.perf_counter() - started
