"""Which rows to sample: each gets a weight, and a round is drawn in proportion to the weights."""

from dataclasses import dataclass

import numpy as np

from treadle.lm.methods import Method
from treadle.lm.strategies.base import Strategy
from treadle.lm.strategies.history import Candidates
from treadle.runtime.settings import Share


def drop_solved(pass_rates: np.ndarray, visits: np.ndarray, *, solved: Share = 0.9) -> np.ndarray:
    """Give solved rows no weight, and let the others come up about once an epoch."""
    # An untried row's rate is NaN, and compares as false.
    is_unsolved = ~(pass_rates >= solved)
    fewest_visits = visits[is_unsolved].min(initial=visits.max())
    visits_ahead = (visits - fewest_visits).clip(0, 2)
    return np.where(is_unsolved, 1e-6**visits_ahead, 0.0)


@dataclass
class Selector(Strategy):
    """Weighs rows with a function, which is a table's entry or the user's own."""

    method: Method

    def weigh(self, candidates: Candidates) -> np.ndarray:
        """Call the function, and check that it returns a weight for each candidate."""
        result = self.method({name: getattr(candidates, name) for name in self.method.inputs})
        try:
            weights = np.asarray(result, float)
        except (TypeError, ValueError):
            raise self.method.fault(f"must return numbers, and returned {result!r:.80}.") from None
        count = len(candidates.numbers)
        if weights.shape != (count,):
            raise self.method.fault(
                f"must return a weight for each of {count} rows, and returned the shape "
                f"{list(weights.shape)}."
            )
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise self.method.fault(
                "gave a weight that is negative or not finite. pass_rates is NaN for untried rows."
            )
        return weights
