"""The two parts of AR3PO: `ar3po` samples a group in stages, and `successes` reuses old ones."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveInt

from treadle.errors import UserError
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import SAMPLES_IN_ROUNDS, Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.reuse import dump_episode, load_episodes, remember
from treadle.lm.trajectory import Origin, Trajectory


@dataclass
class Ar3po(Strategy):
    """Samples a group in stages, until one has a success."""

    exclusive_job = SAMPLES_IN_ROUNDS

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

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Return the next stage of the planned episodes, unless one so far has passed."""
        spec = assignment.spec
        if any(assignment.passes(episode) for episode in episodes):
            return None
        stages = assignment.notes.get("stages", 1)
        for stage in range(1, stages + 1):
            end = math.ceil(len(spec.episodes) * stage / stages)
            if end > len(episodes):
                return replace(spec, episodes=spec.episodes[len(episodes) : end])
        return None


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
