"""Which worker gets which lease, which are parked, and what they cost. A state machine: no threads, no I/O."""

import heapq
import itertools
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.remote.capacity import Demand, Machine, cheapest
from treadle.runtime.groups import TRAIN, Lease
from treadle.runtime.rollouts import EVAL_ROWS_AT_ONCE, Activity
from treadle.runtime.timeline import Timeline

TRIAL_ROWS, TRIAL_STEPS = 4, 10  # either is enough to judge a worker
MEMORY = 0.8  # what is left of a measure after a step
OVERDUE, LEAST_OVERDUE_SECONDS = (
    4,
    5,
)  # times a row's usual time, after which an idle worker tries it too
PARKED = "parked"  # in the timeline


class AssignedLease(NamedTuple):
    lease: Lease
    at: float


@dataclass(eq=False)
class WorkerState:
    name: str
    price: float = 0.0  # an hour
    is_present: bool = False
    is_active: bool = False
    can_fall_silent: bool = True
    active_since: float = 0.0
    heard_at: float = 0.0
    counted_at: float = 0.0
    version: int | None = None  # that it samples with
    tickets: dict[int, AssignedLease] = field(default_factory=dict)
    rows: int = 0
    steps: int = 0  # in which it had weights
    spent: float = 0.0
    delay: float = 0.0
    recent_rows: float = 0.0
    recent_seconds: float = 0.0  # with work, also if that came to nothing

    @property
    def speed(self) -> float:
        """Usable rows a second."""
        return self.recent_rows / self.recent_seconds if self.recent_seconds else 0.0

    @property
    def is_measured(self) -> bool:
        return self.rows >= TRIAL_ROWS or self.steps >= TRIAL_STEPS


class Dispatcher:
    def __init__(
        self,
        demand: Demand,
        *,
        timeout: float,
        headroom: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._demand, self._timeout, self._headroom, self._clock = demand, timeout, headroom, clock
        self.members: dict[str, WorkerState] = {}  # all that ever joined
        self.timeline = Timeline()
        self.repeated = 0  # leases that went out more than once
        self._ids = itertools.count(
            secrets.randbits(48)
        )  # so that none of an earlier coordinator's matches
        self._queue: list[tuple[int, int, int]] = []  # a heap of version, order and id
        self._queued: dict[int, Lease] = {}
        self._out: dict[int, dict[int, WorkerState]] = {}  # by lease, oldest first: its tickets
        self._avoiding: dict[int, str] = {}  # by lease
        self._published: dict[int, float] = {}  # when, by version
        self._usual_seconds, self._moved_at = 0.0, clock()
        self._shares: dict[
            WorkerState, float
        ] = {}  # of the work; empty when they have to be worked out again

    @property
    def present(self) -> list[WorkerState]:
        return [member for member in self.members.values() if member.is_present]

    @property
    def has_work_out(self) -> bool:
        return bool(self._out)

    def join(self, name: str, price: float) -> WorkerState:
        """One that comes back is remembered."""
        self.leave(member := self.members.setdefault(name, WorkerState(name)))
        member.price, member.is_present, member.heard_at = price, True, self._clock()
        self._activate(member, True)
        return member

    def leave(self, *members: WorkerState) -> None:
        were_needed = any(member.is_active for member in members)
        for member in members:
            self._remove(member)
        if were_needed:
            self._choose()

    def _remove(self, member: WorkerState) -> None:
        self._activate(member, False)
        self._count(member)
        for ticket, (lease, _) in member.tickets.items():
            del self._out[lease.id][ticket]
            if not self._out[lease.id]:
                del self._out[lease.id]
                self.add(lease)
                self.repeated += 1
        member.tickets, member.version, member.is_present = {}, None, False
        self._mark(member)

    def add(self, lease: Lease, avoiding: str | None = None) -> None:
        """The worker that it is `avoiding` waits until another has taken it, or until one leaves or is parked."""
        if avoiding:
            self._avoiding[lease.id] = avoiding
        if not (self._queued or self._out):
            self._moved_at = self._clock()
        self._queued[lease.id] = lease
        heapq.heappush(self._queue, (lease.version, lease.order, lease.id))

    def cancel(self, lease: Lease) -> bool:
        """And say whether it was open."""
        self._avoiding.pop(lease.id, None)
        tickets = self._out.pop(lease.id, {})
        for ticket, member in tickets.items():
            self._count(member)
            del member.tickets[ticket]
            self._mark(member)
        return bool(self._queued.pop(lease.id, None) or tickets)

    def publish(self, version: int) -> None:
        if version <= max(self._published, default=-1):  # the learner went back to a checkpoint
            self._published = {}
        recent = {
            old: at
            for old, at in self._published.items()
            if old >= version - 2 * self._demand.staleness - 2
        }
        self._published = recent | {version: self._clock()}

    def observe(self, member: WorkerState, version: int | None) -> None:
        member.heard_at = self._clock()
        if version != member.version:
            if version is None or member.version is None:
                self._shares = {}
            elif (at := self._published.get(version, -math.inf)) >= member.active_since:
                member.delay += (1 - MEMORY if member.delay else 1) * (
                    member.heard_at - at - member.delay
                )
            member.version = version

    def take_back(self, member: WorkerState, ticket: int) -> Lease | None:
        """None for a result that is late, repeated or another's."""
        if not (dealt := member.tickets.get(ticket)):
            return None
        self.cancel(dealt.lease)
        self._moved_at = self._clock()
        if dealt.lease.work.split == TRAIN:
            member.rows, member.recent_rows = member.rows + 1, member.recent_rows + 1
            weight = 1 / self._demand.rows if self._usual_seconds else 1
            self._usual_seconds += weight * (self._moved_at - dealt.at - self._usual_seconds)
        return dealt.lease

    def deal(self, member: WorkerState) -> None:
        """Each holds its share of one batch, so that batches end in order. Only newer weights may sample a lease."""
        self._count(member)
        while (
            member.is_active
            and member.version is not None
            and (lease := self._next_for(member, member.version))
        ):
            at_once = self._demand.rows if lease.work.split == TRAIN else EVAL_ROWS_AT_ONCE
            if len(member.tickets) >= max(1, round(self._share(member) * at_once)):
                break
            self.repeated += self._queued.pop(lease.id, None) is None
            member.tickets[ticket := next(self._ids)] = AssignedLease(lease, self._clock())
            self._out.setdefault(lease.id, {})[ticket] = member
        self._mark(member)

    def _mark(self, member: WorkerState) -> None:
        is_behind = member.version != max(self._published, default=None)
        idle = PARKED if not member.is_active else Activity.WEIGHTS if is_behind else Activity.WAIT
        activity = Activity.SAMPLE if member.tickets else idle
        self.timeline.mark(f"remote {member.name}", activity if member.is_present else None)

    def _next_for(self, member: WorkerState, version: int) -> Lease | None:
        while self._queue and self._queue[0][-1] not in self._queued:
            heapq.heappop(self._queue)
        if self._queue and self._queue[0][0] <= version:
            return (
                None
                if self._avoiding.get(head := self._queue[0][-1]) == member.name
                else self._queued[head]
            )
        overdue = self._clock() - max(
            LEAST_OVERDUE_SECONDS, OVERDUE * (self._usual_seconds or self._timeout)
        )
        for tickets in () if member.tickets else self._out.values():
            first, *others = (holder.tickets[ticket] for ticket, holder in tickets.items())
            if first.at > overdue:
                break
            if first.lease.version <= version and all(other.at <= overdue for other in others):
                return first.lease
        return None

    def _share(self, member: WorkerState) -> float:
        if not self._shares:
            working = [own for own in self.present if own.is_active and own.version is not None]
            known = {own: own.speed for own in working if own.speed}
            speeds = (
                dict.fromkeys(working, sum(known.values()) / len(known) if known else 1) | known
            )
            total = sum(speeds.values())
            self._shares = {own: speed / total for own, speed in speeds.items()}
        return self._shares[member]

    def expire(self) -> list[WorkerState]:
        """Those that have been silent for too long. If nothing moves for as long, nobody stays parked."""
        limit = self._clock() - self._timeout
        silent = [
            member for member in self.present if member.can_fall_silent and member.heard_at < limit
        ]
        self.leave(*silent)
        for member in (
            self.present if (self._queued or self._out) and self._moved_at < limit else ()
        ):
            self._activate(member, True)
        return silent

    def end_step(self, learner_seconds: float) -> None:
        before = self._demand.learner_seconds or learner_seconds
        self._demand = replace(
            self._demand, learner_seconds=MEMORY * before + (1 - MEMORY) * learner_seconds
        )
        for member in self.present:
            self._count(member)
            if member.is_active and member.version is not None:
                member.steps += 1
                member.recent_rows, member.recent_seconds = (
                    MEMORY * member.recent_rows,
                    MEMORY * member.recent_seconds,
                )
        self._choose()

    def _choose(self) -> None:
        """One that is free, or still on trial, is never parked."""
        if self._demand.learner_seconds:
            machines = [
                Machine(own.name, own.speed, own.price, own.delay)
                for own in self.present
                if own.is_measured
            ]
            chosen = {machine.name for machine in cheapest(self._demand, machines, self._headroom)}
            for own in self.present:
                self._activate(
                    own, own.name in chosen or not (chosen and own.price and own.is_measured)
                )
        self._shares = {}

    def _activate(self, member: WorkerState, is_active: bool) -> None:
        if is_active != member.is_active:
            self._count(member)
            member.is_active, member.active_since, self._shares = is_active, self._clock(), {}
            self._avoiding = self._avoiding if is_active else {}

    def _count(self, member: WorkerState) -> None:
        """The time since the last change. A parked worker is paid until it has finished what it holds."""
        seconds, member.counted_at = (now := self._clock()) - member.counted_at, now
        if member.is_active or member.tickets:
            member.spent += member.price * seconds / 3600
        if any(lease.work.split == TRAIN for lease, _ in member.tickets.values()):
            member.recent_seconds += seconds
