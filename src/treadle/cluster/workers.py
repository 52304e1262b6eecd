"""Many worker processes as one `Worker`. It asks for as many as it may have, and uses those that find room."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from treadle.cluster.actor import Actor, no_room, wait_for_any
from treadle.cluster.resources import ResourceSpec
from treadle.cluster.settings import ScaleSettings
from treadle.cluster.weights import Offer
from treadle.cluster.worker_process import BuildWorker, Orders, WorkerProcess
from treadle.errors import Lost, RunFailed, UserError
from treadle.runtime.groups import LOST, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.runtime.timeline import Timeline

POLL_SECONDS = 0.02
TURN_TIMEOUTS = (
    10  # a turn may download a whole model, so it gets this many times the limit on silence
)
FAILED_STARTS = 5  # for each worker, in a row, before the run gives up
NAMED_ROWS = 5


@dataclass(eq=False)
class _Member:
    actor: Actor
    lane: str  # in the timeline. A replacement takes it over
    is_ready: bool = False
    leases: dict[int, Lease] = field(default_factory=dict)
    orders: Orders = field(default_factory=Orders)
    offer: Offer | None = None  # the last that it was sent
    activity: Activity = Activity.WAIT


class WorkerPool:
    saturated = False  # it has devices of its own

    def __init__(
        self,
        build: BuildWorker,
        role: ResourceSpec,
        settings: ScaleSettings,
        warn: Callable[[str], None],
        *,
        sticky: bool,
    ) -> None:
        """If `sticky`, a row goes to the same worker as long as the pool stays as it is, and else to the least busy."""
        self._sticky = sticky
        self._build, self._role, self._limits, self._warn = (
            ray.put(build),
            role,
            settings.cluster,
            warn,
        )
        self._least, self._most = settings.worker_range
        self._members: list[_Member] = []
        self._queued: dict[int, Lease] = {}  # until a worker is ready
        self._ended: list[Group] = []
        self._short_since: float | None = None  # of having no room for enough workers
        self._failed_starts, self._next_start, self._has_started = 0, 0.0, False
        self.offer: Offer | None = None
        self.info: Any = None
        self.timeline = Timeline()

    @property
    def size(self) -> int:
        return sum(member.is_ready for member in self._members)

    @property
    def _needed(self) -> int:
        return 1 if self._has_started else self._least

    def open(self) -> None:
        """Wait for the least number of workers."""
        while self.size < self._least:
            self.poll()
        self._has_started = True

    def start(self, lease: Lease) -> None:
        self._queued[lease.id] = lease

    def set_offer(self, offer: Offer) -> None:
        """Name the newest versions. Each worker fetches them before it samples any further."""
        self.offer = offer

    def refresh_weights(self) -> None:
        """Do nothing, because each worker's process refreshes its own when it gets the offer."""

    def abort(self, lease: Lease, reason: str) -> None:
        if self._queued.pop(lease.id, None):
            self._ended.append(Group(lease, lease.version, dropped=reason))
        for member in self._members:
            if lease.id in member.leases:
                member.orders.aborts.append((lease, reason))

    def poll(self) -> list[Group]:
        self._recruit()
        ready = [member for member in self._members if member.is_ready]
        while ready and self._queued:
            lease = self._queued.pop(next(iter(self._queued)))
            member = (
                ready[lease.work.row % len(ready)]
                if self._sticky
                else min(ready, key=lambda m: len(m.leases))
            )
            member.leases[lease.id] = lease
            member.orders.starts.append(lease)
        self._send_orders()
        wait_for_any([member.actor for member in self._members], 0 if self._ended else POLL_SECONDS)
        for member in list(self._members):
            try:
                self._hear(member)
            except Lost as loss:
                self._lose(member, loss)
        self._send_orders()
        for member in self._members:
            if member.is_ready:
                self.timeline.mark(member.lane, member.activity if member.leases else Activity.WAIT)
        ended, self._ended = self._ended, []
        return ended

    def _send_orders(self) -> None:
        for member in self._members:
            if member.leases and not member.actor.call:
                orders, member.orders = member.orders, Orders()
                if member.offer is not self.offer:
                    orders.offer = member.offer = self.offer
                if orders.offer or orders.starts:
                    member.activity = Activity.WEIGHTS if orders.offer else Activity.SAMPLE
                member.actor.send("turn", orders, limit=TURN_TIMEOUTS * self._limits.timeout)

    def _hear(self, member: _Member) -> None:
        actor, limits = member.actor, self._limits
        if not actor.has_result():
            if actor.place and not (actor.call or member.is_ready):
                actor.send(
                    "build",
                    WorkerProcess,
                    self._build,
                    limits.timeout,
                    limit=limits.learner_timeout,
                )
        elif member.is_ready:
            groups, member.activity = actor.result()
            for group in groups:
                del member.leases[group.lease.id]
            self._ended += groups
        else:
            try:
                self.info, member.is_ready, self._failed_starts = actor.result(), True, 0
            except UserError as error:
                if not self._has_started:
                    raise
                raise Lost(str(error)) from None  # others did start, so the fault is this node's

    def _lose(self, member: _Member, loss: Lost) -> None:
        self._remove(member)
        rows = [str(lease.work) for lease in member.leases.values()]
        more = f" and {len(rows) - NAMED_ROWS} more" if len(rows) > NAMED_ROWS else ""
        again = f" Its work goes out again: {', '.join(rows[:NAMED_ROWS])}{more}." if rows else ""
        self._warn(f"A {member.actor} was lost: {str(loss).rstrip('.')}.{again}")
        if not member.is_ready:
            self._failed_starts += 1
            self._next_start = time.monotonic() + min(
                self._failed_starts**2, self._limits.start_timeout / 2
            )
            if self._failed_starts >= FAILED_STARTS * self._least and self.size < self._needed:
                raise RunFailed(
                    f"Stopped, because {self._failed_starts} workers in a row did not start: {loss}\n{loss.traceback}"
                )

    def _remove(self, member: _Member) -> None:
        self._members.remove(member)
        self.timeline.mark(member.lane, None)
        member.actor.kill()
        self._ended += [
            Group(lease, lease.version, dropped=LOST) for lease in member.leases.values()
        ]

    def _recruit(self) -> None:
        now = time.monotonic()
        while len(self._members) < self._most and now >= self._next_start:
            lanes, taken = (
                (f"worker {number}" for number in itertools.count(1)),
                {own.lane for own in self._members},
            )
            lane = next(lane for lane in lanes if lane not in taken)
            self._members.append(_Member(Actor(self._role, self._limits.timeout), lane))
        placed = sum(bool(member.actor.place) for member in self._members)
        is_backing_off = len(self._members) < self._most
        if placed >= self._needed or is_backing_off:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        elif now - self._short_since > self._limits.start_timeout:
            message = no_room(self._role, placed, self._needed, self._limits.start_timeout)
            raise RunFailed(message) if self._has_started else UserError(message)

    def make_room(self) -> None:
        """For a learner that has to start again: give up the requests that wait, or else one worker."""
        waiting = [member for member in self._members if not member.is_ready]
        for member in waiting or self._members[-1:]:
            self._remove(member)
        self._short_since = None

    @property
    def activity(self) -> Activity:
        now = {member.activity for member in self._members if member.leases}
        return next((activity for activity in Activity if activity in now), Activity.WAIT)

    def sleep(self) -> None:
        """Nothing else waits for a worker's memory."""

    def close(self) -> None:
        for member in self._members:
            member.actor.kill()
