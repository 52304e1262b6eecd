"""The setting `credit.duration_cap`: slow actions count for more (arXiv 2509.01684).

Asynchronous sampling sees more of the quick actions, and this works against that bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from treadle.lm.learner.packing import ByToken
from treadle.lm.trajectory import Call, Trajectory


@dataclass(frozen=True)
class DurationWeighting:
    """Multiplies a turn's advantage by its seconds over the batch's mean, up to `cap`."""

    cap: float

    def __call__(self, advantages: ByToken, episodes: Sequence[Trajectory]) -> ByToken:
        """Return the weighted advantages. A call that was not timed keeps its own."""
        seconds: dict[Call, float] = {}
        for episode in episodes:
            for index, turn in episode.turns.items():
                seconds[episode.calls[index]] = turn.seconds
        if not any(seconds.values()):
            return advantages

        mean = fmean(seconds.values())
        weighted = {}
        for call, values in advantages.items():
            relative_duration = seconds.get(call, mean) / mean
            weighted[call] = values * min(relative_duration, self.cap)
        return weighted
