"""Against torch.distributions, torch.optim and numpy."""

import copy

import numpy as np
import pytest
import torch
import toys
from torch import distributions

from treadle.control.learners.optimiser import FlatAdam
from treadle.control.networks.heads import Categorical, EpsilonGreedy, Gaussian, SquashedGaussian
from treadle.control.networks.inputs import Normaliser
from treadle.control.networks.mlp import NormalisedMLP
from treadle.control.spaces import Team
from treadle.experimental.mrq_networks import REWARD_BINS, GumbelSoftmax, WorldModel, shifted
from treadle.runtime.system.ranks import Ranks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def head_of(kind, does):
    return kind(
        Team.of(
            toys.OBSERVATION_SPACES["vector"], toys.ACTION_SPACES[does], [], masked=False
        ).actions
    )


def samples(head, outputs, mask=None, count=20_000):
    noise = head.noise((count,), np.random.default_rng(0))
    return torch.from_numpy(
        head.sample(outputs.numpy(), noise, None if mask is None else mask.numpy())
    )


def test_uneven_masked_choices():
    head, logits, mask = (
        head_of(Categorical, "multi"),
        torch.randn(1, 6),
        torch.tensor([[1, 1, 1, 0, 1, 1]]).bool(),
    )
    parts = [
        distributions.Categorical(logits=own)
        for own in logits.masked_fill(~mask, -torch.inf)[0].split([2, 4])
    ]
    actions, parameters = samples(head, logits, mask), head(logits, mask)
    for column, part in zip(actions.T, parts, strict=True):
        assert torch.allclose(column.bincount() / len(column), part.probs, atol=0.015)
    assert not (actions[:, 1] == 1).any()
    expected = sum(part.log_prob(action) for part, action in zip(parts, actions[0], strict=True))
    assert torch.allclose(head.log_prob(parameters, actions[:1]), expected)
    assert torch.allclose(head.entropy(parameters), sum(part.entropy() for part in parts))


def test_greedy_choices_explore_evenly_among_what_is_allowed():
    head = head_of(EpsilonGreedy, "discrete")
    head.randomness.fill_(0.4)
    actions = samples(head, torch.tensor([[1e4, 5.0, -1e3]]), torch.tensor([[False, True, True]]))
    assert torch.allclose(
        actions[:, 0].bincount() / len(actions), torch.tensor([0, 0.8, 0.2]), atol=0.01
    )


def test_gaussian():
    head, mean = head_of(Gaussian, "box"), torch.randn(1, 2)
    normal, actions = distributions.Normal(mean, head.log_deviation.exp()), samples(head, mean)
    assert torch.allclose(head.log_prob(mean, actions), normal.log_prob(actions).sum(1), atol=1e-5)
    assert torch.allclose(head.entropy(mean), normal.entropy().sum(1))
    assert torch.allclose(actions.std(0), normal.stddev[0], rtol=0.02)
    assert head.space.for_env(np.array([[-1.0, 0.0], [0.5, 7.0]])).tolist() == [[10, -2], [17.5, 0]]


def test_squashed_gaussian():
    head, parameters = head_of(SquashedGaussian, "box"), torch.randn(50, 4, dtype=torch.float64) / 2
    actions, logprobs = head.rsample(parameters, noise := torch.randn(50, 2, dtype=torch.float64))
    head.randomness.zero_()
    assert head.sample(parameters.numpy(), noise.numpy(), None) == pytest.approx(actions.numpy())
    normal = distributions.Normal(parameters[:, :2], parameters[:, 2:].exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    assert torch.allclose(logprobs, squashed.log_prob(actions).sum(1))


def test_the_normaliser_has_the_statistics_of_all_that_it_saw():
    normaliser, batches = (
        Normaliser("x", (3,)),
        [1000 + size + torch.randn(size, 3) * size for size in (1, 5, 40)],
    )
    for batch in batches:
        normaliser.observe(batch)
    seen = torch.cat(batches).double().numpy()
    assert normaliser(batches[1]).numpy() == pytest.approx(
        (seen[1:6] - seen.mean(0)) / seen.std(0), abs=1e-4
    )


def test_the_optimiser_is_clipped_adam_and_skips_what_is_not_finite():
    ours = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    optimiser, adam = (
        FlatAdam(ours.parameters(), 2.0, Ranks()),
        torch.optim.Adam(theirs.parameters(), 0.1),
    )
    for scale in (0.01, 5, 1):
        inputs = torch.randn(6, 3)
        assert optimiser.minimise(ours(inputs).sum() * np.nan, 0.1).isnan()
        norm = optimiser.minimise(scale * ours(inputs).square().sum(), 0.1)
        adam.zero_grad()
        (scale * theirs(inputs).square().sum()).backward()
        assert norm == pytest.approx(
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0).item(), rel=1e-4
        )
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


def test_normalised_layers_are_torchs():
    ours, inputs = NormalisedMLP([3, 8, 2], twins=True), torch.randn(5, 3)
    for twin, outputs in enumerate(ours(inputs.expand(2, -1, -1))):
        first, last = torch.nn.Linear(3, 8), torch.nn.Linear(8, 2)
        for layer, (weight, bias) in zip((first, last), ours.layers, strict=True):
            layer.load_state_dict({"weight": weight[twin], "bias": bias[twin, 0]})
        torch.testing.assert_close(outputs, last(torch.nn.LayerNorm(8)(first(inputs)).relu()))


def test_a_shift_is_a_crop_of_the_padded_image():
    images, shifts = torch.randn(3, 2, 6, 9), torch.tensor([[0, 0], [4, -1], [-2, 3]])
    for image, (down, right), result in zip(images, shifts, shifted(images, shifts), strict=True):
        padded = np.pad(image.numpy(), [(0, 0), (4, 4), (4, 4)], "edge")
        assert (padded[:, 4 - down : 10 - down, 4 - right : 13 - right] == result.numpy()).all()


def test_a_rewards_bins_have_it_as_their_mean():
    model, rewards = WorldModel(1, [4]), torch.tensor([-700.0, -0.01, 0.0, 1.0, 3.3])
    logits = torch.zeros(5, REWARD_BINS, requires_grad=True)
    (gradient,) = torch.autograd.grad(model.reward_losses(logits, rewards).sum(), logits)
    shares = (1 / REWARD_BINS - gradient).double().round(decimals=6)
    assert ((shares > 0).sum(1) <= 2).all()
    assert shares @ model.bins.double() == pytest.approx(rewards, abs=0.001)


def test_relaxed_choices_keep_to_the_mask_however_noisy():
    head, mask = head_of(GumbelSoftmax, "discrete"), torch.tensor([[False, True, True]])
    for randomness, deviation, expected in [
        (1, 0, [0, 0.5, 0.5]),
        (0, 0, [0, 0.731, 0.269]),
        (0, 99, [0, 0.5, 0.5]),
    ]:
        head.randomness.fill_(randomness), head.deviation.fill_(deviation)
        actions = samples(head, torch.tensor([[50.0, 1.0, 0.0]]), mask)
        assert actions[:, 0].bincount() / len(actions) == pytest.approx(expected, abs=0.015)
