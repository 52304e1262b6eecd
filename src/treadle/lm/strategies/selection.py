"""Which rows: each gets a weight, and a round is drawn in proportion to the weights."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from treadle.lm.methods import Method
from treadle.lm.strategies.base import Strategy
from treadle.lm.strategies.history import Candidates
from treadle.runtime.settings import Share


def dots(
    expected: np.ndarray,
    *,
    target: Share = 0.5,
    temperature: Annotated[float, Field(ge=1e-3)] = 0.05,
) -> np.ndarray:
    distances = abs(expected - target)
    return np.exp((distances.min() - distances) / temperature)


def hard_focus(pass_rates: np.ndarray, *, share: Share = 0.25) -> np.ndarray:
    """Half of the draws go to the hardest `share` of the rows that were tried, and half to new ones."""
    is_new = np.isnan(pass_rates)
    is_hard = pass_rates <= (0 if is_new.all() else np.nanquantile(pass_rates, share))
    return is_hard / max(1, is_hard.sum()) + is_new / max(1, is_new.sum())


def drop_solved(pass_rates: np.ndarray, visits: np.ndarray, *, solved: Share = 0.9) -> np.ndarray:
    """The others still come about once an epoch."""
    is_open = ~(pass_rates >= solved)
    return is_open * 1e-6 ** (visits - visits[is_open].min(initial=visits.max())).clip(0, 2)


@dataclass
class Selector(Strategy):
    """Any such function."""

    method: Method

    def weigh(self, candidates: Candidates) -> np.ndarray:
        result = self.method({name: getattr(candidates, name) for name in self.method.inputs})
        try:
            weights = np.asarray(result, float)
        except (TypeError, ValueError):
            raise self.method.fault(f"must return numbers, and returned {result!r:.80}.") from None
        if (shape := list(weights.shape)) != [count := len(candidates.numbers)]:
            raise self.method.fault(
                f"must return a weight for each of {count} rows, and returned the shape {shape}."
            )
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise self.method.fault(
                "gave a weight that is negative or not finite. pass_rates is NaN for untried rows."
            )
        return weights
