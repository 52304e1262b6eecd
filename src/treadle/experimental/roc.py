"""`roc`, or resampling on correct: more episodes are sampled than are trained on."""

import math
from dataclasses import dataclass

from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import Assignment, Strategy
from treadle.lm.strategies.filters import is_truncated
from treadle.lm.trajectory import Trajectory

# The rate of tool errors that an episode without tool calls counts as having.
ERROR_RATE_WITHOUT_TOOLS = 0.5


@dataclass
class Roc(Strategy):
    """Samples twice as many episodes and keeps half: any failures, but the cleanest successes."""

    resizes_groups = True

    def plan(self, assignments: list[Assignment]) -> None:
        """Double each group."""
        for assignment in assignments:
            assignment.spec.episodes = GroupSpec.of(2 * len(assignment.spec.episodes)).episodes

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Keep successes and failures in proportion, and a few of each where there are any."""
        successes = [episode for episode in episodes if assignment.passes(episode)]
        failures = [episode for episode in episodes if not assignment.passes(episode)]
        successes.sort(key=_untidiness)

        size = max(2, math.ceil(len(episodes) / 2))
        least_of_each = min(2, size // 2)
        fewest_successes = min(least_of_each, len(successes))
        most_successes = size - min(least_of_each, len(failures))
        in_proportion = round(size * len(successes) / len(episodes))
        kept_successes = min(max(in_proportion, fewest_successes), most_successes)

        for episode in (*successes[kept_successes:], *failures[size - kept_successes :]):
            episode.left_out = True
        return []


def _untidiness(episode: Trajectory) -> float:
    """Return the sum of an episode's rate of tool errors, 1 if it was cut off, and its penalty."""
    logged = {key: value for key, value in episode.logged.items() if isinstance(value, float)}
    untidiness = ERROR_RATE_WITHOUT_TOOLS
    if logged.get("tool_calls"):
        untidiness = logged.get("tool_errors", 0) / logged["tool_calls"]
    if is_truncated(episode):
        untidiness += 1
    return untidiness + logged.get("penalty", 0)
