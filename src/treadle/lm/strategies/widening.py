"""`widen` spends rollouts on the rows that the model fails, and makes those rollouts differ.

A group teaches nothing if all its rewards are equal. That happens on a solved row, where more
samples are wasted. It also happens where the model is sure of a wrong reply, and there more samples
only repeat that reply. Such a row would stay wrong for ever, because it never has a gradient.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field, NonNegativeInt

from treadle.lm.rollout.specs import EpisodeSpec, GroupSpec
from treadle.lm.strategies.base import SAMPLES_IN_ROUNDS, Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.branches import (
    can_be_repeated,
    is_improvement,
    reply_branches,
    task_branches,
)
from treadle.lm.strategies.written import written_of
from treadle.lm.trajectory import Trajectory

# The model counts as sure if the replies so far have this much of its probability.
SURE_PROBABILITY = 0.25
# If this share of recent groups needed all their samples, groups are sampled whole from the start.
MOSTLY_WIDENED = 0.75
# The weight of the latest step in that share.
SMOOTHING = 0.3


@dataclass
class Widen(Strategy):
    """Samples a few replies first, and more only if none of them has full marks.

    The further replies are ordinary samples, up to `group_size`. Where the model is sure, they are
    *branches* instead: each follows a failed reply up to some token, takes the likeliest token
    that has not been tried there, and is sampled from there on.
    """

    exclusive_job = SAMPLES_IN_ROUNDS

    first: Annotated[int, Field(ge=2)] = 2
    branches: NonNegativeInt = 4

    def plan(self, assignments: list[Assignment]) -> None:
        """Note the size of each group's first round. Each round waits for the one before."""
        is_mostly_widened = self.memory.get("widened", 0.0) > MOSTLY_WIDENED
        for assignment in assignments:
            task = self.run_context.examples[assignment.row].task
            if not (is_mostly_widened or task in self.run_context.comparing_tasks):
                assignment.notes["first_round"] = self.first

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Return the first few of the planned episodes, then the rest or some branches."""
        spec = assignment.spec
        if not episodes:
            return replace(spec, episodes=spec.episodes[: assignment.notes.get("first_round")])
        staying = [episode for episode in episodes if not episode.left_out]
        if written_of(staying) or any(map(assignment.has_full_marks, staying)):
            return None
        if any(episode.is_branch for episode in episodes):
            return None

        samples = [episode for episode in episodes if episode.traits.is_rollout]
        # Another run has sampled this group, so there are no more of its replies to be had.
        if not samples:
            return None
        branches = self._branches(assignment, samples)
        if branches:
            return replace(spec, episodes=branches)
        remaining = spec.episodes[len(samples) :]
        if remaining:
            return replace(spec, episodes=remaining)
        return None

    def _branches(self, assignment: Assignment, samples: list[Trajectory]) -> list[EpisodeSpec]:
        """Return the plans of the likeliest branches, or none unless the model is sure."""
        if not self._should_branch(assignment, samples):
            return []
        first_number = len(assignment.spec.episodes)
        numbers = range(first_number, first_number + self.branches)
        scored = [episode for episode in samples if episode.is_scored]
        if self._is_task(assignment):
            return task_branches(scored, numbers)
        return reply_branches(scored, numbers)

    def _is_task(self, assignment: Assignment) -> bool:
        return not self.run_context.examples[assignment.row].prompt

    def _should_branch(self, assignment: Assignment, samples: list[Trajectory]) -> bool:
        """Say whether the group can have branches, and the model is sure of its samples."""
        example = self.run_context.examples[assignment.row]
        if not self.branches or example.task in self.run_context.comparing_tasks:
            return False
        has_help = any(episode.hinted for episode in samples)
        if has_help or not self.run_context.may_branch:
            return False
        scored = [episode for episode in samples if episode.is_scored]
        if self._is_task(assignment) and not all(map(can_be_repeated, scored)):
            return False
        return _probability_of(scored) >= SURE_PROBABILITY

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Leave out the branches that are no better than the best sample.

        The model would hardly have drawn them, so there is no use in making them less likely.
        """
        rollouts = [episode for episode in episodes if episode.traits.is_rollout]
        samples = [episode for episode in rollouts if not episode.is_branch]
        for episode in episodes:
            if episode.is_branch and not is_improvement(episode, samples):
                episode.left_out = True
        return []

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Follow the share of groups for which a small first round only adds a wait."""
        share = fmean(self._needed_all_samples(outcome) for outcome in outcomes)
        earlier = self.memory.get("widened", 0.0)
        self.memory["widened"] = earlier + SMOOTHING * (share - earlier)

    def _needed_all_samples(self, outcome: GroupOutcome) -> bool:
        assignment = outcome.assignment
        samples = [episode for episode in outcome.episodes if not episode.is_branch]
        first_round = samples[: self.first]
        if any(assignment.has_full_marks(episode) for episode in first_round):
            return False
        return len(samples) > self.first and not self._should_branch(assignment, first_round)


def _probability_of(episodes: list[Trajectory]) -> float:
    """Return how likely the policy is to write the replies of one of these episodes."""
    probabilities = {}
    for episode in episodes:
        calls = [call for call in episode.calls if not call.is_frozen]
        replies = tuple(tuple(call.tokens) for call in calls)
        probabilities[replies] = math.exp(sum(sum(call.logprobs) for call in calls))
    return sum(probabilities.values())
