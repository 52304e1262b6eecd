"""The worker of a run with strategies, which stands in front of the real one."""

import copy
from dataclasses import dataclass, replace

from treadle.lm.strategies.base import Assignment
from treadle.lm.strategies.planner import Planner
from treadle.lm.trajectory import FILTERED, kept, trajectories
from treadle.runtime.groups import TRAIN, Group, Lease
from treadle.runtime.rollouts import Worker, WorkerWrapper


@dataclass
class _ReusedGroup:
    """A group that needs no sampling.

    It waits for the lease before it, or such groups would crowd the sampled ones out of a step.
    """

    group: Group
    waits_for: int | None  # a lease's id


class StrategyWorker(WorkerWrapper):
    """Adds each lease's plan to it, and lets the strategies filter the group that comes back."""

    def __init__(self, worker: Worker, planner: Planner) -> None:
        for strategy in planner.strategies:
            worker = strategy.wrap_worker(worker, planner.assignment)
        super().__init__(worker)
        self._planner = planner
        # The plans that are being sampled, by lease id.
        self._open: dict[int, Assignment] = {}
        self._reused: list[_ReusedGroup] = []

    def start(self, lease: Lease) -> None:
        """Start a lease as it was planned. Held-out rows have no plan."""
        if lease.work.split != TRAIN:
            self._worker.start(lease)
            return
        assignment = self._planner.assignment(lease.work)
        if assignment.episodes:
            group = Group(lease, lease.version, copy.deepcopy(assignment.episodes))
            latest_lease = next(reversed(self._open), None)
            self._reused.append(_ReusedGroup(group, waits_for=latest_lease))
            return
        self._open[lease.id] = assignment
        self._worker.start(replace(lease, note=assignment.spec))

    def poll(self) -> list[Group]:
        """Return the sampled groups that have ended, and the reused ones whose turn has come."""
        ended = list(self._worker.poll())
        for group in ended:
            assignment = self._open.pop(group.lease.id, None)
            if assignment is not None and assignment.spec.solution is None:
                self._filter(group, assignment)

        still_waiting = []
        for reused in self._reused:
            if reused.waits_for in self._open:
                still_waiting.append(reused)
            else:
                ended.append(reused.group)
        self._reused = still_waiting
        return ended

    def _filter(self, group: Group, assignment: Assignment) -> None:
        for strategy in self._planner.strategies:
            episodes = kept(group)
            if not episodes:
                return
            added = strategy.keep(assignment, episodes)
            group.payload = [*trajectories(group), *added]
            if not kept(group) and strategy.drops(assignment):
                group.dropped = FILTERED

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease soon. A reused group is complete already, so it only stops waiting."""
        for reused in self._reused:
            if reused.group.lease == lease:
                reused.waits_for = None
        self._worker.abort(lease, reason)
