"""The setting `high_entropy_share`: routine calls are not trained on (DART, arXiv 2509.23866)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.lm.learner.logprob_model import ENTROPY
from treadle.lm.learner.packing import ByToken
from treadle.lm.trajectory import Call

# Entropies this close count as equal, so that equal calls are kept or dropped together.
TIE = 1e-5


@dataclass(frozen=True)
class EntropyFilter:
    """Keeps the `share` of a group's calls that have the highest mean entropy."""

    share: float

    def __call__(self, calls: Sequence[Call], scores: ByToken) -> list[Call]:
        """Return the calls to leave out."""
        entropies = {call: scores[call][:, ENTROPY].mean() for call in calls}
        count_kept = math.ceil(self.share * len(calls))
        lowest_kept = sorted(entropies.values())[-count_kept]
        return [call for call in calls if entropies[call] < lowest_kept - TIE]
