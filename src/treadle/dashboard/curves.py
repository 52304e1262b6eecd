"""Curves: short enough to draw, averaged over seeds, and extrapolated."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.algorithms.statistics import student_t

MOST_POINTS = 300
LEAST_FOR_A_FIT = 6
REACH = 2  # of an extrapolation, in lengths of the run


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def to_json(self) -> dict[str, list[float]]:
        return {
            key: _rounded(values) for key, values in self._asdict().items() if values is not None
        }


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.9g}") for value in values]


def known(x: np.ndarray, y: np.ndarray) -> Curve:
    return Curve(x[is_known := ~np.isnan(y)], y[is_known])


def thinned(curve: Curve, most: int = MOST_POINTS) -> Curve:
    """Neighbours become their mean. Their range is kept, so that a spike stays in sight."""
    if len(curve.x) <= most:
        return curve
    firsts = np.arange(0, len(curve.x), math.ceil(len(curve.x) / most))
    x, y = (
        np.add.reduceat(own, firsts) / np.diff(firsts, append=len(own))
        for own in (curve.x, curve.y)
    )
    return Curve(x, y, np.minimum.reduceat(curve.y, firsts), np.maximum.reduceat(curve.y, firsts))


def averaged(curve: Curve, most: int = MOST_POINTS) -> Curve:
    """Thinned, without the range."""
    return Curve(*thinned(curve, most)[:2])


def over_seeds(curves: Sequence[Curve]) -> Curve:
    """The mean with its 95% confidence interval, on the stretch that all of them cover."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    values = np.array([np.interp(x, curve.x, curve.y) for curve in curves])
    x, values = x[:: (every := len(x) // (2 * MOST_POINTS) + 1)], values[:, ::every]
    half = student_t(len(curves) - 1) * values.std(0, ddof=1) / math.sqrt(len(curves))
    return Curve(x, values.mean(0), values.mean(0) - half, values.mean(0) + half)


class Sigmoid(NamedTuple):
    """ScaleRL's curve (arXiv 2510.13786)."""

    start: float
    ceiling: float
    middle: float  # the compute at half of the gain
    steepness: float

    def at(self, compute: np.ndarray) -> np.ndarray:
        return self.start + (self.ceiling - self.start) * _share(
            compute, self.middle, self.steepness
        )


def _share(compute: np.ndarray, middle: Any, steepness: Any) -> np.ndarray:
    power = (np.maximum(compute, 0) / middle) ** steepness
    return power / (1 + power)


def fit_sigmoid(curve: Curve) -> Sigmoid | None:
    """Least squares: a search over the middle and the steepness, for each of which the ceiling follows linearly."""
    if len(curve.x) < LEAST_FOR_A_FIT or curve.x[-1] <= 0:
        return None
    start, gain = curve.y[0], curve.y - curve.y[0]
    is_a_rate = curve.y.min() >= 0 and curve.y.max() <= 1
    room = (-start, 1 - start) if is_a_rate else (-np.inf, np.inf)
    bounds = whole = np.log([[curve.x[-1] / 1000, curve.x[-1] * 10], [0.25, 12]])
    for _ in range(4):  # each grid lies around the best of the last
        grid = np.meshgrid(*np.exp(np.linspace(bounds[:, 0], bounds[:, 1], 41)).T)
        middles, steepnesses = (own.reshape(-1, 1) for own in grid)
        shares = _share(curve.x, middles, steepnesses)  # [candidates, points]
        gains = np.clip(shares @ gain / np.square(shares).sum(1), *room)
        best = np.square(gains[:, None] * shares - gain).sum(1).argmin()
        around = np.log([middles[best], steepnesses[best]]) + np.diff(bounds) * [-0.1, 0.1]
        bounds = np.clip(around, whole[:, :1], whole[:, 1:])
    return Sigmoid(
        float(start), float(start + gains[best]), middles[best].item(), steepnesses[best].item()
    )


def extrapolation(curve: Curve) -> dict[str, Any] | None:
    if not (fit := fit_sigmoid(curve)):
        return None
    seen, beyond = (
        np.linspace(curve.x[0], end := curve.x[-1], 60),
        np.linspace(end, REACH * end, 60),
    )
    lines = {
        name: Curve(x, fit.at(x)).to_json() for name, x in (("seen", seen), ("beyond", beyond))
    }
    return fit._asdict() | lines | {"is_past_middle": bool(end > fit.middle)}
