"""Each formula against numbers worked out by hand, or against an exact expectation over a small problem."""

import itertools
import math
from statistics import mean, stdev

import pytest
import torch
from pytest import approx

from treadle.algorithms.advantages import ADVANTAGES
from treadle.algorithms.aggregations import AGGREGATIONS
from treadle.algorithms.corrections import CORRECTIONS
from treadle.algorithms.losses import KL_ESTIMATORS, LOSSES, ratio
from treadle.lm.methods import Method


def call(table, name, options=(), **inputs):
    inputs = {
        key: torch.tensor(
            value, dtype=torch.long if key in ("groups", "sequences", "episodes") else torch.float64
        )
        if isinstance(value, list)
        else value
        for key, value in inputs.items()
    }
    return Method.choose("part", name, table, inputs, {name: dict(options)})(inputs)


BATCH = {"rewards": [1, 0, 0, 4, 2], "groups": [0, 0, 0, 1, 1], "lengths": [1, 2, 1, 3, 1]}
CENTRED, BY_TOKEN = [2 / 3, -1 / 3, -1 / 3, 1, -1], [1, 0, 0, 0, 4, 4, 4, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("group_std", [1.5, -0.5, -0.5, -0.5]),
        ("group_mean", [0.75, -0.25, -0.25, -0.25]),
        ("leave_one_out", [1, -1 / 3, -1 / 3, -1 / 3]),
        ("none", [0] * 4),
    ],
)
def test_advantages_within_a_group(name, expected):
    assert call(ADVANTAGES, name, rewards=[1, 0, 0, 0]).tolist() == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("batch_std", [value / stdev(BATCH["rewards"]) for value in CENTRED]),
        ("batch_advantage_std", [value / stdev(CENTRED) for value in CENTRED]),
        ("whiten", [(reward - mean(BY_TOKEN)) / stdev(BY_TOKEN) for reward in BATCH["rewards"]]),
    ],
)
def test_advantages_across_a_batch(name, expected):
    assert call(ADVANTAGES, name, **BATCH).tolist() == approx(expected, abs=1e-5)


def test_whitening_after_a_group_baseline():
    tokens = [
        value for value, count in zip(CENTRED, BATCH["lengths"], strict=True) for _ in range(count)
    ]
    expected = [(value - mean(tokens)) / stdev(tokens) for value in CENTRED]
    assert call(ADVANTAGES, "whiten", {"baseline": True}, **BATCH).tolist() == approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("rewards", [[0.7], [0.1] * 3, [0.0] * 5, [0.1 + 0.2, 0.3]])
@pytest.mark.parametrize("name", [name for name in ADVANTAGES if "gae" not in name])
def test_equal_rewards_give_exactly_zero(name, rewards):
    count = len(rewards)
    assert (
        call(ADVANTAGES, name, rewards=rewards, groups=[0] * count, lengths=[3] * count).tolist()
        == [0] * count
    )


HALF_LAMBDA = [0.3 + 0.5 * (-0.1 + 0.5 * 0.6), -0.1 + 0.5 * 0.6, 0.6, 0.2 + 0.5 * 1.7, 1.7]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gae", {}, [0.8, 0.5, 0.6, 1.9, 1.7]),
        ("gae", {"gae_lambda": 0.5}, HALF_LAMBDA),
        ("adaptive_gae", {"gae_lambda": 0.5}, HALF_LAMBDA),
        (
            "adaptive_gae",
            {},
            [0.3 + 7 / 9 * (-0.1 + 7 / 9 * 0.6), -0.1 + 7 / 9 * 0.6, 0.6, 0.2 + 2 / 3 * 1.7, 1.7],
        ),
    ],
)
def test_gae_stops_at_the_end_of_each_episode(name, options, expected):
    inputs = {
        "token_rewards": [0, 0, 1, 0, 2],
        "values": [0.2, 0.5, 0.4, 0.1, 0.3],
        "episodes": [0, 0, 0, 1, 1],
    }
    assert call(ADVANTAGES, name, options | {"whitened": False}, **inputs).tolist() == approx(
        expected
    )
    whitened = [(value - mean(expected)) / stdev(expected) for value in expected]
    assert call(ADVANTAGES, name, options, **inputs).tolist() == approx(whitened, abs=1e-5)


RATIOS = [0.5, 1.1, 1.25, 3, 7]


@pytest.mark.parametrize(
    ("name", "if_better", "if_worse"),
    [
        ("clip", [0.5, 1.1, 0, 0, 0], [0, 1.1, 1.25, 3, 7]),
        ("clip_higher", [0.5, 1.1, 1.25, 0, 0], [0, 1.1, 1.25, 3, 7]),
        ("two_sided", [0.5, 1.1, 0, 0, 0], [0, 1.1, 1.25, 3, 0]),
        ("cispo", [0.5, 1.1, 1.25, 3, 5], [0.5, 1.1, 1.25, 3, 5]),
        ("window", [0, 1.1, 1.25, 3, 0], [0, 1.1, 1.25, 3, 0]),
    ],
)
def test_the_weight_that_each_loss_gives_a_tokens_gradient(name, if_better, if_worse):
    for advantage, expected in ((2, if_better), (-2, if_worse)):
        logprobs, before = (torch.tensor(RATIOS).log() - 3).requires_grad_(), [-3] * 5
        inputs = {"old_logprobs": before, "sampler_logprobs": before, "advantages": [advantage] * 5}
        call(LOSSES, name, logprobs=logprobs, **inputs).sum().backward()
        assert (logprobs.grad / -advantage).tolist() == approx(expected, abs=1e-5)


def test_gspo_clips_whole_sequences():
    logprobs = torch.tensor(
        [0.3, -0.2996, 0.001, 0.001, 0.001], dtype=torch.float64, requires_grad=True
    )
    inputs = {"old_logprobs": [0] * 5, "advantages": [1, 1, 1, 1, -1], "sequences": [0, 0, 1, 1, 2]}
    call(LOSSES, "sequence_clip", logprobs=logprobs, **inputs).sum().backward()
    assert logprobs.grad.tolist() == approx(
        [-math.exp(2e-4), -math.exp(2e-4), 0, 0, math.exp(1e-3)]
    )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("truncate", {}, [0.4, 2, 1.5, 1.6, 0.01, 0.01]),
        ("mask", {"floor": 0.1}, [0.4, 0, 1.5, 1.6, 0, 0]),
        ("sequence_truncate", {}, [1, 1, 2, 2, 0.01, 0.01]),
        ("sequence_mask", {}, [1, 1, 0, 0, 0, 0]),
        ("geometric_mask", {}, [0.4, 2.5, 0, 0, 0, 0]),
        ("f_tis", {"max_kl": 3.6}, [0.4, 2, 1.5, 1.6, 0, 0.01]),  # 0.01 - 1 + ln 100 is 3.615
        ("none", {}, [1] * 6),
    ],
)
def test_corrections(name, options, expected):
    old = [math.log(ratio) for ratio in (0.4, 2.5, 1.5, 1.6, 0.01, 0.01)]
    inputs = {
        "sampler_logprobs": [0] * 6,
        "sequences": [0, 0, 1, 1, 2, 3],
        "advantages": [-1, -1, 1, 1, -1, 1],
    }
    assert call(CORRECTIONS, name, options, old_logprobs=old, **inputs).tolist() == approx(expected)


def test_the_corrected_gradient_of_a_perturbed_sampler_is_the_true_one_on_a_bandit():
    logits = torch.tensor([0.3, -0.2, 0.9], requires_grad=True)
    rewards, sampler = (
        torch.tensor([1.0, -2.0, 0.5]),
        (logits.detach() + torch.tensor([0.3, -0.3, 0])).softmax(0),
    )
    (true,) = torch.autograd.grad(-(logits.softmax(0) * rewards).sum(), logits)
    logprobs = logits.log_softmax(0)
    weights = CORRECTIONS["truncate"](logprobs.detach(), sampler.log())
    losses = weights * LOSSES["clip"](logprobs, logprobs.detach(), rewards)
    assert torch.allclose(torch.autograd.grad((sampler * losses).sum(), logits)[0], true, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "name"), [(t, name) for t in (LOSSES, CORRECTIONS, KL_ESTIMATORS) for name in t]
)
def test_huge_log_ratios_leave_values_and_gradients_finite(table, name):
    logprobs, other = (
        torch.tensor([-200.0, 0.0, 0.0], requires_grad=True),
        torch.tensor([0.0, -200.0, -200.0]),
    )
    inputs = dict.fromkeys(("old_logprobs", "sampler_logprobs", "reference_logprobs"), other)
    inputs |= {"old_logprobs": logprobs.detach()} if table is CORRECTIONS else {}
    inputs["sampler_ratios"] = ratio(logprobs.detach() - other)
    inputs |= dict.fromkeys(("candidate_logprobs", "anchor_logprobs"), logprobs[:, None])
    inputs |= dict.fromkeys(
        ("sampler_candidate_logprobs", "reference_anchor_logprobs"), other[:, None]
    )
    values = call(
        table, name, logprobs=logprobs, advantages=[1, -1, 1], sequences=[0, 1, 2], **inputs
    )
    (values + logprobs).sum().backward()
    assert values.isfinite().all()
    assert logprobs.grad.isfinite().all()


def test_each_kl_estimator_has_the_value_and_the_gradient_that_it_claims():
    """Over all the sequences of two tokens from a vocabulary of two. Rows 1 and 2 follow the first token."""
    logits = torch.tensor(
        [[0.3, -0.2], [1.0, 0.1], [-0.5, 0.4]], dtype=torch.float64, requires_grad=True
    )
    policy, reference = (
        logits.log_softmax(1),
        torch.tensor([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]]).double().log(),
    )
    reach = torch.cat([torch.ones(1), policy[0].exp()])
    forward, backward = (
        (policy.exp() * (policy - reference)).sum(1),
        (reference.exp() * (reference - policy)).sum(1),
    )
    exact = {"k1": reach @ forward, "k2": reach.detach() @ forward, "k3": reach.detach() @ backward}
    for name, wanted in exact.items():
        estimate = 0
        for first, second in itertools.product(range(2), repeat=2):
            own, other = (table[[0, 1 + first], [first, second]] for table in (policy, reference))
            values = call(
                KL_ESTIMATORS, name, logprobs=own, reference_logprobs=other, sequences=[0, 0]
            )
            estimate = estimate + own.detach().sum().exp() * values.sum()
        got, want = (
            torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (estimate, wanted)
        )
        assert torch.allclose(got, want, atol=1e-7)
        assert name == "k2" or estimate.item() == approx(exact["k1"].item())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("token_mean", (2 + 9 + 4) / 6),
        ("episode_mean", (2 / 1 + 9 / 3 + 4 / 2) / 3),
        ("episode_sum", (2 + 9 + 4) / 3),
        ("prompt_mean", (11 / 4 + 4 / 2) / 2),
        ("constant", (2 + 9 + 4) / (3 * 10)),
    ],
)
def test_aggregations(name, expected):
    total = denominator = 0
    for lengths, sums in (([1, 3], [2.0, 9.0]), ([2], [4.0])):
        weights, share = call(AGGREGATIONS, name, lengths=lengths, max_tokens=10)
        total, denominator = (
            total + (weights * torch.tensor(sums)).sum().item(),
            denominator + float(share),
        )
    assert total / denominator == approx(expected)
