"""How far a search may go."""

import math
import time

from treadle.config.tuning import SearchSettings


class Budget:
    """Counts a search's trials and its time, over all the commands that have worked on it."""

    def __init__(self, settings: SearchSettings, default_trials: int, seconds: float) -> None:
        """`seconds` is the time that the search has taken before this command."""
        self.trials = settings.trials or (math.inf if settings.minutes else default_trials)
        self._minutes = settings.minutes or math.inf
        self._started_at = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        """Return the time that the search has taken."""
        return time.monotonic() - self._started_at

    def allows_more(self, trials: int) -> bool:
        """Say whether another trial may start, after that many."""
        return trials < self.trials and self.seconds < 60 * self._minutes

    def __str__(self) -> str:
        limits = []
        if math.isfinite(self.trials):
            limits.append(f"{self.trials} trials")
        if math.isfinite(self._minutes):
            limits.append(f"{self._minutes:g} min")
        return " or ".join(limits)
