import itertools
import random

import pytest
import torch
from pytest import approx

from treadle.algorithms.advantages import group_advantages
from treadle.algorithms.losses import CORRECTIONS, importance_ratios, kl_to_reference, policy_gradient
from treadle.algorithms.schedules import lr_factor
from treadle.algorithms.statistics import interval, pass_at


def test_grpo_advantages():
    assert group_advantages(torch.tensor([1.0, 0, 0, 0])).tolist() == approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("rewards", [[0.7], [0.1] * 3, [0.0] * 5, [0.1 + 0.2, 0.3]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_advantages(torch.tensor(rewards, dtype=torch.float64)).tolist() == [0] * len(rewards)


def test_the_corrected_gradient_of_a_perturbed_sampler_is_the_true_one_on_a_bandit():
    logits = torch.tensor([0.3, -0.2, 0.9], requires_grad=True)
    rewards, sampler = torch.tensor([1.0, -2.0, 0.5]), (logits.detach() + torch.tensor([0.3, -0.3, 0])).softmax(0)
    (true,) = torch.autograd.grad(-(logits.softmax(0) * rewards).sum(), logits)
    logprobs = logits.log_softmax(0)
    losses = policy_gradient(logprobs, rewards, importance_ratios(logprobs, sampler.log()))
    (expected_under_sampler,) = torch.autograd.grad((sampler * losses).sum(), logits)
    assert torch.allclose(expected_under_sampler, true, atol=1e-6)


@pytest.mark.parametrize(("correction", "expected"), [("truncate", [0, 2]), ("mask", [0, 0])])
def test_huge_log_ratios_leave_gradients_finite(correction, expected):
    logprobs, other = torch.tensor([-100.0, 0.0], requires_grad=True), torch.tensor([0.0, -100.0])
    weights = CORRECTIONS[correction](importance_ratios(logprobs, other), 2)
    (policy_gradient(logprobs, torch.ones(2), weights) + kl_to_reference(logprobs, other)).sum().backward()
    assert weights.tolist() == approx(expected)
    assert logprobs.grad.isfinite().all()


def test_the_kl_estimate_is_unbiased():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
    estimate = (policy * kl_to_reference(policy.log(), reference.log())).sum()
    assert estimate.item() == approx((policy * (policy / reference).log()).sum().item())


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, factors):
    assert [lr_factor(schedule, step, 6, 2) for step in range(1, 7)] == approx([0.5, 1, *factors], abs=1e-4)


@pytest.mark.parametrize(("k", "correct"), list(itertools.product((1, 2, 6), (0, 2, 6))))
def test_pass_at_k_counts_subsets(k, correct):
    subsets = list(itertools.combinations(range(6), k))
    assert pass_at(k, 6, correct) == approx(sum(min(subset) < correct for subset in subsets) / len(subsets))


def test_wilson_interval():
    assert interval([1] * 8 + [0] * 2) == approx((0.4902, 0.9433), abs=1e-4)
    assert interval([0] * 20) == approx((0, 0.1611), abs=1e-4)
    assert interval([1]) is None


def test_the_interval_covers_the_true_mean_about_95_times_in_100():
    rng = random.Random(0)
    intervals = [interval([rng.gauss(3, 2) for _ in range(60)]) for _ in range(400)]
    assert 0.92 < sum(low < 3 < high for low, high in intervals) / 400 < 0.98
