"""The interface of all environments, in which no transition crosses from one episode to the next."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle.control.spaces import Arrays


class Step(NamedTuple):
    """What one team's actions led to. Each array is [lanes]."""

    observations: Arrays  # to act on next
    rewards: np.ndarray
    valid: np.ndarray  # false where the action was ignored, or its agent is not in play
    ended: np.ndarray
    terminated: np.ndarray  # ended, and not just cut off
    finals: Arrays | None  # the last observations of the lanes that ended, if any did
    overrides: Mapping[
        int, np.ndarray
    ] = {}  # by lane: what a person did in place of its action, flat
    lingers: bool = False  # the lanes that ended still show their last observation, and ignore their next action


class Episode(NamedTuple):
    reward: float  # the return; with several agents, the mean of theirs
    length: int
    truncated: bool
    metrics: dict[str, float]  # by metric
    env: int = 0  # which of the environments it ran in


class Envs(Protocol):
    """Environments that step together and reset themselves. Everything is by team."""

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Environment number i gets `seed + i`."""

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        """And the episodes that have just ended."""

    def unfinished(self) -> Episode:
        """The first environment's episode so far, before a reset."""

    def render(self) -> Any:
        """The first environment's picture."""

    def close(self) -> None: ...


class InfoFigures:
    """The numbers in one episode's `info`s."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

    def add(self, key: str, value: Any) -> None:
        self._last[key] = value
        self._sums[key] += value
        self._counts[key] += 1

    def metrics(self) -> dict[str, float]:
        last = {f"log/{key}": float(value) for key, value in self._last.items()}
        return last | {
            f"log_mean/{key}": self._sums[key] / count for key, count in self._counts.items()
        }
