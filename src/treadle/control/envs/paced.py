"""Steps environments at a steady rate, as a real machine needs."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.control.envs.steps import Envs, Episode, Step
from treadle.control.spaces import Arrays

LATE = 1.5  # periods between two actions


class Paced:
    """It waits only as far as the environment does not. After a late action the beat starts anew."""

    def __init__(self, envs: Envs, rate: float) -> None:
        self._envs, self._period, self._gaps = envs, 1 / rate, list[float]()
        self._due = 0.0
        self._last: float | None = None  # when the action before was sent

    def reset(self, seed: int) -> dict[str, Arrays]:
        self._last = None
        return self._envs.reset(seed)

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        time.sleep(max(0, self._due - time.monotonic()))
        now = time.monotonic()
        self._gaps += [now - self._last] if self._last else []
        self._due = (
            self._due if now - self._due < (LATE - 1) * self._period else now
        ) + self._period
        steps, episodes = self._envs.step(actions)
        self._last = None if episodes else now  # a reset takes the time that it takes
        return steps, episodes

    def take_gaps(self) -> list[float]:
        """The seconds from each action to the next, since this was last asked."""
        gaps, self._gaps = self._gaps, []
        return gaps

    def unfinished(self) -> Episode:
        return self._envs.unfinished()

    def render(self) -> Any:
        return self._envs.render()

    def close(self) -> None:
        self._envs.close()
