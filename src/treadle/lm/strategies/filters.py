"""What to keep of a group, once it is scored."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from treadle.lm.methods import Method
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.trajectory import Trajectory


def is_truncated(episode: Trajectory) -> bool:
    """Say whether any reply of a trained policy was cut off at the token limit."""
    return any(call.end_reason == "truncated" and not call.is_frozen for call in episode.calls)


@dataclass
class DropFlat(Strategy):
    """Leaves a group of equal rewards out of the loss, and so out of its denominator."""

    exclusive_job = "judges equal rewards"

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Compare the rewards as they were given. Shaping alone would teach nothing but brevity."""
        if all(_have_same_rewards(episode, episodes[0]) for episode in episodes):
            for episode in episodes:
                episode.left_out = True
        return []

    def drops(self, assignment: Assignment) -> bool:
        """Let the group keep its place in the batch."""
        return False


def _have_same_rewards(first: Trajectory, second: Trajectory) -> bool:
    return (
        math.isclose(first.reward or 0, second.reward or 0, rel_tol=1e-12)
        and first.role_rewards == second.role_rewards
        and _turn_rewards(first) == _turn_rewards(second)
    )


def _turn_rewards(episode: Trajectory) -> list[float]:
    return [turn.reward for turn in episode.turns.values() if turn.reward is not None]


@dataclass
class Dynamic(DropFlat):
    """Replaces a group of equal rewards by another row, for up to `rounds` batches in a step."""

    rounds: PositiveInt = 4

    def plan(self, assignments: list[Assignment]) -> None:
        """Count the round, and mark its groups if it is the step's last."""
        self.memory["rounds"] = self.memory.get("rounds", 0) + 1
        for assignment in assignments:
            assignment.notes["is_last_try"] = self.memory["rounds"] >= self.rounds

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Start the count of rounds again, for the next step."""
        self.memory["rounds"] = 0

    def drops(self, assignment: Assignment) -> bool:
        """Give the group's place to another, unless the step has tried often enough."""
        return not assignment.notes.get("is_last_try")


@dataclass
class Overlong(Strategy):
    """Gives a penalty that grows over the last share, `buffer`, of `max_tokens`."""

    buffer: Annotated[float, Field(gt=0, le=1)] = 0.2
    penalty: NonNegativeFloat = 1.0

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Shape each episode's reward by its longest reply."""
        for episode in episodes:
            unused_share = 1 - self._share_of_limit(episode)
            episode.shaping -= self.penalty * max(0, 1 - unused_share / self.buffer)
        return []

    def _share_of_limit(self, episode: Trajectory) -> float:
        shares = [
            len(call.tokens) / self.run_context.max_tokens_of(call.policy)
            for call in episode.calls
            if not call.is_frozen
        ]
        return max(shares, default=0)


@dataclass
class MaskTruncated(Strategy):
    """Gives no loss to an episode that was cut off at the token limit."""

    needs_rewards = False

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Mask those episodes. They still count for the others' advantages."""
        for episode in episodes:
            if is_truncated(episode):
                episode.masked = True
        return []


@dataclass
class Filter(Strategy):
    """Asks the user's function which of a group's episodes stay."""

    INPUTS = ("rewards", "lengths", "truncated", "completions", "logged", "row")

    method: Method

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Leave out the episodes for which the function returns false."""
        inputs = {
            "rewards": np.array([episode.reward for episode in episodes]),
            "lengths": np.array([episode.tokens for episode in episodes]),
            "truncated": np.array([is_truncated(episode) for episode in episodes]),
            "completions": [episode.messages[-1]["content"] for episode in episodes],
            "logged": [episode.logged for episode in episodes],
            "row": self.run_context.examples[assignment.row].row,
        }
        result = self.method(inputs)

        count = len(episodes)
        verdicts = np.array(result, object)
        has_right_shape = verdicts.shape in ((), (count,))
        if not (has_right_shape and all(verdict in (True, False) for verdict in verdicts.flat)):
            raise self.method.fault(
                f"must return True or False, once or for each of {count} episodes, and returned "
                f"{result!r:.80}."
            )
        for episode, stays in zip(episodes, np.broadcast_to(verdicts, count), strict=True):
            episode.left_out = not stays
        return []
