"""Decides which remote worker samples which lease, and which workers are worth their price.

Workers pull work. Each holds a share of one batch that matches its measured speed, so that the
batch is finished by all of them at about the same time. One worker's go at a lease is an attempt.
A lease gets another attempt if its worker vanishes or takes far too long.

Like the buffer, this is a state machine with a clock: it has no threads and does no I/O.
"""

import heapq
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.remote.capacity import Demand, Machine, cheapest
from treadle.runtime.groups import TRAIN, Lease
from treadle.runtime.metrics.timeline import Timeline
from treadle.runtime.rollouts import EVAL_ROWS_AT_ONCE, Activity

# A new worker is on trial until it has sampled this many rows, or had weights for this many steps.
TRIAL_ROWS = 4
TRIAL_STEPS = 10
# The share of a moving average that is left after one more step.
DECAY = 0.8
# An attempt is overdue after this many times a row's usual time, and that many seconds at least.
OVERDUE_FACTOR = 4
MIN_OVERDUE_SECONDS = 5
SECONDS_AN_HOUR = 3600
# What the timeline shows for a worker that is not needed.
PARKED = "parked"


class Attempt(NamedTuple):
    """A lease that has been given to one worker."""

    lease: Lease
    assigned_at: float


class _QueueEntry(NamedTuple):
    """A lease's place in the queue. Those for the oldest weights come first, in the run's order."""

    version: int
    order: int
    lease_id: int


@dataclass(eq=False)
class WorkerState:
    """What the run knows of one worker. That is kept when the worker goes, in case it returns."""

    name: str
    price: float = 0.0  # an hour
    # It has joined, and has neither left nor fallen silent.
    is_present: bool = False
    # It is present and is given work. One that is present but not active is parked.
    is_active: bool = False
    can_fall_silent: bool = True
    # The version that it samples with, once it has any.
    version: int | None = None
    attempts: dict[int, Attempt] = field(default_factory=dict)  # by id

    active_since: float = 0.0
    last_heartbeat_at: float = 0.0
    # Its cost and its working time have been added up until then.
    accounted_until: float = 0.0

    # The training rows that it has finished, and the steps in which it had weights.
    rows: int = 0
    steps: int = 0
    spent: float = 0.0
    # A moving average of the seconds from a version's publication until this worker has it.
    delay: float = 0.0
    # Both of these decay with each step. Time counts also if its work came to nothing.
    recent_rows: float = 0.0
    recent_seconds: float = 0.0

    @property
    def speed(self) -> float:
        """Return how many usable rows a second it has delivered of late."""
        if not self.recent_seconds:
            return 0.0
        return self.recent_rows / self.recent_seconds

    @property
    def is_measured(self) -> bool:
        """Say whether its trial is over, so that it can be judged by its speed."""
        return self.rows >= TRIAL_ROWS or self.steps >= TRIAL_STEPS

    @property
    def can_sample(self) -> bool:
        """Say whether it is active and has weights."""
        return self.is_active and self.version is not None


class Dispatcher:
    """Queues leases, assigns them to workers, and parks the workers that are not needed."""

    def __init__(
        self,
        demand: Demand,
        *,
        timeout: float,
        headroom: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Take the seconds that a worker may be silent, and the share of speed to keep spare."""
        self._demand = demand
        self._timeout = timeout
        self._headroom = headroom
        self._clock = clock

        # All workers that have ever joined, by name.
        self.workers: dict[str, WorkerState] = {}
        self.timeline = Timeline()
        # How often a lease had to go out once more.
        self.repeated = 0

        # The leases that no worker has, by id, and a heap that orders them. The heap may also hold
        # entries of leases that have left the queue, which are dropped when they reach the top.
        self._queued: dict[int, Lease] = {}
        self._heap: list[_QueueEntry] = []
        # For each lease that is out, the oldest first: the ids of its attempts, with their workers.
        self._in_flight: dict[int, dict[int, WorkerState]] = {}
        # For some queued leases, the name of a worker that must not get it.
        self._excluded_worker: dict[int, str] = {}
        # They begin anywhere, so that a result for an earlier coordinator matches no attempt.
        self._attempt_ids = itertools.count(secrets.randbits(48))

        self._published_at: dict[int, float] = {}  # by version
        # A moving average of the seconds from a row's assignment to its result.
        self._usual_row_seconds = 0.0
        self._last_progress_at = clock()
        # Each worker's share of the work. It is emptied whenever it has to be worked out anew.
        self._shares: dict[WorkerState, float] = {}

    @property
    def present(self) -> list[WorkerState]:
        """Return the workers that are there, be they active or parked."""
        return [worker for worker in self.workers.values() if worker.is_present]

    @property
    def has_work_out(self) -> bool:
        """Say whether any worker holds a lease."""
        return bool(self._in_flight)

    # Leases

    def add(self, lease: Lease, *, exclude: str | None = None) -> None:
        """Queue a lease.

        The worker named in `exclude` does not get it, and so waits until another has taken it.
        That ends as soon as any worker leaves or is parked, because no other may be left.
        """
        if exclude:
            self._excluded_worker[lease.id] = exclude
        if not self._has_open_leases():
            self._last_progress_at = self._clock()
        self._queued[lease.id] = lease
        heapq.heappush(self._heap, _QueueEntry(lease.version, lease.order, lease.id))

    def assign(self, worker: WorkerState) -> None:
        """Give a worker leases until it holds its share of one batch.

        With more than that it would start on later batches, while this one waits for others.
        """
        self._account(worker)
        while worker.can_sample:
            lease = self._next_lease(worker)
            if lease is None or len(worker.attempts) >= self._quota(worker, lease):
                break
            if lease.id in self._queued:
                del self._queued[lease.id]
            else:
                self.repeated += 1
            attempt_id = next(self._attempt_ids)
            worker.attempts[attempt_id] = Attempt(lease, self._clock())
            self._in_flight.setdefault(lease.id, {})[attempt_id] = worker
        self._mark_timeline(worker)

    def complete(self, worker: WorkerState, attempt_id: int) -> Lease | None:
        """Note that a worker has sent a result, and return the lease that it is for.

        It returns None for a result that is late, is repeated, or is for another worker's attempt.
        """
        attempt = worker.attempts.get(attempt_id)
        if attempt is None:
            return None
        self.cancel(attempt.lease)
        now = self._clock()
        self._last_progress_at = now
        if attempt.lease.work.split == TRAIN:
            worker.rows += 1
            worker.recent_rows += 1
            self._usual_row_seconds = _moving_average(
                self._usual_row_seconds, now - attempt.assigned_at, weight=1 / self._demand.rows
            )
        return attempt.lease

    def cancel(self, lease: Lease) -> None:
        """Take a lease out of the queue, and away from all workers that have it."""
        self._excluded_worker.pop(lease.id, None)
        self._queued.pop(lease.id, None)
        for attempt_id, worker in self._in_flight.pop(lease.id, {}).items():
            self._account(worker)
            del worker.attempts[attempt_id]
            self._mark_timeline(worker)

    def _has_open_leases(self) -> bool:
        return bool(self._queued or self._in_flight)

    def _next_lease(self, worker: WorkerState) -> Lease | None:
        """Return the first queued lease if the worker's weights are new enough for it.

        Failing that, an idle worker may help with a lease that is overdue elsewhere.
        """
        assert worker.version is not None
        while self._heap and self._heap[0].lease_id not in self._queued:
            heapq.heappop(self._heap)

        if self._heap and self._heap[0].version <= worker.version:
            lease_id = self._heap[0].lease_id
            if self._excluded_worker.get(lease_id) == worker.name:
                return None
            return self._queued[lease_id]
        if worker.attempts:
            return None
        return self._overdue_lease(worker.version)

    def _overdue_lease(self, version: int) -> Lease | None:
        """Return the oldest lease whose attempts are all overdue, and that `version` may sample."""
        row_seconds = self._usual_row_seconds
        if not row_seconds:
            row_seconds = self._timeout
        cutoff = self._clock() - max(MIN_OVERDUE_SECONDS, OVERDUE_FACTOR * row_seconds)

        for holders in self._in_flight.values():
            attempts = [worker.attempts[attempt_id] for attempt_id, worker in holders.items()]
            first = attempts[0]
            if first.assigned_at > cutoff:
                # The leases after this one went out later still.
                return None
            all_are_overdue = all(attempt.assigned_at <= cutoff for attempt in attempts)
            if all_are_overdue and first.lease.version <= version:
                return first.lease
        return None

    def _quota(self, worker: WorkerState, lease: Lease) -> int:
        """Return how many leases of that kind the worker may hold at once."""
        if not self._shares:
            self._shares = self._shares_by_speed()
        batch_rows = self._demand.rows if lease.work.split == TRAIN else EVAL_ROWS_AT_ONCE
        return max(1, round(self._shares[worker] * batch_rows))

    def _shares_by_speed(self) -> dict[WorkerState, float]:
        """Divide the work by speed. A worker whose speed is not known yet is taken as average."""
        sampling = [worker for worker in self.present if worker.can_sample]
        known_speeds = {worker: worker.speed for worker in sampling if worker.speed}
        average_speed = 1.0
        if known_speeds:
            average_speed = sum(known_speeds.values()) / len(known_speeds)
        speeds = {worker: known_speeds.get(worker, average_speed) for worker in sampling}
        total = sum(speeds.values())
        return {worker: speed / total for worker, speed in speeds.items()}

    # Workers

    def join(self, name: str, price: float) -> WorkerState:
        """Add a worker, as an active one. One that returns keeps its record, but not its leases."""
        worker = self.workers.setdefault(name, WorkerState(name))
        self.leave(worker)
        worker.price = price
        worker.is_present = True
        worker.last_heartbeat_at = self._clock()
        self._set_active(worker, True)
        return worker

    def record_heartbeat(self, worker: WorkerState, version: int | None) -> None:
        """Note that a worker is alive, and the version that it samples with."""
        now = self._clock()
        worker.last_heartbeat_at = now
        if version == worker.version:
            return
        if version is None or worker.version is None:
            self._shares = {}
        elif version in self._published_at:
            published_at = self._published_at[version]
            # Time that it spent parked says nothing of how quickly it downloads.
            if published_at >= worker.active_since:
                worker.delay = _moving_average(worker.delay, now - published_at, weight=1 - DECAY)
        worker.version = version

    def leave(self, *workers: WorkerState) -> None:
        """Remove workers and queue their leases again. Parked workers may have to replace them."""
        were_needed = any(worker.is_active for worker in workers)
        for worker in workers:
            self._remove(worker)
        if were_needed:
            self._choose_active_workers()

    def expire(self) -> list[WorkerState]:
        """Remove the workers that have been silent for too long, and return them.

        If no result has come for as long, the active ones may be stuck, so nobody stays parked.
        """
        cutoff = self._clock() - self._timeout
        silent = [
            worker
            for worker in self.present
            if worker.can_fall_silent and worker.last_heartbeat_at < cutoff
        ]
        self.leave(*silent)
        if self._has_open_leases() and self._last_progress_at < cutoff:
            for worker in self.present:
                self._set_active(worker, True)
        return silent

    def _remove(self, worker: WorkerState) -> None:
        self._set_active(worker, False)
        self._account(worker)
        for attempt_id, attempt in worker.attempts.items():
            holders = self._in_flight[attempt.lease.id]
            del holders[attempt_id]
            if not holders:
                del self._in_flight[attempt.lease.id]
                self.add(attempt.lease)
                self.repeated += 1
        worker.attempts = {}
        worker.version = None
        worker.is_present = False
        self._mark_timeline(worker)

    # Steps, parking and cost

    def publish(self, version: int) -> None:
        """Note when a version is published, in order to measure how long workers take to get it."""
        if version <= max(self._published_at, default=-1):
            # The learner has gone back to a checkpoint.
            self._published_at = {}
        oldest_kept = version - 2 * (self._demand.staleness + 1)
        self._published_at = {
            earlier: at for earlier, at in self._published_at.items() if earlier >= oldest_kept
        }
        self._published_at[version] = self._clock()

    def end_step(self, learner_seconds: float) -> None:
        """Note how long the learner took, and decide anew which workers it needs."""
        previous_seconds = self._demand.learner_seconds
        if not previous_seconds:
            previous_seconds = learner_seconds
        average_seconds = DECAY * previous_seconds + (1 - DECAY) * learner_seconds
        self._demand = replace(self._demand, learner_seconds=average_seconds)

        for worker in self.present:
            self._account(worker)
            if worker.can_sample:
                worker.steps += 1
                worker.recent_rows *= DECAY
                worker.recent_seconds *= DECAY
        self._choose_active_workers()

    def _choose_active_workers(self) -> None:
        """Keep the cheapest workers that suffice. One that is free or on trial is never parked."""
        self._shares = {}
        if not self._demand.learner_seconds:
            # Before the first step, nobody knows how much sampling the learner needs.
            return
        machines = [
            Machine(worker.name, worker.speed, worker.price, worker.delay)
            for worker in self.present
            if worker.is_measured
        ]
        chosen = {machine.name for machine in cheapest(self._demand, machines, self._headroom)}
        for worker in self.present:
            may_be_parked = len(chosen) > 0 and worker.price > 0 and worker.is_measured
            self._set_active(worker, worker.name in chosen or not may_be_parked)

    def _set_active(self, worker: WorkerState, is_active: bool) -> None:
        if is_active == worker.is_active:
            return
        self._account(worker)
        worker.is_active = is_active
        worker.active_since = self._clock()
        self._shares = {}
        if not is_active:
            self._excluded_worker = {}

    def _account(self, worker: WorkerState) -> None:
        """Add the time since the last call to a worker's cost and working time.

        This is called before each change of its state. A parked worker is paid until it has
        finished what it holds.
        """
        now = self._clock()
        seconds = now - worker.accounted_until
        worker.accounted_until = now
        if worker.is_active or worker.attempts:
            worker.spent += worker.price * seconds / SECONDS_AN_HOUR
        if any(attempt.lease.work.split == TRAIN for attempt in worker.attempts.values()):
            worker.recent_seconds += seconds

    def _mark_timeline(self, worker: WorkerState) -> None:
        self.timeline.mark(f"remote {worker.name}", self._activity_of(worker))

    def _activity_of(self, worker: WorkerState) -> str | None:
        if not worker.is_present:
            return None
        if worker.attempts:
            return Activity.SAMPLE
        if not worker.is_active:
            return PARKED
        if worker.version != max(self._published_at, default=None):
            return Activity.WEIGHTS
        return Activity.WAIT


def _moving_average(average: float, sample: float, *, weight: float) -> float:
    """Return the average with one more sample. An average of 0 has had none yet."""
    if not average:
        return sample
    return average + weight * (sample - average)
