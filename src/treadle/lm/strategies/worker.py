"""The worker of a run with strategies, which stands in front of the real one."""

import copy
from dataclasses import dataclass, field, replace
from statistics import fmean

from treadle.lm.rollout.recorder import UNSCORABLE
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import Assignment
from treadle.lm.strategies.planner import Planner
from treadle.lm.trajectory import FILTERED, Trajectory, kept, trajectories
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, TRAIN, Group, Lease
from treadle.runtime.rollouts import Worker, WorkerWrapper


@dataclass
class _ReusedGroup:
    """A group that needs no sampling.

    It waits for the lease before it, or such groups would crowd the sampled ones out of a step.
    """

    group: Group
    waits_for: int | None  # a lease's id


@dataclass
class _OpenGroup:
    """A group that is being sampled. The real worker gets its lease once for each round."""

    lease: Lease
    assignment: Assignment
    # The plan of the round that is under way, and the rounds that have ended.
    spec: GroupSpec
    rounds: list[Group] = field(default_factory=list)
    is_aborted: bool = False

    @property
    def episodes(self) -> list[Trajectory]:
        """Return the episodes of all rounds so far."""
        return [episode for group in self.rounds for episode in trajectories(group)]

    @property
    def dropped(self) -> str | None:
        """Return why the group cannot be trained on. Some rounds may fail without that."""
        latest = self.rounds[-1]
        if latest.dropped in (LOST, STALE, TIMED_OUT) or not trajectories(latest):
            return latest.dropped
        if all(group.dropped for group in self.rounds):
            return self.rounds[0].dropped
        return None

    def add_round(self, group: Group) -> None:
        """Take the round that has ended, and mark what its episodes owe to the earlier ones."""
        for episode in trajectories(group):
            episode.is_retry = bool(self.rounds)
        for episode, planned in zip(trajectories(group), self.spec.episodes, strict=False):
            episode.is_branch = bool(planned.presampled and not planned.presampled.is_whole)
        self.rounds.append(group)

    def whole(self) -> Group:
        """Return all rounds as one group."""
        if len(self.rounds) == 1:
            return self.rounds[0]
        return Group(
            self.lease,
            oldest_version=min(group.oldest_version for group in self.rounds),
            payload=self.episodes,
            dropped=self.dropped,
            length=fmean(group.length for group in self.rounds),
            workers=[name for group in self.rounds for name in group.workers],
        )


class StrategyWorker(WorkerWrapper):
    """Samples each lease as it was planned, and lets the strategies filter the group."""

    def __init__(self, worker: Worker, planner: Planner) -> None:
        super().__init__(worker)
        self._planner = planner
        # The groups that are being sampled, by lease id.
        self._open: dict[int, _OpenGroup] = {}
        self._reused: list[_ReusedGroup] = []

    def start(self, lease: Lease) -> None:
        """Start a lease's first round. Held-out rows have no plan."""
        if lease.work.split != TRAIN:
            self._worker.start(lease)
            return
        assignment = self._planner.assignment(lease.work)
        if assignment.episodes:
            group = Group(lease, lease.version, copy.deepcopy(assignment.episodes))
            latest_lease = next(reversed(self._open), None)
            self._reused.append(_ReusedGroup(group, waits_for=latest_lease))
            return
        spec = self._next_round(assignment, []) or assignment.spec
        self._open[lease.id] = _OpenGroup(lease, assignment, spec)
        self._worker.start(replace(lease, note=spec))

    def poll(self) -> list[Group]:
        """Return the groups whose last round has ended, and the reused ones whose turn has come."""
        ended = []
        for group in self._worker.poll():
            if group.lease.id not in self._open:
                ended.append(group)
                continue
            open_group = self._open[group.lease.id]
            open_group.add_round(group)
            if not self._start_next_round(open_group):
                del self._open[group.lease.id]
                ended.append(self._filtered(open_group))

        still_waiting = []
        for reused in self._reused:
            if reused.waits_for in self._open:
                still_waiting.append(reused)
            else:
                ended.append(reused.group)
        self._reused = still_waiting
        return ended

    def _start_next_round(self, group: _OpenGroup) -> bool:
        """Start a further round if a strategy wants one, and say whether one did."""
        # A reward that cannot judge the first few replies may still judge others.
        if group.is_aborted or group.dropped not in (None, UNSCORABLE.reason):
            return False
        spec = self._next_round(group.assignment, group.episodes)
        if spec is None:
            return False
        group.spec = spec
        self._worker.start(replace(group.lease, note=spec))
        return True

    def _next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        if assignment.spec.solution is not None:
            return None
        strategies = self._planner.strategies
        for strategy in strategies:
            strategy.review_round(assignment, episodes)
        for strategy in sorted(strategies, key=lambda strategy: not strategy.writes_replies):
            spec = strategy.next_round(assignment, episodes)
            if spec is not None:
                return spec
        return None

    def _filtered(self, open_group: _OpenGroup) -> Group:
        group = open_group.whole()
        assignment = open_group.assignment
        if assignment.spec.solution is not None:
            return group
        for strategy in self._planner.strategies:
            episodes = kept(group)
            if not episodes:
                break
            added = strategy.keep(assignment, episodes)
            group.payload = [*trajectories(group), *added]
            if not kept(group) and strategy.drops(assignment):
                group.dropped = FILTERED
        return group

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease soon. It gets no further round, even if the present one has ended already.

        A reused group is complete, so it only stops waiting.
        """
        if lease.id in self._open:
            self._open[lease.id].is_aborted = True
        for reused in self._reused:
            if reused.group.lease == lease:
                reused.waits_for = None
        self._worker.abort(lease, reason)
