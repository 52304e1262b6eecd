"""The worker of a run with strategies. It briefs the real one, and lets the strategies judge what comes back."""

import copy
import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from treadle.lm.strategies.base import Assignment
from treadle.lm.strategies.planner import Planner
from treadle.lm.trajectory import FILTERED, kept, trajectories
from treadle.runtime.groups import TRAIN, Group, Lease
from treadle.runtime.rollouts import Activity, Worker


@dataclass
class _Open:
    lease: Lease
    assignment: Assignment
    stages: list[Group] = field(default_factory=list)  # that have ended
    is_aborted: bool = False


class StrategyWorker:
    def __init__(self, worker: Worker, planner: Planner) -> None:
        self._worker, self._planner = worker, planner
        self._open: dict[int, _Open] = {}
        # Groups at hand wait for the lease before them, or they would crowd the sampled ones out of a step.
        self._at_hand: list[tuple[int | None, Group]] = []

    def start(self, lease: Lease) -> None:
        if lease.work.split != TRAIN:
            self._worker.start(lease)
        elif (assignment := self._planner.assignment(lease.work)).episodes:
            group = Group(lease, lease.version, copy.deepcopy(assignment.episodes))
            self._at_hand.append((next(reversed(self._open), None), group))
        else:
            self._open[lease.id] = own = _Open(lease, assignment)
            self._start_stage(own)

    def _start_stage(self, own: _Open) -> None:
        brief, stages, done = own.assignment.brief, own.assignment.stages, len(own.stages)
        first, last = (math.ceil(len(brief.members) * stage / stages) for stage in (done, done + 1))
        self._worker.start(
            replace(own.lease, note=replace(brief, members=brief.members[first:last]))
        )

    def refresh_weights(self) -> None:
        self._worker.refresh_weights()

    def abort(self, lease: Lease, reason: str) -> None:
        if own := self._open.get(lease.id):
            own.is_aborted = True
        self._at_hand = [
            (None if group.lease == lease else before, group) for before, group in self._at_hand
        ]
        self._worker.abort(lease, reason)

    def poll(self) -> list[Group]:
        ended = [whole for group in self._worker.poll() if (whole := self._hear(group))]
        ended += [group for before, group in self._at_hand if before not in self._open]
        self._at_hand = [(before, group) for before, group in self._at_hand if before in self._open]
        return ended

    def _hear(self, stage: Group) -> Group | None:
        if (own := self._open.get(stage.lease.id)) is None:
            return stage
        own.stages.append(stage)
        episodes = [episode for each in own.stages for episode in trajectories(each)]
        goes_on = len(own.stages) < own.assignment.stages and not any(
            map(own.assignment.passes, episodes)
        )
        if goes_on and not (stage.dropped or own.is_aborted):
            self._start_stage(own)
            return None
        del self._open[stage.lease.id]
        oldest, length = (
            min(each.oldest_version for each in own.stages),
            fmean(each.length for each in own.stages),
        )
        workers = [name for each in own.stages for name in each.workers]
        group = Group(own.lease, oldest, episodes, stage.dropped, length, workers)
        if own.assignment.brief.solution is None:
            self._judge(group, own.assignment)
        return group

    def _judge(self, group: Group, assignment: Assignment) -> None:
        for strategy in self._planner.strategies:
            if episodes := kept(group):
                group.payload += strategy.keep(assignment, episodes)
                if not kept(group) and strategy.drops(assignment):
                    group.dropped = FILTERED

    @property
    def activity(self) -> Activity:
        return self._worker.activity

    @property
    def saturated(self) -> bool:
        return self._worker.saturated

    def sleep(self) -> None:
        self._worker.sleep()
