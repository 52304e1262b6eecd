"""Against the papers' sums, written out for one step of one lane at a time."""

import itertools
import math

import pytest
import torch

from treadle.algorithms.returns import gae, n_step, vtrace

STEPS, LANES, GAMMA = 12, 5, 0.9
PLACES = list(itertools.product(range(STEPS), range(LANES)))


def rollout(seed):
    generator = torch.Generator().manual_seed(seed)
    rewards, values, next_values, log_ratios = torch.randn(
        4, STEPS, LANES, generator=generator, dtype=torch.float64
    )
    goes_on = torch.rand(STEPS, LANES, generator=generator) > 0.25
    next_values[:-1] = torch.where(goes_on[:-1], values[1:], next_values[:-1])
    return rewards, values, next_values, goes_on, log_ratios.exp()


def rest_of_episode(goes_on, step, lane):
    return range(step, next((t for t in range(step, STEPS) if not goes_on[t, lane]), STEPS - 1) + 1)


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_gae(lam):
    rewards, values, next_values, goes_on, _ = rollout(0)
    advantages, targets = gae(rewards, values, next_values, goes_on, GAMMA, lam)
    errors = rewards + GAMMA * next_values - values
    for step, lane in PLACES:
        expected = sum(
            (GAMMA * lam) ** (t - step) * errors[t, lane]
            for t in rest_of_episode(goes_on, step, lane)
        )
        assert advantages[step, lane] == pytest.approx(expected)
        assert targets[step, lane] == pytest.approx(expected + values[step, lane])


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_vtrace(lam):
    rewards, values, next_values, goes_on, ratios = rollout(1)
    advantages, targets = vtrace(rewards, values, next_values, goes_on, ratios, GAMMA, lam)
    errors = rewards + GAMMA * next_values - values

    def target(step, lane):
        return values[step, lane] + sum(
            math.prod(GAMMA * lam * min(1, ratios[i, lane]) for i in range(step, t))
            * min(1, ratios[t, lane])
            * errors[t, lane]
            for t in rest_of_episode(goes_on, step, lane)
        )

    for step, lane in PLACES:
        following = next_values[step, lane]
        if len(rest_of_episode(goes_on, step, lane)) > 1:
            following = lam * target(step + 1, lane) + (1 - lam) * following
        expected = min(1, ratios[step, lane]) * (
            rewards[step, lane] + GAMMA * following - values[step, lane]
        )
        assert targets[step, lane] == pytest.approx(target(step, lane))
        assert advantages[step, lane] == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 3, 50])
def test_n_step(n):
    rewards, _, _, goes_on, _ = rollout(2)
    sums, counts = n_step(rewards, goes_on, GAMMA, n)
    for step, lane in PLACES:
        steps = rest_of_episode(goes_on, step, lane)[:n]
        assert counts[step, lane] == len(steps)
        assert sums[step, lane] == pytest.approx(
            sum(GAMMA ** (t - step) * rewards[t, lane] for t in steps)
        )
