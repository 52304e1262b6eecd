"""The driver's side of sampling on Ray: many processes, which the loop uses as one `Worker`."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import ray

from treadle.cluster.actor import RayActor, describe_shortage, wait_for_any
from treadle.cluster.resources import ResourceSpec
from treadle.cluster.settings import ScaleSettings
from treadle.cluster.weights import WeightOffer
from treadle.cluster.worker_process import BuildWorker, PollRequest, PollResult, WorkerProcess
from treadle.errors import ProcessLost, RunFailed, UserError
from treadle.runtime.groups import LOST, Group, Lease
from treadle.runtime.metrics.timeline import Timeline
from treadle.runtime.rollouts import Activity

# How long the pool's `poll` waits for a result.
WAIT_SECONDS = 0.02
# A worker's poll may download a whole model, so it gets this many times the limit on silence.
POLL_TIMEOUT_FACTOR = 10
# The run gives up after this many failed starts in a row, for each worker that it needs.
MAX_FAILED_STARTS = 5
# A warning names this many of a lost worker's rows.
MAX_NAMED_ROWS = 5


@dataclass(eq=False)
class _WorkerHandle:
    """What the driver knows of one worker process."""

    actor: RayActor
    # Its name in the timeline, which a replacement takes over.
    name: str
    # True once it has loaded the policy.
    is_ready: bool = False
    # The leases that it holds, by id.
    leases: dict[int, Lease] = field(default_factory=dict)
    # What it will be told in its next poll.
    next_request: PollRequest = field(default_factory=PollRequest)
    last_offer: WeightOffer | None = None
    activity: Activity = Activity.WAIT


class WorkerPool:
    """Spreads leases over worker processes, collects their groups, and replaces those that die.

    It asks the cluster for as many workers as it may have, and uses those that find room. So the
    pool grows and shrinks with the cluster.
    """

    # The workers have devices of their own, so the learner never has to wait for one.
    saturated = False

    def __init__(
        self,
        build: BuildWorker,
        resources: ResourceSpec,
        settings: ScaleSettings,
        warn: Callable[[str], None],
        *,
        sticky: bool,
    ) -> None:
        """Take what builds a worker, and what each worker needs of the cluster.

        If `sticky`, a row goes to the same worker for as long as the pool stays as it is.
        Otherwise it goes to the least busy one.
        """
        self._build = ray.put(build)
        self._resources = resources
        self._limits = settings.cluster
        self._min_workers, self._max_workers = settings.worker_range
        self._warn = warn
        self._sticky = sticky

        self._workers: list[_WorkerHandle] = []
        # The leases that wait until some worker is ready, by id.
        self._queued: dict[int, Lease] = {}
        self._ended: list[Group] = []
        self._offer: WeightOffer | None = None

        self._is_open = False
        self._failed_starts = 0
        self._next_start_at = 0.0
        # Since when the cluster has had no room for enough workers.
        self._short_of_room_since: float | None = None

        # What the latest worker reported when it had loaded the policy.
        self.info: Any = None
        self.timeline = Timeline()

    @property
    def size(self) -> int:
        """Return how many workers are ready."""
        return len(self._ready_workers())

    def open(self) -> None:
        """Wait until the least number of workers is ready."""
        while self.size < self._min_workers:
            self.poll()
        self._is_open = True

    def start(self, lease: Lease) -> None:
        """Queue a lease. The next `poll` gives it to a worker."""
        self._queued[lease.id] = lease

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease that is still queued, or tell the worker that holds it to end it."""
        if lease.id in self._queued:
            del self._queued[lease.id]
            self._ended.append(Group(lease, lease.version, dropped=reason))
        for worker in self._workers:
            if lease.id in worker.leases:
                worker.next_request.aborts.append((lease, reason))

    def set_offer(self, offer: WeightOffer) -> None:
        """Name the newest versions. Each worker fetches them before it samples any further."""
        self._offer = offer

    def refresh_weights(self) -> None:
        """Do nothing, because each worker's process refreshes its own when it gets the offer."""

    def poll(self) -> list[Group]:
        """Keep every worker busy, wait for a moment, and return the groups that have ended."""
        self._request_missing_workers()
        self._check_room()
        self._assign_queued_leases()
        self._send_polls()

        seconds = 0 if self._ended else WAIT_SECONDS
        wait_for_any([worker.actor for worker in self._workers], seconds)
        for worker in list(self._workers):
            try:
                if worker.is_ready:
                    self._collect_groups(worker)
                else:
                    self._continue_starting(worker)
            except ProcessLost as loss:
                self._handle_loss(worker, loss)

        # Those that have just answered should not be idle until the loop polls again.
        self._send_polls()
        self._mark_timeline()
        ended = self._ended
        self._ended = []
        return ended

    @property
    def activity(self) -> Activity:
        """Return what the busy workers do. If they differ, the first in `Activity` counts."""
        activities = {worker.activity for worker in self._workers if worker.leases}
        for activity in Activity:
            if activity in activities:
                return activity
        return Activity.WAIT

    def sleep(self) -> None:
        """Do nothing, because nothing else waits for a worker's memory."""

    def make_room(self) -> None:
        """Free resources for a learner that has to start again.

        The workers that are not ready go first. If all are ready, the newest one goes.
        """
        expendable = [worker for worker in self._workers if not worker.is_ready]
        if not expendable:
            expendable = self._workers[-1:]
        for worker in expendable:
            self._remove(worker)
        self._short_of_room_since = None

    def close(self) -> None:
        """End all workers."""
        for worker in self._workers:
            worker.actor.kill()

    # Leases go out, and groups come back.

    def _ready_workers(self) -> list[_WorkerHandle]:
        return [worker for worker in self._workers if worker.is_ready]

    def _assign_queued_leases(self) -> None:
        ready = self._ready_workers()
        if not ready:
            return
        for lease in self._queued.values():
            if self._sticky:
                worker = ready[lease.work.row % len(ready)]
            else:
                worker = min(ready, key=lambda candidate: len(candidate.leases))
            worker.leases[lease.id] = lease
            worker.next_request.starts.append(lease)
        self._queued = {}

    def _send_polls(self) -> None:
        """Poll each worker that has work, unless its last poll is still running."""
        for worker in self._workers:
            if not worker.leases or worker.actor.is_busy:
                continue
            request = worker.next_request
            worker.next_request = PollRequest()
            if worker.last_offer is not self._offer:
                request.offer = self._offer
                worker.last_offer = self._offer

            if request.offer is not None:
                worker.activity = Activity.WEIGHTS
            elif request.starts:
                worker.activity = Activity.SAMPLE
            worker.actor.send("poll", request, timeout=POLL_TIMEOUT_FACTOR * self._limits.timeout)

    def _collect_groups(self, worker: _WorkerHandle) -> None:
        if not worker.actor.has_result():
            return
        result: PollResult = worker.actor.result()
        worker.activity = result.activity
        for group in result.groups:
            del worker.leases[group.lease.id]
        self._ended += result.groups

    def _mark_timeline(self) -> None:
        for worker in self._ready_workers():
            activity = worker.activity if worker.leases else Activity.WAIT
            self.timeline.mark(worker.name, activity)

    # Workers come and go.

    @property
    def _workers_needed(self) -> int:
        """Return how many workers the run cannot do without. Once it has begun, one will do."""
        if self._is_open:
            return 1
        return self._min_workers

    def _request_missing_workers(self) -> None:
        if time.monotonic() < self._next_start_at:
            return
        while len(self._workers) < self._max_workers:
            actor = RayActor(self._resources, self._limits.timeout)
            self._workers.append(_WorkerHandle(actor, self._unused_name()))

    def _unused_name(self) -> str:
        names = {worker.name for worker in self._workers}
        number = 1
        while f"worker {number}" in names:
            number += 1
        return f"worker {number}"

    def _check_room(self) -> None:
        """Give up if the cluster has had no room for the workers that are needed for too long."""
        placed = len([worker for worker in self._workers if worker.actor.is_placed])
        is_backing_off = len(self._workers) < self._max_workers
        if placed >= self._workers_needed or is_backing_off:
            self._short_of_room_since = None
            return
        if self._short_of_room_since is None:
            self._short_of_room_since = time.monotonic()
            return

        timeout = self._limits.start_timeout
        if time.monotonic() - self._short_of_room_since > timeout:
            message = describe_shortage(
                self._resources, placed=placed, needed=self._workers_needed, seconds=timeout
            )
            if self._is_open:
                raise RunFailed(message)
            # There never was room, so the settings ask for too much.
            raise UserError(message)

    def _continue_starting(self, worker: _WorkerHandle) -> None:
        """Have a new process load the policy once it has found room, and see whether it has."""
        actor = worker.actor
        limits = self._limits
        if not actor.has_result():
            if actor.is_placed and not actor.is_busy:
                arguments = (self._build, limits.timeout)
                actor.build(WorkerProcess, *arguments, timeout=limits.learner_timeout)
            return

        try:
            self.info = actor.result()
        except UserError as error:
            if not self._is_open:
                raise
            # Other workers did start with the same settings, so the fault is this node's.
            raise ProcessLost(str(error)) from None
        worker.is_ready = True
        self._failed_starts = 0

    def _handle_loss(self, worker: _WorkerHandle, loss: ProcessLost) -> None:
        """Remove a worker that has died. A later `poll` asks the cluster for another."""
        self._remove(worker)
        warning = f"A {worker.actor} was lost: {str(loss).rstrip('.')}."
        if worker.leases:
            warning += f" Its work goes out again: {_name_rows(worker.leases.values())}."
        self._warn(warning)
        if not worker.is_ready:
            self._back_off(loss)

    def _back_off(self, loss: ProcessLost) -> None:
        """Wait longer after each failed start, and give up if no worker ever starts."""
        self._failed_starts += 1
        pause = min(self._failed_starts**2, self._limits.start_timeout / 2)
        self._next_start_at = time.monotonic() + pause

        has_failed_often = self._failed_starts >= MAX_FAILED_STARTS * self._min_workers
        if has_failed_often and self.size < self._workers_needed:
            raise RunFailed(
                f"Stopped, because {self._failed_starts} workers in a row did not start: {loss}\n"
                f"{loss.traceback}"
            )

    def _remove(self, worker: _WorkerHandle) -> None:
        """End a worker, and report its leases as lost, so that the buffer leases them again."""
        self._workers.remove(worker)
        self.timeline.mark(worker.name, None)
        worker.actor.kill()
        for lease in worker.leases.values():
            self._ended.append(Group(lease, lease.version, dropped=LOST))


def _name_rows(leases: Collection[Lease]) -> str:
    rows = [str(lease.work) for lease in leases]
    text = ", ".join(rows[:MAX_NAMED_ROWS])
    if len(rows) > MAX_NAMED_ROWS:
        text += f" and {len(rows) - MAX_NAMED_ROWS} more"
    return text
