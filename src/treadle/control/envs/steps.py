"""The interface of all environments, in which no transition crosses from an episode to the next."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle.control.spaces import Arrays

COST = "cost"  # in `info`, this is what a step counts towards a `cost_limit`
DRAWN = "drawn"  # the table in `info` that has the arguments that `env_ranges` drew


class Step(NamedTuple):
    """What one team's actions led to. Each array is [slots, ...]."""

    observations: Arrays  # to act on next
    rewards: np.ndarray
    valid: np.ndarray  # false where the action was ignored, or its agent is not in play
    ended: np.ndarray
    terminated: np.ndarray  # ended, and not just cut off
    final_observations: Arrays | None  # of only the slots that ended, if any did
    overrides: Mapping[int, np.ndarray] = {}  # by slot: what a person did in place of its action
    # If so, the slots that ended still show their last observation, and ignore their next action.
    resets_next_step: bool = False
    costs: np.ndarray | None = None  # if `info` has any. They are NaN for a slot that gave none

    @property
    def goes_on(self) -> np.ndarray:
        """Return where the next step belongs to the same episode."""
        return self.valid & ~self.ended


class EpisodeOutcome(NamedTuple):
    """The outcome of one episode."""

    reward: float  # the return. With several agents it is the mean of theirs
    length: int  # steps
    truncated: bool
    metrics: dict[str, float]
    env: int = 0  # which of the environments it ran in
    extremes: Mapping[str, float] = {}  # of the numbers in `info`, which only evaluations show


class Envs(Protocol):
    """Environments that step together and reset themselves. Inputs and outputs are by team."""

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start new episodes, and return their observations. Environment i gets `seed + i`."""

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take actions, [slots, ...], and return what they led to and the episodes that ended."""

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far. A reset must follow."""

    def render(self) -> Any:
        """Return the first environment's picture."""

    def close(self) -> None:
        """Close all the environments."""


class InfoMetrics:
    """Collects the numbers in one episode's `info` dictionaries."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._lowest: dict[str, float] = {}
        self._highest: dict[str, float] = {}

    def add(self, key: str, value: Any) -> None:
        """Note one step's value."""
        self._last[key] = value
        self._sums[key] += value
        self._counts[key] += 1
        if value < self._lowest.get(key, math.inf):
            self._lowest[key] = value
        if value > self._highest.get(key, -math.inf):
            self._highest[key] = value

    def metrics(self) -> dict[str, float]:
        """Return each key's last value as `log/KEY`, and its mean as `log_mean/KEY`."""
        last = {f"log/{key}": float(value) for key, value in self._last.items()}
        means = {f"log_mean/{key}": self._sums[key] / count for key, count in self._counts.items()}
        # A drawn argument is given once, so its mean would only repeat it.
        return last | {key: mean for key, mean in means.items() if f"/{DRAWN}/" not in key}

    def extremes(self) -> dict[str, float]:
        """Return each key's lowest value as `log_min/KEY`, and its highest as `log_max/KEY`."""
        lowest = {f"log_min/{key}": float(value) for key, value in self._lowest.items()}
        highest = {f"log_max/{key}": float(value) for key, value in self._highest.items()}
        return lowest | highest


class EnvsWrapper:
    """The base of `Envs` that stand around others. A subclass supplies `reset` and `step`."""

    def __init__(self, envs: Envs) -> None:
        self._envs = envs

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far."""
        return self._envs.unfinished()

    def render(self) -> Any:
        """Return the first environment's picture."""
        return self._envs.render()

    def close(self) -> None:
        """Close all the environments."""
        self._envs.close()
