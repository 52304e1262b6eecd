"""Measures episodes against a `cost_limit`. A step's cost is its `info["cost"]`."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from treadle.control.envs.steps import COST, EpisodeOutcome
from treadle.control.fragments import Experience
from treadle.errors import RunFailed
from treadle.runtime.groups import Metrics

MEAN_COST = f"log_mean/{COST}"  # the metric that the limit bounds
# A policy counts as within the limit if its mean cost is, with so many standard errors added. That
# is a one-sided confidence of 95%.
MARGIN = 1.645


def mean_cost(episode: EpisodeOutcome) -> float:
    """Return the mean over an episode's steps of their costs."""
    return episode.metrics[MEAN_COST]


def cost_metrics(episodes: Sequence[EpisodeOutcome]) -> Metrics:
    """Return an upper bound on the mean cost, and the share of episodes that had any cost."""
    costs = [mean_cost(episode) for episode in episodes]
    if not costs:
        return {}
    bound = fmean(costs)
    if len(costs) > 1:
        bound += MARGIN * stdev(costs) / math.sqrt(len(costs))
    return {"cost_bound": bound, "violations": fmean(cost > 0 for cost in costs)}


def excess_cost(limit: float, validation: Mapping[str, Any]) -> float:
    """Return how far a validation's cost may be above the limit, or 0 if it is within it."""
    return max(0.0, validation.get("validation_cost_bound", math.inf) - limit)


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
