"""Mean rewards over one or several sets of rows, and gains on the same rows, with intervals."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

from treadle.algorithms.statistics import Z, interval, student_t

# Rewards that differ by less than this are taken to be equal.
TOLERANCE = 1e-9

# Each row's reward, by the name of its set.
RewardsBySet = Mapping[str, Sequence[float]]


class Estimate(NamedTuple):
    """A mean over rows, with its 95% interval. A single row gives no interval."""

    mean: float
    interval: tuple[float, float] | None

    @property
    def is_clearly_positive(self) -> bool:
        """Say whether all of the interval is above 0."""
        return self.interval is not None and self.interval[0] > TOLERANCE

    @property
    def is_clearly_negative(self) -> bool:
        """Say whether all of the interval is below 0."""
        return self.interval is not None and self.interval[1] < -TOLERANCE


def estimate(values: RewardsBySet) -> Estimate:
    """Return the mean of the sets' means, in which each set counts the same."""
    sets = list(values.values())
    mean = fmean(fmean(rows) for rows in sets)
    if len(sets) == 1:
        return Estimate(mean, interval(sets[0]))
    fewest_rows = min(map(len, sets))
    if fewest_rows < 2:
        return Estimate(mean, None)
    reach = student_t(fewest_rows - 1) * _standard_error(sets)
    low = mean - reach
    high = mean + reach
    if all(0 <= value <= 1 for rows in sets for value in rows):
        return Estimate(mean, (max(0.0, low), min(1.0, high)))
    return Estimate(mean, (low, high))


def differences(before: RewardsBySet, after: RewardsBySet) -> RewardsBySet:
    """Return what each row has gained."""
    return {
        name: [new - old for old, new in zip(before[name], after[name], strict=True)]
        for name in after
    }


def paired_estimate(gains: RewardsBySet) -> Estimate:
    """Return the mean of the rows' gains, in which each set counts the same."""
    sets = list(gains.values())
    mean = fmean(fmean(rows) for rows in sets)
    fewest_rows = min(map(len, sets))
    if fewest_rows < 2:
        return Estimate(mean, None)
    if all(set(rows) <= {-1, 0, 1} for rows in sets):
        return Estimate(mean, _interval_of_wins_and_losses(sets))
    reach = student_t(fewest_rows - 1) * _standard_error(sets)
    return Estimate(mean, (mean - reach, mean + reach))


def _standard_error(sets: Sequence[Sequence[float]]) -> float:
    return math.sqrt(sum(variance(rows) / len(rows) for rows in sets)) / len(sets)


def _interval_of_wins_and_losses(sets: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the interval of Agresti and Min (2005), for rows that are each right or wrong.

    It adds half a row of each of the four outcomes, so rows that all agree still leave some doubt.
    """
    centres = []
    variances = []
    for gains in sets:
        rows = len(gains) + 2
        wins = gains.count(1) + 0.5
        losses = gains.count(-1) + 0.5
        centres.append((wins - losses) / rows)
        variances.append((wins + losses - (wins - losses) ** 2 / rows) / rows**2)
    centre = fmean(centres)
    reach = Z * math.sqrt(sum(variances)) / len(sets)
    return max(-1.0, centre - reach), min(1.0, centre + reach)
