"""The stopping rule, on simulated runs whose true curves are known."""

import random
from statistics import NormalDist, fmean, median

import numpy as np
import pytest

from treadle.runtime.metrics.stopping import (
    Progress,
    RowScores,
    StoppingRule,
    StopReason,
    step_to_deliver,
)

NORMAL = NormalDist()
SEEDS = range(5)


def simulate(corners, seed, scale=1.0):
    """Return the last step, why it was, the number of validations, and the delivered accuracy.

    `corners` has the true accuracy at some steps. Each row has a difficulty, which it keeps.
    """
    generator = random.Random(seed)
    difficulties = [generator.gauss(0, 0.9) for _ in range(50)]

    def accuracy(step):
        return float(np.interp(step, list(corners), list(corners.values())))

    def reward(difficulty, step):
        return scale * (difficulty + generator.gauss(0, 0.436) < NORMAL.inv_cdf(accuracy(step)))

    def validate(step):
        return RowScores(step, [reward(difficulty, step) for difficulty in difficulties])

    rule = StoppingRule(interval=10, full_marks=scale)
    progress = Progress([validate(0)], {})
    for step in range(1, 501):
        rows = [generator.gauss(0, 0.9) for _ in range(8)]
        progress.training[step] = fmean(reward(row, step - 1) for row in rows for _ in range(4))
        if rule.is_validation_due(progress, step):
            progress.validations.append(validate(step))
            reason = rule.reason_to_stop(progress)
            if reason:
                delivered = accuracy(step_to_deliver(progress.validations))
                return step, reason, len(progress.validations), delivered
    raise AssertionError("the run never stopped")


@pytest.mark.parametrize(
    ("corners", "least"),
    [
        pytest.param({0: 0.01, 30: 0.01, 45: 0.1, 75: 0.97}, 0.95, id="a flat start"),
        pytest.param({0: 0.1, 15: 0.9, 55: 0.98}, 0.95, id="a slow rise"),
        pytest.param({0: 0.001, 5: 0.14, 45: 0.14, 80: 0.95}, 0.93, id="one answer at first"),
        pytest.param({0: 0.2, 20: 0.8, 35: 0.8, 38: 0.1}, 0.75, id="a collapse"),
    ],
)
def test_the_worst_seed_gets_a_good_model(corners, least):
    assert min(simulate(corners, seed)[3] for seed in SEEDS) >= least


def test_a_solved_task_stops_soon_and_is_validated_rarely():
    for seed in SEEDS:
        steps, reason, validations, _ = simulate({0: 0.1, 15: 0.999}, seed)
        assert reason == StopReason.SOLVED
        assert steps <= 35
        assert validations <= 4


def test_a_run_that_learns_nothing_gives_up_but_not_at_once():
    assert 80 <= median(simulate({0: 0.3}, seed)[0] for seed in SEEDS) <= 120


@pytest.mark.parametrize("scale", [2**-10, 2**10])
def test_the_scale_of_the_reward_changes_nothing(scale):
    corners = {0: 0.2, 20: 0.7}
    assert simulate(corners, 0, scale) == simulate(corners, 0)


@pytest.mark.parametrize(("lost_rows", "step"), [(0, 20), (2, 20), (8, 10)])
def test_the_later_model_wins_unless_it_is_clearly_worse(lost_rows, step):
    def scores(step, right):
        return RowScores(step, [1.0] * right + [0.0] * (50 - right))

    assert step_to_deliver([scores(0, 5), scores(10, 45), scores(20, 45 - lost_rows)]) == step


@pytest.mark.parametrize(
    ("first", "later", "training"),
    [
        ([-100.0] + [0.0] * 49, [1.0] + [0.0] * 49, [0.02] * 20),
        ([10.0] * 50, [10.0] * 50, [12 + 0.7 * step for step in range(20)]),
    ],
    ids=["one large penalty", "training is above validation"],
)
def test_an_odd_scale_of_reward_does_not_look_solved(first, later, training):
    validations = [RowScores(0, first), RowScores(10, later), RowScores(20, later)]
    progress = Progress(validations, dict(enumerate(training, start=1)))
    assert StoppingRule(interval=10).reason_to_stop(progress) is None


@pytest.mark.parametrize(
    ("rewards", "training", "reason"),
    [
        ([1.0] * 50, 0.9, StopReason.SOLVED),
        ([1.0] * 20, 0.99, StopReason.SOLVED),
        ([1.0] * 20, 0.9, None),
        ([1.0] * 45 + [0.9] * 5, 0.99, None),
    ],
    ids=["two validations", "training agrees", "too few rows", "partial credit hides faults"],
)
def test_a_task_is_solved_only_if_next_to_every_row_is(rewards, training, reason):
    start = RowScores(0, [0.0] * len(rewards))
    validations = [start, RowScores(6, rewards), RowScores(12, rewards)]
    progress = Progress(validations, dict.fromkeys(range(1, 13), training))
    assert StoppingRule(interval=6).reason_to_stop(progress) == reason
