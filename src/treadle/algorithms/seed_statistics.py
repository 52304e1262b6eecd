"""Sums up the scores of several seeds, as Agarwal et al. (2021) recommend."""

from collections.abc import Sequence

import numpy as np

from treadle.algorithms.estimates import Estimate

RESAMPLES = 10_000


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """Return the mean of the middle half of the scores, with its 95% percentile bootstrap interval.

    A quarter of the scores, rounded down, is left out at each end. So up to three scores give their
    plain mean. With few scores, the interval holds the truth less often than 95% of the time.
    """
    values = np.array(scores, dtype=float)
    mean = float(_middle_mean(values))
    if len(values) < 2:
        return Estimate(mean, None)
    resamples = np.random.default_rng(0).choice(values, size=(RESAMPLES, len(values)))
    low, high = np.percentile(_middle_mean(resamples), [2.5, 97.5])
    return Estimate(mean, (float(low), float(high)))


def _middle_mean(values: np.ndarray) -> np.ndarray:
    """Return the interquartile mean along the last axis."""
    count = values.shape[-1]
    cut = count // 4
    return np.sort(values)[..., cut : count - cut].mean(axis=-1)
