"""Measures episodes against a `cost_limit`. A step's cost is its `info["cost"]`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from treadle.algorithms.statistics import standard_error
from treadle.control.envs.steps import COST, EpisodeOutcome
from treadle.control.fragments import Experience
from treadle.errors import RunFailed
from treadle.runtime.groups import Metrics

MEAN_COST = f"log_mean/{COST}"  # the metric that the limit bounds
LARGEST_COST = "largest_cost"  # the metric that has the largest cost of any one step
# A policy counts as within the limit if its mean cost is, with so many standard errors added. That
# is a one-sided confidence of 95%.
MARGIN = 1.645


def mean_cost(episode: EpisodeOutcome) -> float:
    """Return the mean over an episode's steps of their costs."""
    return episode.metrics[MEAN_COST]


def cost_metrics(episodes: Sequence[EpisodeOutcome]) -> Metrics:
    """Return a bound on the mean cost, the share of episodes with any, and a step's largest."""
    costs = [mean_cost(episode) for episode in episodes]
    if not costs:
        return {}
    bound = fmean(costs) + MARGIN * standard_error(costs)
    largest = max(episode.extremes.get(f"log_max/{COST}", 0.0) for episode in episodes)
    violations = fmean(cost > 0 for cost in costs)
    return {"cost_bound": bound, "violations": violations, LARGEST_COST: largest}


def idle_limit_warning(limit: float, largest_cost: float) -> str:
    """Return a warning if there were costs, and none that could break the limit, or nothing."""
    if not 0 < largest_cost <= limit:
        return ""
    return (
        f"The cost limit of {limit:g} holds nothing back: no step has cost more than "
        f'{largest_cost:.3g}. It bounds the mean of info["cost"] a step, and is not the '
        "plant's own limit. For no violation, train with --cost-limit 0."
    )


def excess_cost(limit: float, validation: Mapping[str, Any]) -> float:
    """Return how far a validation's cost may be above the limit, or 0 if it is within it."""
    return max(0.0, validation.get("validation_cost_bound", math.inf) - limit)


@dataclass(frozen=True)
class CostEvidence:
    """How a policy's test episodes stand to a cost limit."""

    limit: float
    mean: float
    violations: float  # the share of episodes that had any cost
    episodes: int
    largest_cost: float = 0.0  # of any step in the whole run, or 0 if that is not known

    @classmethod
    def of(
        cls, limit: float | None, evaluation: Metrics, largest_cost: float = 0.0
    ) -> "CostEvidence | None":
        """Read an evaluation's metrics. Return None if there is no limit, or no cost among them."""
        if limit is None or "eval_violations" not in evaluation:
            return None
        return cls(
            limit=limit,
            mean=evaluation[f"eval_{MEAN_COST}"],
            violations=evaluation["eval_violations"],
            episodes=evaluation["eval_episodes"],
            largest_cost=largest_cost,
        )

    @property
    def is_within_limit(self) -> bool:
        """Say whether the mean cost is at most the limit."""
        return self.mean <= self.limit

    def in_words(self) -> str:
        """Return a sentence that says whether the limit is kept."""
        violated = round(self.violations * self.episodes)
        episodes = f"{violated} of {self.episodes} test episodes had a cost"
        mean = f"{self.mean:.3g}"
        warning = idle_limit_warning(self.limit, self.largest_cost)
        if warning:
            return f"The mean cost is {mean}, and {episodes}. {warning}"
        if self.is_within_limit:
            return f"The mean cost of {mean} keeps the limit of {self.limit:g}: {episodes}."
        return (
            f"The policy breaks the cost limit of {self.limit:g}: its mean cost is {mean}, "
            f"and {episodes}."
        )


def refuse_missing_costs(experience: Experience) -> None:
    """Raise `RunFailed` unless the environment gave a finite cost at each of these steps."""
    is_complete = all(
        math.isfinite(episode.metrics.get(MEAN_COST, math.nan)) for episode in experience.episodes
    )
    for fragment in experience.fragments.values():
        if fragment.costs is None or not np.isfinite(fragment.costs).all():
            is_complete = False
    if not is_complete:
        raise RunFailed(
            'cost_limit needs a finite number as info["cost"] from every step(), and the '
            "environment did not give one. Let it give 0 for a step that costs nothing."
        )
