"""The one loop: lease, roll out, commit, take, update, publish."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from treadle.errors import RunFailed
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Batch, Group, Lease, Metrics
from treadle.runtime.source import RowSource
from treadle.runtime.weights import Weights

EVAL_ROWS_AT_ONCE = 128


class Worker(Protocol):
    def start(self, lease: Lease) -> None:
        """Begin a rollout with the newest weights."""

    def poll(self) -> list[Group]:
        """Work for a moment, and return the groups that ended."""

    def abort(self, lease: Lease) -> None: ...

    def sleep(self) -> None:
        """Give memory back until the next rollout."""


class Learner(Protocol):
    def update(self, groups: list[Group], step: int) -> Metrics:
        """Raises RunFailed only while the weights are still as they were."""

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The trainable tensors, by name."""

    def save(self, checkpoint: Path) -> None: ...

    def restore(self, checkpoint: Path) -> None: ...

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """What writes each of the run's result folders, by name, in order. One is `model`."""


@dataclass
class Rollouts:
    """Keeps a worker busy on a buffer's leases."""

    worker: Worker
    on_progress: Callable[[str], None]
    check_stop: Callable[[], None] = lambda: None  # called between polls, where it is safe for it to raise

    def collect(self, buffer: Buffer, version: int, describe: Callable[[int], str]) -> Batch:
        while (batch := buffer.take(version)) is None:
            self.check_stop()
            self.on_progress(describe(buffer.ready))
            for lease in buffer.lease(version):
                self.worker.start(lease)
            for group in self.worker.poll():
                buffer.commit(group)
            for lease in buffer.expire():
                self.worker.abort(lease)
        return batch

    def evaluate(self, split: str, rows: int, version: int, timeout: float) -> list[Group]:
        """Roll out each row of an evaluation set once. Dropped groups are returned too."""
        buffer = Buffer(RowSource(rows, split=split, epochs=1), EVAL_ROWS_AT_ONCE, timeout=timeout)
        groups: list[Group] = []
        while len(groups) < rows:
            groups.extend(self.collect(buffer, version, lambda n: f"evaluating {len(groups) + n}/{rows}").ended)
        self.worker.sleep()  # a warm cache would change the rounding, and so the run, by when it evaluates
        return sorted(groups, key=lambda group: group.lease.work.row)


@dataclass
class Loop:
    buffer: Buffer
    rollouts: Rollouts
    learner: Learner
    weights: Weights
    version: int = 0  # the number of updates so far
    updating: bool = False  # true while the buffer, the learner and the version do not describe the same step

    def publish(self) -> None:
        self.weights.publish(self.version, self.learner.tensors())

    def step(self) -> tuple[Batch, Metrics]:
        """Sample a batch and learn from it. A batch without groups means that the source has run out,
        and is the caller's to settle.
        """
        started = time.perf_counter()
        batch = self.rollouts.collect(self.buffer, self.version, lambda n: f"sampling {n}/{self.buffer.batch_size}")
        if not batch.groups:
            return batch, {}
        sampled = time.perf_counter()
        staleness = max(self.version - group.oldest_version for group in batch.groups)
        self.updating = True
        self.rollouts.on_progress("learning")
        self.rollouts.worker.sleep()
        try:
            metrics = self.learner.update(batch.groups, self.version + 1)
        except RunFailed:
            self.updating = False
            raise
        self.buffer.settle()
        self.version += 1
        self.publish()
        self.updating = False
        seconds = {"sample_seconds": sampled - started, "learn_seconds": time.perf_counter() - sampled}
        return batch, metrics | seconds | {"staleness_max": staleness}
