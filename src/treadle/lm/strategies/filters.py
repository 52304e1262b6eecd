"""What to keep of a group, once it is scored."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from treadle.lm.methods import Method
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.trajectory import Trajectory


def _is_truncated(episode: Trajectory) -> bool:
    return any(call.end_reason == "truncated" and not call.is_frozen for call in episode.calls)


@dataclass
class DropFlat(Strategy):
    """A group of equal rewards only leaves the denominator."""

    duty = "judges equal rewards"

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """By the rewards as they were given, since shaping alone would teach nothing but brevity."""
        reward, finer = episodes[0].reward or 0, _finer(episodes[0])
        if all(
            math.isclose(own.reward or 0, reward, rel_tol=1e-12) and _finer(own) == finer
            for own in episodes
        ):
            for episode in episodes:
                episode.left_out = True
        return []

    def drops(self, assignment: Assignment) -> bool:
        return False


def _finer(episode: Trajectory) -> object:
    """Its other rewards."""
    return episode.role_rewards, [
        turn.reward for turn in episode.turns.values() if turn.reward is not None
    ]


@dataclass
class Dynamic(DropFlat):
    """Such a group makes way for another row, until a step has tried `rounds` batches of them."""

    rounds: PositiveInt = 4

    def plan(self, assignments: list[Assignment]) -> None:
        self.memory["rounds"] = self.memory.get("rounds", 0) + 1
        for assignment in assignments:
            assignment.notes["is_last_try"] = self.memory["rounds"] >= self.rounds

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        self.memory["rounds"] = 0

    def drops(self, assignment: Assignment) -> bool:
        return not assignment.notes.get("is_last_try")


@dataclass
class Roc(Strategy):
    """Samples twice as many and keeps half: any failures, but the cleanest successes."""

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            assignment.brief.members = GroupSpec.of(2 * len(assignment.brief.members)).members

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        good = sorted(filter(assignment.passes, episodes), key=_untidiness)
        bad, size = (
            [own for own in episodes if not assignment.passes(own)],
            max(2, math.ceil(len(episodes) / 2)),
        )
        least = min(2, size // 2)  # of each kind
        kept = min(
            max(round(size * len(good) / len(episodes)), min(least, len(good))),
            size - min(least, len(bad)),
        )
        for episode in (*good[kept:], *bad[size - kept :]):
            episode.left_out = True
        return []


def _untidiness(episode: Trajectory) -> float:
    logged = {key: value for key, value in episode.logged.items() if isinstance(value, float)}
    errors = (
        logged.get("tool_errors", 0) / logged["tool_calls"] if logged.get("tool_calls") else 0.5
    )
    return errors + _is_truncated(episode) + logged.get("penalty", 0)


@dataclass
class Overlong(Strategy):
    """A penalty that grows over the last `buffer` of `max_tokens`."""

    buffer: Annotated[float, Field(gt=0, le=1)] = 0.2
    penalty: NonNegativeFloat = 1.0

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        for episode in episodes:
            trained = [call for call in episode.calls if not call.is_frozen]
            used = max(
                (
                    len(call.tokens) / self.run_context.max_tokens_of(call.policy)
                    for call in trained
                ),
                default=0,
            )
            episode.shaping -= self.penalty * max(0, 1 - (1 - used) / self.buffer)
        return []


@dataclass
class MaskTruncated(Strategy):
    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        for episode in filter(_is_truncated, episodes):
            episode.masked = True
        return []


@dataclass
class Filter(Strategy):
    """The user's function, which says of each episode whether it stays."""

    INPUTS = ("rewards", "lengths", "truncated", "completions", "logged", "row")

    method: Method

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        result = self.method(
            {
                "rewards": np.array([episode.reward for episode in episodes]),
                "lengths": np.array([episode.tokens for episode in episodes]),
                "truncated": np.array(list(map(_is_truncated, episodes))),
                "completions": [episode.messages[-1]["content"] for episode in episodes],
                "logged": [episode.logged for episode in episodes],
                "row": self.run_context.examples[assignment.row].row,
            }
        )
        stays = np.array(result, object)
        if stays.shape not in ((), (len(episodes),)) or not all(
            own in (True, False) for own in stays.flat
        ):
            raise self.method.fault(
                f"must return True or False, once or for each of {len(episodes)} episodes, and returned {result!r:.80}."
            )
        for episode, own in zip(episodes, np.broadcast_to(stays, len(episodes)), strict=True):
            episode.left_out = not own
        return []
