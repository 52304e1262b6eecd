"""The two parts of AR3PO: `ar3po` samples a group in stages, and `successes` reuses old ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt

from treadle.errors import UserError
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.reuse import dump_episode, load_episodes, remember
from treadle.lm.trajectory import Origin, Trajectory, trajectories
from treadle.runtime.groups import TRAIN, Group, Lease, Work
from treadle.runtime.rollouts import Worker, WorkerWrapper


@dataclass
class Ar3po(Strategy):
    """Samples a group in stages, until one has a success."""

    stages: Annotated[int, Field(ge=2)] = 2

    def prepare(self) -> None:
        """Refuse groups that are too small for two episodes in each stage."""
        least = 2 * self.stages
        if self.run_context.group_size < least:
            raise UserError(
                f"{self.name} samples a group in {self.stages} stages. Raise group_size to {least}."
            )

    def plan(self, assignments: list[Assignment]) -> None:
        """Note each group's number of stages. One that a budget has made small gets fewer."""
        for assignment in assignments:
            assignment.notes["stages"] = min(self.stages, len(assignment.spec.episodes) // 2)

    def wrap_worker(self, worker: Worker, assignment_of: Callable[[Work], Assignment]) -> Worker:
        """Return a worker that starts one stage of a group at a time."""
        return StagedWorker(worker, assignment_of)


@dataclass
class _StagedLease:
    """A lease that is being sampled in stages."""

    lease: Lease
    assignment: Assignment
    stages: int
    ended_stages: list[Group] = field(default_factory=list)
    is_aborted: bool = False

    def next_stage(self) -> Lease:
        """Return the lease with only the episodes of its next stage."""
        spec = self.assignment.spec
        stage = len(self.ended_stages)
        first = math.ceil(len(spec.episodes) * stage / self.stages)
        end = math.ceil(len(spec.episodes) * (stage + 1) / self.stages)
        return replace(self.lease, note=replace(spec, episodes=spec.episodes[first:end]))

    def needs_another_stage(self) -> bool:
        """Say whether a stage is left, and all so far have been whole and without a success."""
        latest = self.ended_stages[-1]
        if self.is_aborted or latest.dropped or len(self.ended_stages) >= self.stages:
            return False
        return not any(self.assignment.passes(episode) for episode in trajectories(latest))

    def whole_group(self) -> Group:
        """Return the stages that have ended as one group."""
        stages = self.ended_stages
        return Group(
            self.lease,
            oldest_version=min(stage.oldest_version for stage in stages),
            payload=[episode for stage in stages for episode in trajectories(stage)],
            dropped=stages[-1].dropped,
            length=fmean(stage.length for stage in stages),
            workers=[name for stage in stages for name in stage.workers],
        )


class StagedWorker(WorkerWrapper):
    """Gives the real worker a lease once for each stage, and returns the stages as one group."""

    def __init__(self, worker: Worker, assignment_of: Callable[[Work], Assignment]) -> None:
        super().__init__(worker)
        self._assignment_of = assignment_of
        self._open: dict[int, _StagedLease] = {}

    def start(self, lease: Lease) -> None:
        """Start a lease's first stage. Held-out rows are sampled whole."""
        if lease.work.split != TRAIN:
            self._worker.start(lease)
            return
        assignment = self._assignment_of(lease.work)
        staged = _StagedLease(lease, assignment, stages=assignment.notes.get("stages", 1))
        self._open[lease.id] = staged
        self._worker.start(staged.next_stage())

    def poll(self) -> list[Group]:
        """Start the next stage of each group that needs one, and return the others."""
        ended = []
        for group in self._worker.poll():
            staged = self._open.get(group.lease.id)
            if staged is None:
                ended.append(group)
                continue
            staged.ended_stages.append(group)
            if staged.needs_another_stage():
                self._worker.start(staged.next_stage())
            else:
                del self._open[group.lease.id]
                ended.append(staged.whole_group())
        return ended

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease soon. It gets no further stage, even if the present one has ended already."""
        if lease.id in self._open:
            self._open[lease.id].is_aborted = True
        self._worker.abort(lease, reason)


@dataclass
class Successes(Strategy):
    """In a group that only failed, puts the row's latest success in place of one episode."""

    train: bool = False  # otherwise the success only makes the failures worse than the mean
    rows: PositiveInt = 4096

    def plan(self, assignments: list[Assignment]) -> None:
        """Note each row's stored success now, since `keep` must not read the memory."""
        for assignment in assignments:
            # A chain's rewards mean something else.
            if not assignment.spec.chain:
                assignment.notes["success"] = self.memory.get(str(assignment.row))

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Return the stored success for a group that has none of its own."""
        stored = assignment.notes.get("success")
        if not stored or any(assignment.passes(episode) for episode in episodes):
            return []
        if len(episodes) > 1:
            episodes[-1].left_out = True
        (success,) = load_episodes([stored], Origin.REPLAYED)
        return [replace(success, masked=not self.train, left_out=False, shaping=0.0)]

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Store each row's first success that had no help."""
        for outcome in outcomes:
            successes = outcome.unhinted().successes()
            if successes:
                stored = dump_episode(successes[0])
                remember(self.memory, outcome.assignment.row, stored, max_rows=self.rows)
