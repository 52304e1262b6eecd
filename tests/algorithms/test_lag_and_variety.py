"""DPPO, score centering and MASPO, against numbers worked out by hand and exact expectations."""

import math

import pytest
import torch
from pytest import approx

from treadle.algorithms.losses import LOSSES


@pytest.mark.parametrize(
    ("sampler", "learner", "if_better", "if_worse"),
    [
        (0.01, 0.15, 15, 15),  # a rare token may grow many times over
        (0.001, 0.1, 20, 20),  # up to the cap
        (0.7, 0.95, 0, 0.95 / 0.7),
        (0.7, 0.45, 0.45 / 0.7, 0),
        (0.7, 0.55, 0.55 / 0.7, 0.55 / 0.7),
    ],
)
def test_dppo_bounds_the_move_of_the_probability(sampler, learner, if_better, if_worse):
    logprobs = torch.tensor([learner] * 2).log().requires_grad_()
    advantages = torch.tensor([2.0, -2.0])
    ratios = torch.tensor([learner / sampler] * 2)
    LOSSES["dppo"](logprobs, torch.tensor([sampler] * 2).log(), ratios, advantages).sum().backward()
    assert (logprobs.grad / -advantages).tolist() == approx([if_better, if_worse], rel=1e-5)


@pytest.mark.parametrize("advantage", [3.0, -3.0, 400.0, -400.0])
@pytest.mark.parametrize("old", [0.3, 1e-2, 1e-6])
def test_maspo_fades_the_gradient_only_in_the_advantages_direction(advantage, old):
    ratios = [0.2, 0.9, 1.0, 1.5, 3.0]
    expected = []
    for ratio in ratios:
        factor = 1 + 0.03 * advantage if advantage > 0 else 1 / (1 - 0.03 * advantage)
        width = min(old**-0.3, 10) * min(max(factor, 0.1), 10)
        is_ahead = ratio > 1 if advantage > 0 else ratio < 1
        expected.append(
            ratio * math.exp(-((ratio - 1) ** 2) / (2 * width**2)) if is_ahead else ratio
        )
    logprobs = (torch.tensor(ratios) * old).log().requires_grad_()
    before, advantages = torch.full([5], math.log(old)), torch.full([5], advantage)
    LOSSES["maspo"](logprobs, before, advantages).sum().backward()
    assert (logprobs.grad / -advantage).tolist() == approx(expected, abs=1e-5)


def expected_gradient(learner, sampler, advantages, recorded, **options):
    """Every token of the vocabulary is sampled once, and weighted by the sampler's probability."""
    logits = torch.tensor(learner, dtype=torch.float64).log().requires_grad_()
    logprobs, sampler = logits.log_softmax(0), torch.tensor(sampler, dtype=torch.float64)
    losses = LOSSES["score_centering"](
        logprobs,
        logprobs.detach().exp() / sampler,
        torch.tensor(advantages),
        logprobs[:recorded].expand(len(sampler), -1),
        sampler[:recorded].log().expand(len(sampler), -1),
        **options,
    )
    return torch.autograd.grad((sampler * losses).sum(), logits)[0]


SAMPLER = [0.5, 0.3, 0.1, 0.06, 0.04]


@pytest.mark.parametrize(
    ("learner", "recorded"),
    [
        ([0.1, 0.4, 0.02, 0.4, 0.08], 5),
        # The tokens that were not recorded have one ratio, which is within the bounds or is not.
        ([0.1, 0.5, 0.2, 0.12, 0.08], 2),
        ([0.2, 0.76, 0.02, 0.012, 0.008], 2),
        ([0.75, 0.23, 0.01, 0.006, 0.004], 2),
    ],
)
def test_with_score_centering_a_constant_advantage_moves_nothing(learner, recorded):
    gradient = expected_gradient(learner, SAMPLER, [1.5] * 5, recorded)
    assert gradient.abs().max() < 1e-9
    # With no candidates nothing is subtracted.
    assert expected_gradient(learner, SAMPLER, [1.5] * 5, 0).abs().max() > 0.01


def test_where_no_token_is_dropped_score_centering_gives_the_true_gradient():
    learner, advantages = [0.3, 0.4, 0.15, 0.05, 0.1], [1.0, -2.0, 0.5, 3.0, 0.0]
    logits = torch.tensor(learner, dtype=torch.float64).log().requires_grad_()
    (true,) = torch.autograd.grad(-(logits.softmax(0) * torch.tensor(advantages)).sum(), logits)
    assert torch.allclose(expected_gradient(learner, SAMPLER, advantages, 2), true)
