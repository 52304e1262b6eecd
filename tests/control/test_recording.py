"""A replay must do what the function does in PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F

from treadle.native import operators, program
from treadle.native.recording import Recorded

pytestmark = pytest.mark.skipif(not operators.operator_kernels(), reason="no compiled kernels here")

FUNCTIONS = {
    "arithmetic": lambda a, b: (1 - a * b + a / (b.square() + 1)).sub(-b, alpha=3).addcmul(a, b),
    "curves": lambda a, b: (a.tanh() + b.relu() + 2).log().sqrt() + 1 / (20 * a).exp(),
    "choices": lambda a, b: torch.where(a > b, a.clamp(-0.5, 0.3), a.minimum(b) + a.maximum(-b)),
    "masks": lambda a, b: a.masked_fill((a <= 0).logical_and(b >= 0), 2).lerp(b, 0.3) * (a < b),
    "reductions": lambda a, b: (
        a.amin(0) * b.sum(1, keepdim=True) + a.amax((0, 2))[:, None] + b.mean()
    ),
    "softmax": lambda a, b: ((a + 100).log_softmax(1) + b.log_softmax(2)) / 8,
    "products": lambda a, b: (
        torch.baddbmm(a[:, :1], a @ b.mT, b) + F.linear(a[0], a[1].T @ b[0], b[1, 0])
    ),
    "joining": lambda a, b: torch.cat([a.mT, b.mT], 1)[:, ::2],
    "stacking": lambda a, b: torch.stack([F.silu(8 * a), b], 1) + torch.stack([a, b], -3),
    "left to torch": lambda a, b: (
        F.layer_norm(a, a.shape[1:]).gather(1, b.argmax(1, keepdim=True)).sin()
    ),
}


def with_gradients(function):
    def run(*tensors):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(*inputs)
        gradients = torch.autograd.grad(result.tanh().sum(), inputs, materialize_grads=True)
        return result, *gradients

    return run


@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 37, 2), (2, 5, 600), (2, 130, 70)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_gives_torchs_values_and_gradients_for_new_arguments(name, shape):
    function = with_gradients(FUNCTIONS[name])
    recorded = Recorded(function)
    torch.manual_seed(0)
    for _ in range(2):
        a, b = torch.randn(2, *shape) / 2
        for got, expected in zip(recorded(a, b), function(a.double(), b.double()), strict=True):
            assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-6


def test_what_is_not_finite_comes_out_as_in_torch():
    def function(x):
        bounded = [x.clamp(-1, 1), x.relu(), x.minimum(-x), x.tanh(), x.exp(), x.log()]
        return torch.cat([*bounded, x.amin()[None], x[1:].amax()[None], (x < 1).float()])

    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 88.5, 90, -200, 1e-5])
    torch.testing.assert_close(Recorded(function)(x), function(x), equal_nan=True)


def test_state_changes_once_in_each_call_and_noise_follows_the_given_generator():
    def train(network, record):
        def step(batch, is_doubled, generator):
            noise = torch.randn(4, 3, generator=generator) + torch.tensor(1.0).mul_(2)
            loss = network(batch["x"] + noise).square().mean() * (1 + is_doubled)
            gradients = torch.autograd.grad(loss, network.parameters())
            with torch.no_grad():
                for parameter, gradient in zip(network.parameters(), gradients, strict=True):
                    parameter.sub_(gradient, alpha=0.01)
            return {"loss": loss}

        step = Recorded(step) if record else step
        losses = []
        for number in range(5):
            generator = torch.Generator().manual_seed(number)
            batch = {"x": torch.randn(4, 3, generator=generator)}
            losses.append(step(batch, number % 2, generator)["loss"].item())
        return losses, network.state_dict()

    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    torch.testing.assert_close(
        train(copy.deepcopy(network), record=True),
        train(network, record=False),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 0].sum(),
        lambda x: x.unique().sum(),
    ],
)
def test_a_function_that_reads_a_value_is_refused(function):
    with pytest.raises(RuntimeError, match="must not depend on values"):
        Recorded(function)(torch.ones(3))


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    a, b = torch.randn(2, 2, 130, 70)

    def results(threads):
        monkeypatch.setattr(program, "_threads_for", lambda elements: threads)
        names = ("reductions", "products")
        outputs = [Recorded(with_gradients(FUNCTIONS[name]))(a, b) for name in names]
        return [tensor.tolist() for tensors in outputs for tensor in tensors]

    assert results(1) == results(3)
