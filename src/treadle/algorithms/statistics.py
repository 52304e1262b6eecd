"""Estimates from an evaluation's rewards. Rows are the independent draws, so intervals are over rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of a row's samples, drawn without replacement, include a correct one (Chen et al., 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% confidence interval for the mean: Wilson's for zeros and ones, otherwise the normal approximation."""
    count = len(values)
    if count < 2:
        return None
    centre = fmean(values)
    if set(values) <= {0, 1}:
        shrink = 1 + Z**2 / count
        half = Z * math.sqrt(centre * (1 - centre) / count + (Z / (2 * count)) ** 2) / shrink
        centre = (centre + Z**2 / (2 * count)) / shrink
    else:
        half = Z * stdev(values) / math.sqrt(count)
    if all(0 <= value <= 1 for value in values):
        return max(0.0, centre - half), min(1.0, centre + half)
    return centre - half, centre + half
