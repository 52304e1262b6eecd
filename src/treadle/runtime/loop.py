"""The training loop, which is the same for every domain and wherever its parts run.

    source -> lease -> worker -> group -> buffer -> batch -> learner
                         ^                                      |
                         +------------- new weights ------------+

The buffer decides how far sampling may run ahead of learning. Synchronous training is this same
loop with a staleness bound of 0.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from treadle.errors import RunFailed
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import PROBE, Batch, Codec, Group, Metrics, Update
from treadle.runtime.metrics.timeline import LEARNER, Span, Timeline
from treadle.runtime.rollouts import Activity, RolloutManager

# How long the learner's device may be idle before the learner starts on part of a batch. A part
# shares fewer prefixes than the whole would, so starting early is not free.
PATIENCE_SECONDS = 0.5


class Learner(Protocol):
    """Turns a batch of groups into the next version of the weights."""

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Start on part of a step's batch, or check a probe. The weights stay as they are."""

    def update(self, groups: list[Group], step: int) -> Update:
        """Learn from the rest of the batch, and change the weights.

        It raises RunFailed only while the weights are still as they were.
        """

    def save(self, checkpoint: Path) -> None:
        """Write the weights and the optimiser's state into a checkpoint's folder."""

    def restore(self, checkpoint: Path | None) -> None:
        """Go back to a checkpoint, or to the start if there is none.

        This is called before the first step, and after LearnerLost.
        """

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return what writes each of the run's result folders, in order. One is named `model`."""


class LocalLearner(Learner, Protocol):
    """A learner whose weights are in this process. It is the whole learner, or one of its ranks."""

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Return the trainable tensors by name. With several ranks, each is this rank's shard."""


@runtime_checkable
class SharingLearner(Protocol):
    """A learner whose own tensors a worker in the same process can sample with."""

    def sampling_weights(self) -> Mapping[str, torch.Tensor]:
        """Return the trainable tensors in the sampler's dtype. The next update changes them."""


class Placement(Protocol):
    """What the loop has to know of where the workers and the learner run.

    Weights travel differently in one process, on Ray and over HTTP. The defaults below are those
    of a placement without other processes.
    """

    # True if the worker and the learner are both in this process, and take turns on one device.
    shares_device: bool

    def publish(self, learner: Any, version: int) -> Metrics:
        """Make the learner's present weights available to the workers, as that version."""

    def end_step(self, learner_seconds: float) -> Metrics:
        """Note how long learning and publishing took, and return the workers' metrics."""
        return {}

    def barred_workers(self) -> Set[str]:
        """Return the names of the remote workers whose groups must not be trained on."""
        return frozenset()

    def worker_spans(self) -> list[Span]:
        """Return what workers in other processes have done since this was last called."""
        return []


class Probe(NamedTuple):
    """When to check that sampler and learner agree, with a few tokens from the newest weights.

    With staleness, ordinary groups come from older weights, so they cannot show that.
    """

    every: int  # steps
    timeout: float  # seconds


class Loop:
    """Runs one training step at a time: collect a batch, update the weights, and publish them."""

    def __init__(
        self,
        buffer: Buffer,
        rollouts: RolloutManager,
        learner: Learner,
        placement: Placement,
        *,
        publish_every: int = 1,
        probe: Probe | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.buffer = buffer
        self.rollouts = rollouts
        self.learner = learner
        self.placement = placement
        self._publish_every = publish_every
        self._probe = probe
        self._clock = clock

        # The number of updates so far. The learner's weights are this version.
        self.version = 0
        # True while the buffer, the learner and the version do not describe the same step.
        self.is_updating = False
        self.timeline = Timeline()
        self._seconds = dict.fromkeys(Activity, 0.0)
        self._unpublished_updates = 0
        # How many of the batch's groups the learner has been given already.
        self._groups_started = 0

    def step(self) -> tuple[Batch, Metrics]:
        """Sample a batch, learn from it, and give the workers the new weights.

        A batch without groups means that the source has run out. The caller must then call
        `buffer.settle`.
        """
        self._seconds = dict.fromkeys(Activity, 0.0)
        self._probe_if_due()

        batch = self._collect_batch()
        if not batch.groups:
            return batch, {}
        lags = [self.version - group.oldest_version for group in batch.groups]

        metrics = self._update_weights(batch)
        learned_at = self._clock()
        metrics |= self._publish_if_due(self.version + 1)
        learner_seconds = self._seconds[Activity.LEARN] + self._clock() - learned_at

        self.buffer.settle()
        self.version += 1
        self._groups_started = 0
        self.is_updating = False

        metrics |= self.placement.end_step(learner_seconds)
        metrics["staleness_max"] = max(lags)
        metrics["staleness_mean"] = fmean(lags)
        for activity, seconds in self._seconds.items():
            metrics[f"{activity}_seconds"] = seconds
        return batch, metrics

    def _collect_batch(self) -> Batch:
        """Hand out leases and take in their groups, until the buffer has a full batch."""
        worker = self.rollouts.worker
        device_busy_at = self._clock()
        while True:
            self.rollouts.check_stop()
            self.buffer.withdraw(self.placement.barred_workers(), self._groups_started)
            # Handing out is too short to show on the timeline.
            with self._timed(Activity.SAMPLE, on_timeline=False):
                self.rollouts.hand_out(self.buffer, self.version, self._unpublished_updates)

            # On a shared device, sampling goes on for as long as it makes good use of the device.
            keeps_sampling = self.placement.shares_device and worker.saturated
            if not keeps_sampling:
                batch = self.buffer.take(self.version)
                if batch is not None:
                    return batch

            if self._groups_not_started() and self._clock() - device_busy_at > PATIENCE_SECONDS:
                self._start_learning_early()
                device_busy_at = self._clock()

            groups_ready = len(self.buffer.batch.groups)
            self.rollouts.on_progress(f"sampling {groups_ready}/{self.buffer.batch_size}")
            activity = worker.activity
            with self._timed(activity):
                self.rollouts.poll()
            if self.placement.shares_device and Activity.SAMPLE in (activity, worker.activity):
                device_busy_at = self._clock()

    def _update_weights(self, batch: Batch) -> Metrics:
        """Let the learner take its step, and keep what it worked out about each group."""
        self.is_updating = True
        try:
            with self._learning():
                update = self.learner.update(self._groups_not_started(), self.version + 1)
        except RunFailed:
            self.is_updating = False
            raise
        for group in batch.groups:
            if group.lease.id in update.annotations:
                update.annotations[group.lease.id].write_into(group.payload)
        return dict(update.metrics)

    def _publish_if_due(self, version: int) -> Metrics:
        """Publish every version, or only some where the workers' links are slow."""
        self._unpublished_updates += 1
        if self._unpublished_updates < self._publish_every:
            return {"weight_bytes": 0}
        with self._timed(Activity.WEIGHTS):
            return self._publish(version)

    def _publish(self, version: int) -> Metrics:
        """Close the cycle: from here on, the workers sample with the learner's weights."""
        metrics = self.placement.publish(self.learner, version)
        self.rollouts.worker.refresh_weights()
        self._unpublished_updates = 0
        return metrics

    def restore(
        self, version: int, buffer_state: dict[str, Any], codec: Codec, checkpoint: Path | None
    ) -> None:
        """Put the buffer and the learner back to a checkpoint, or to the start if there is none."""
        self.rollouts.abandon()
        self.buffer.restore(buffer_state, version, codec)
        self.learner.restore(checkpoint)
        self.version = version
        self.is_updating = False

    def begin(self) -> None:
        """Give the workers the weights that the run starts or resumes with."""
        self._groups_started = 0
        self._publish(self.version)

    def publish_pending(self) -> None:
        """Publish an update that `publish_every` has held back, for rollouts that need it."""
        if self._unpublished_updates:
            self._publish(self.version)

    def prepare_to_save(self) -> None:
        """Finish the rollouts that a checkpoint could neither hold nor repeat."""
        while not self.buffer.can_save(self.version):
            self.rollouts.on_progress("finishing the rollouts of older weights, for a checkpoint")
            self.rollouts.hand_out(self.buffer, self.version)
            self.rollouts.poll()

    def _groups_not_started(self) -> list[Group]:
        """Return the batch's groups that the learner has not seen, in the order of the run."""
        groups = self.buffer.batch.groups[self._groups_started :]
        return sorted(groups, key=lambda group: group.lease.order)

    def _start_learning_early(self) -> None:
        """Give an idle learner the groups that are ready, while slow ones are still out."""
        groups = self._groups_not_started()
        self._groups_started += len(groups)
        with self._learning():
            self.learner.accumulate(groups, self.version + 1)

    def _probe_if_due(self) -> None:
        """Sample a few tokens with the newest weights, for the learner to compare with its own."""
        if self._probe is None or self.buffer.staleness == 0:
            return
        # The first probe follows the first update, so that a fault in publishing shows early.
        if self.version % self._probe.every != 1:
            return
        with self._timed(Activity.SAMPLE):
            self.publish_pending()
            groups = self.rollouts.evaluate(PROBE, 1, self.version, self._probe.timeout)
        with self._learning():
            self.learner.accumulate(groups, self.version + 1)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """Time the learner's work, and give it the memory of a worker on the same device."""
        self.rollouts.on_progress("learning")
        with self._timed(Activity.LEARN):
            if self.placement.shares_device:
                self.rollouts.worker.sleep()
            yield

    @contextmanager
    def _timed(self, activity: Activity, *, on_timeline: bool = True) -> Iterator[None]:
        started = self._clock()
        if on_timeline:
            self.timeline.mark(LEARNER, activity)
        yield
        self._seconds[activity] += self._clock() - started
