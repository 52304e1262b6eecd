"""Steps environments at a steady rate, as a real machine needs."""

import time
from collections.abc import Mapping

import numpy as np

from treadle.control.envs.steps import Envs, EnvsWrapper, EpisodeOutcome, Step
from treadle.control.spaces import Arrays

LATE_PERIODS = 1.5  # between two actions, from which on the second counts as late


class PacedEnvs(EnvsWrapper):
    """Holds each step back until it is due, at `rate` steps a second.

    It waits only as far as the environment does not. After a late action the schedule starts anew,
    so that the next actions do not hurry to catch up.
    """

    def __init__(self, envs: Envs, rate: float) -> None:
        super().__init__(envs)
        self._period = 1 / rate  # seconds
        self._gaps: list[float] = []
        self._due_at = 0.0
        self._last_action_at: float | None = None

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Reset the environments. The time that this takes is no gap between actions."""
        self._last_action_at = None
        return self._envs.reset(seed)

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Wait until the actions are due, and take them."""
        time.sleep(max(0, self._due_at - time.monotonic()))
        now = time.monotonic()
        if self._last_action_at is not None:
            self._gaps.append(now - self._last_action_at)
        is_late = now - self._due_at >= (LATE_PERIODS - 1) * self._period
        if is_late:
            self._due_at = now
        self._due_at += self._period

        steps, episodes = self._envs.step(actions)
        # A step that ends an episode includes a reset, which takes the time that it takes.
        self._last_action_at = None if episodes else now
        return steps, episodes

    def take_gaps(self) -> list[float]:
        """Return the seconds from each action to the next, since this was last called."""
        gaps = self._gaps
        self._gaps = []
        return gaps
