"""What is known of an episode that has been played."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.control.costs import MEAN_COST
from treadle.control.envs.steps import COST, EpisodeOutcome
from treadle.control.names import ACTION, labels
from treadle.control.spaces import Space

HIGHEST_COST = f"log_max/{COST}"


class Trace(NamedTuple):
    """An episode's numbers over time. Each array is [steps], and each table is by label."""

    observations: dict[str, np.ndarray]
    actions: dict[str, np.ndarray]
    rewards: np.ndarray
    costs: np.ndarray | None


@dataclass(frozen=True)
class PlayedEpisode:
    """One episode of one policy or controller."""

    seed: int  # that the environment was reset with
    # Its metrics also have the extremes of `info` and the moves of the actions.
    outcome: EpisodeOutcome
    # The first observation's numbers. Two episodes are a pair only if they agree in them.
    start: tuple[float, ...]
    drawn: Mapping[str, Any] = field(default_factory=dict)  # from `env_ranges`
    trace: Trace | None = None

    @property
    def reward(self) -> float:
        """Return the sum of the rewards."""
        return self.outcome.reward

    @property
    def mean_cost(self) -> float:
        """Return the mean of the steps' costs, which is 0 if none has given one."""
        return self.outcome.metrics.get(MEAN_COST, 0.0)

    @property
    def is_violation(self) -> bool:
        """Return whether any step had a cost above 0. One that is NaN cannot be called safe."""
        return self.outcome.metrics.get(HIGHEST_COST, 0.0) > 0 or bool(np.isnan(self.mean_cost))


def move_metrics(
    space: Space, actions_by_agent: Sequence[np.ndarray], prefix: str = ""
) -> dict[str, float]:
    """Measure how far each action moves from a step to the next. An agent's are [steps, size].

    Choices have no distance, so for them it is the share of steps at which they change.
    """
    moves = np.concatenate([np.abs(np.diff(actions, axis=0)) for actions in actions_by_agent])
    if not len(moves):
        return {}
    metrics = {}
    for label, column in zip(labels(ACTION, space), moves.T, strict=True):
        if space.kind == "choice":
            metrics[f"changes/{prefix}{label}"] = float(np.mean(column > 0))
        else:
            metrics[f"move_mean/{prefix}{label}"] = float(column.mean())
            metrics[f"move_max/{prefix}{label}"] = float(column.max())
    return metrics
