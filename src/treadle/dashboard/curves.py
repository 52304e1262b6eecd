"""Makes curves short enough to draw, averages them over seeds, and extrapolates them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.algorithms.statistics import student_t

MAX_POINTS = 300
# Fewer points, such as the scores before and after, say nothing of the steps between them.
MIN_POINTS_TO_INTERPOLATE = 4
MIN_POINTS_FOR_FIT = 6
FIT_GRID_SIZE = 41
FIT_ROUNDS = 4
FITTED_LINE_POINTS = 60
# An extrapolation ends at this multiple of the run's length.
EXTRAPOLATION_FACTOR = 2


class Curve(NamedTuple):
    """Points to draw, and perhaps a band around them. Each array has the shape [points]."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def to_json(self) -> dict[str, list[float]]:
        """Return the arrays that are present, as lists rounded to nine digits."""
        lists = {}
        for name, values in self._asdict().items():
            if values is not None:
                lists[name] = [float(f"{value:.9g}") for value in values]
        return lists


def known_points(x: np.ndarray, y: np.ndarray) -> Curve:
    """Return the curve of the points whose `y` is not NaN."""
    is_known = ~np.isnan(y)
    return Curve(x[is_known], y[is_known])


def reaching_over(curve: Curve, first: float | None, last: float | None) -> Curve:
    """Return the points in a range, and a further one at each end that has no point on it.

    So a line whose points are far apart still crosses a range that lies between two of them.
    """
    start = 0
    end = len(curve.x)
    if first is not None:
        start = max(0, int(np.searchsorted(curve.x, first, side="right")) - 1)
    if last is not None:
        end = int(np.searchsorted(curve.x, last)) + 1
    return Curve(curve.x[start:end], curve.y[start:end])


def thinned(curve: Curve, max_points: int = MAX_POINTS) -> Curve:
    """Replace neighbours by their mean. Their range is the band, so that a spike stays in sight."""
    length = len(curve.x)
    if length <= max_points:
        return curve
    bin_starts = np.arange(0, length, math.ceil(length / max_points))
    bin_sizes = np.diff(bin_starts, append=length)
    return Curve(
        x=np.add.reduceat(curve.x, bin_starts) / bin_sizes,
        y=np.add.reduceat(curve.y, bin_starts) / bin_sizes,
        low=np.minimum.reduceat(curve.y, bin_starts),
        high=np.maximum.reduceat(curve.y, bin_starts),
    )


def averaged(curve: Curve, max_points: int = MAX_POINTS) -> Curve:
    """Return the thinned curve without a band."""
    shorter = thinned(curve, max_points)
    return Curve(shorter.x, shorter.y)


def over_seeds(curves: Sequence[Curve], last: float | None = None) -> Curve:
    """Return the mean with its 95% confidence interval, by default as far as all curves go.

    A curve that ends before `last` goes on with its last value.
    """
    first = max(curve.x[0] for curve in curves)
    if last is None:
        last = min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    for curve in curves:
        if len(curve.x) < MIN_POINTS_TO_INTERPOLATE:
            is_known = np.isin(x, curve.x) | (x > curve.x[-1])
            x = x[is_known | (x == last)]
    stride = len(x) // (2 * MAX_POINTS) + 1
    # Counting back from the end keeps the last point, whose value is reported.
    x = x[::-stride][::-1]

    values = np.array([np.interp(x, curve.x, curve.y) for curve in curves])  # [seeds, points]
    mean = values.mean(axis=0)
    seeds = len(curves)
    margin = student_t(seeds - 1) * values.std(axis=0, ddof=1) / math.sqrt(seeds)
    return Curve(x, mean, low=mean - margin, high=mean + margin)


class Sigmoid(NamedTuple):
    """ScaleRL's curve of reward against compute (arXiv 2510.13786)."""

    start: float
    ceiling: float
    # The compute at which half of the gain has been made.
    middle: float
    steepness: float

    def at(self, compute: np.ndarray) -> np.ndarray:
        """Return the reward that the curve predicts for each amount of compute."""
        share = _share_of_gain(compute, self.middle, self.steepness)
        return self.start + (self.ceiling - self.start) * share


def fit_sigmoid(curve: Curve) -> Sigmoid | None:
    """Fit a sigmoid by least squares, or return None if the curve is too short.

    The middle and the steepness are searched for on finer and finer grids. Unlike a gradient
    method, that needs no first guess, and gives an answer for a flat or noisy curve too.
    """
    if len(curve.x) < MIN_POINTS_FOR_FIT or curve.x[-1] <= 0:
        return None

    # The rows are the middle and the steepness, and the columns their lower and upper bounds.
    widest_log_bounds = np.log([[curve.x[-1] / 1000, curve.x[-1] * 10], [0.25, 12]])
    log_bounds = widest_log_bounds
    for _ in range(FIT_ROUNDS):
        best = _best_on_grid(curve, log_bounds)
        # The next grid lies around the best point, and is a fifth as wide.
        centre = np.log([[best.middle], [best.steepness]])
        log_bounds = centre + np.diff(log_bounds) * [-0.1, 0.1]
        log_bounds = np.clip(log_bounds, widest_log_bounds[:, :1], widest_log_bounds[:, 1:])
    return best


def extrapolation(curve: Curve) -> dict[str, Any] | None:
    """Return the fitted sigmoid, with its line over the run and its line beyond."""
    fit = fit_sigmoid(curve)
    if fit is None:
        return None
    end = curve.x[-1]
    seen = np.linspace(curve.x[0], end, FITTED_LINE_POINTS)
    beyond = np.linspace(end, EXTRAPOLATION_FACTOR * end, FITTED_LINE_POINTS)
    return {
        **fit._asdict(),
        "seen": Curve(seen, fit.at(seen)).to_json(),
        "beyond": Curve(beyond, fit.at(beyond)).to_json(),
        "is_past_middle": bool(end > fit.middle),
    }


def _best_on_grid(curve: Curve, log_bounds: np.ndarray) -> Sigmoid:
    """Return the sigmoid with the least squared error on a grid of middles and steepnesses."""
    log_axes = np.linspace(log_bounds[:, 0], log_bounds[:, 1], FIT_GRID_SIZE)  # [grid size, 2]
    middle_axis, steepness_axis = np.exp(log_axes).T
    middle_grid, steepness_grid = np.meshgrid(middle_axis, steepness_axis)
    middles = middle_grid.reshape(-1, 1)  # [candidates, 1]
    steepnesses = steepness_grid.reshape(-1, 1)  # [candidates, 1]

    start = curve.y[0]
    observed_gains = curve.y - start  # [points]
    shares = _share_of_gain(curve.x, middles, steepnesses)  # [candidates, points]
    # The curve is linear in its total gain, so the best gain has a closed form.
    total_gains = shares @ observed_gains / np.square(shares).sum(axis=1)  # [candidates]
    if curve.y.min() >= 0 and curve.y.max() <= 1:
        # The metric looks like a rate, whose ceiling lies between 0 and 1 too.
        total_gains = np.clip(total_gains, -start, 1 - start)

    errors = np.square(total_gains[:, None] * shares - observed_gains).sum(axis=1)
    best = errors.argmin()
    return Sigmoid(
        start=float(start),
        ceiling=float(start + total_gains[best]),
        middle=middles[best].item(),
        steepness=steepnesses[best].item(),
    )


def _share_of_gain(
    compute: np.ndarray, middle: float | np.ndarray, steepness: float | np.ndarray
) -> np.ndarray:
    """Return how much of the total gain has been made, from 0 to 1."""
    power = (np.maximum(compute, 0) / middle) ** steepness
    return power / (1 + power)
