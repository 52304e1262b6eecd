import itertools
import random

import pytest
from pytest import approx

from treadle.algorithms.schedules import lr_factor
from treadle.algorithms.statistics import interval, pass_at


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, factors):
    assert [lr_factor(schedule, step, 6, 2) for step in range(1, 7)] == approx(
        [0.5, 1, *factors], abs=1e-4
    )


@pytest.mark.parametrize(("k", "correct"), list(itertools.product((1, 2, 6), (0, 2, 6))))
def test_pass_at_k_counts_subsets(k, correct):
    subsets = list(itertools.combinations(range(6), k))
    assert pass_at(k, 6, correct) == approx(
        sum(min(subset) < correct for subset in subsets) / len(subsets)
    )


def test_wilson_interval():
    assert interval([1] * 8 + [0] * 2) == approx((0.4902, 0.9433), abs=1e-4)
    assert interval([0] * 20) == approx((0, 0.1611), abs=1e-4)
    assert interval([1]) is None


@pytest.mark.parametrize("rows", [3, 12, 60])
def test_the_interval_covers_the_true_mean_about_95_times_in_100(rows):
    rng = random.Random(0)
    intervals = [interval([rng.gauss(3, 2) for _ in range(rows)]) for _ in range(400)]
    assert 0.92 < sum(low < 3 < high for low, high in intervals) / 400 < 0.98
