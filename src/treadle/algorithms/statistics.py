"""Estimates from an evaluation's rewards. Rows are the independent draws, so intervals use rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

# The 97.5% quantiles of the normal distribution, and of Student's with 1 to 10 degrees of freedom.
Z = NormalDist().inv_cdf(0.975)
STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
RATE_PRECISION = 1e-9  # of the ends of an exact interval


def pass_at(k: int, samples: int, correct: int) -> float:
    """Return the chance that `k` of a row's samples include a correct one (Chen et al., 2021).

    They are drawn without replacement.
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the values' mean, or 0 for fewer than two values."""
    if len(values) < 2:
        return 0.0
    return stdev(values) / math.sqrt(len(values))


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return a 95% confidence interval for the mean, or None for fewer than two values.

    It is Wilson's for zeros and ones, and otherwise Student's.
    """
    count = len(values)
    if count < 2:
        return None
    mean = fmean(values)
    if set(values) <= {0, 1}:
        shrink = 1 + Z**2 / count
        centre = (mean + Z**2 / (2 * count)) / shrink
        half_width = Z * math.sqrt(mean * (1 - mean) / count + (Z / (2 * count)) ** 2) / shrink
    else:
        centre = mean
        half_width = student_t(count - 1) * stdev(values) / math.sqrt(count)
    low = centre - half_width
    high = centre + half_width
    # Wilson's interval then ends at the mean, but for rounding.
    if set(values) == {0}:
        low = 0.0
    if set(values) == {1}:
        high = 1.0
    if all(0 <= value <= 1 for value in values):
        return max(0.0, low), min(1.0, high)
    return low, high


def student_t(degrees: int) -> float:
    """Return the standard errors that a 95% interval of a mean reaches to either side."""
    if degrees <= len(STUDENT_T):
        return STUDENT_T[degrees - 1]
    # Beyond the table, a series in 1 / degrees is close enough.
    return Z + (Z**3 + Z) / (4 * degrees) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * degrees**2)


def exact_interval(count: int, total: int) -> tuple[float, float]:
    """Return Clopper and Pearson's 95% interval for the rate of an event, seen `count` times.

    It covers the true rate at least 95% of the time, also where the event is rare.
    """
    return 1 - _highest_rate(total - count, total), _highest_rate(count, total)


def _highest_rate(count: int, total: int) -> float:
    """Return the rate at which as few events as these would be seen in 2.5% of all tries."""
    if count == total:
        return 1.0
    low = count / total
    high = 1.0
    while high - low > RATE_PRECISION:
        rate = (low + high) / 2
        chance = sum(_binomial(events, total, rate) for events in range(count + 1))
        if chance > 0.025:
            low = rate
        else:
            high = rate
    return high


def _binomial(events: int, total: int, rate: float) -> float:
    log_ways = math.lgamma(total + 1) - math.lgamma(events + 1) - math.lgamma(total - events + 1)
    return math.exp(log_ways + events * math.log(rate) + (total - events) * math.log1p(-rate))
