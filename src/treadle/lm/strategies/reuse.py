"""What to reuse of earlier groups."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, PositiveInt, TypeAdapter

from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.trajectory import Origin, Trajectory

_EPISODE = TypeAdapter(Trajectory)


def stored(episode: Trajectory) -> Any:
    return _EPISODE.dump_python(replace(episode, notices=[], drafted=0), mode="json")


def recalled(episodes: list[Any], origin: Origin) -> list[Trajectory]:
    return [replace(_EPISODE.validate_python(episode), origin=origin) for episode in episodes]


def remember(memory: dict[str, Any], row: int, value: Any, rows: int) -> None:
    """Of the latest `rows` rows, oldest first."""
    memory.pop(str(row), None)
    memory[str(row)] = value
    for old in list(memory)[:-rows]:
        del memory[old]


@dataclass
class Replay(Strategy):
    """Part of each batch repeats recent groups that had something to teach, with the sampler's log-probabilities."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    steps: PositiveInt = 2  # for which a group can be repeated

    def supply(self, places: int) -> list[Assignment]:
        """Once a step, also if a filter asks for more rounds."""
        if not self.memory.pop("is_due", False):
            return []
        step = self.run_context.history.step
        recent = {
            row: own for row, (at, own) in self.memory["groups"].items() if step - at < self.steps
        }
        count = min(max(1, int(self.share * places)), places - 1, len(recent))
        rows = self.run_context.random(self.name).sample(list(recent), count)
        return [
            self.run_context.assign(int(row), recalled(recent[row], Origin.REPLAYED))
            for row in rows
        ]

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        groups, self.memory["is_due"] = self.memory.setdefault("groups", {}), True
        for assignment, episodes in outcomes:
            kept = [episode for episode in episodes if not episode.left_out]
            if (
                len(kept) == len(episodes) == 1
                or len({(e.advantage, *e.role_advantages.values()) for e in kept}) > 1
            ):
                group = [self.run_context.history.step, list(map(stored, kept))]
                remember(groups, assignment.row, group, self.steps * self.run_context.rows_per_step)


@dataclass
class Successes(Strategy):
    """In a group that only failed, one episode gives way to the row's latest success (AR3PO)."""

    train: bool = False  # otherwise it only makes the failures worse than the mean
    rows: PositiveInt = 4096

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            if not assignment.brief.chain:  # whose rewards mean something else
                assignment.notes["success"] = self.memory.get(str(assignment.row))

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        if not (success := assignment.notes.get("success")) or any(
            map(assignment.passes, episodes)
        ):
            return []
        episodes[-1].left_out = len(episodes) > 1
        (episode,) = recalled([success], Origin.REPLAYED)
        return [replace(episode, masked=not self.train, left_out=False, shaping=0.0)]

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        for assignment, episodes in outcomes:
            for episode in [own for own in episodes if assignment.passes(own) and not own.hinted][
                :1
            ]:
                remember(self.memory, assignment.row, stored(episode), self.rows)


@dataclass
class SpecRl(Strategy):
    """A row's next visit repeats its random draws, so the last answers are good guesses. The visit after is new."""

    rows: PositiveInt = 4096

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            if last := self.memory.pop(str(assignment.row), None):
                assignment.brief.seed_epoch, drafts = last
                for member, draft in zip(assignment.brief.members, drafts, strict=False):
                    member.draft = draft

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        for assignment, episodes in outcomes:
            if assignment.brief.seed_epoch is None:
                drafts = [episode.calls[0].tokens for episode in episodes]
                remember(self.memory, assignment.row, [assignment.epoch, drafts], self.rows)
