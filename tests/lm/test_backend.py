"""The training backend by itself, with a loss that knows nothing of rewards."""

from functools import partial

import pytest
import tiny
import torch
from gradients import varied_groups

from treadle.lm.learner.backend import BackendOptions, LossOutput, TrainingBackend
from treadle.lm.learner.logprob_model import LOGPROB, LogprobModel
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity


def backend_of(model):
    hardware = Hardware(model.device, torch.float32)
    options = BackendOptions(
        pack_tokens=30,
        activation_tokens=999,
        branching=True,
        dtype=torch.float32,
        weight_decay=0.0,
        max_grad_norm=1e9,
    )
    wrap = partial(LogprobModel, parity=check_parity(model), hardware=hardware)
    return TrainingBackend(model, wrap, ShardingRanks(hardware), options)


def cross_entropy(output):
    return LossOutput(-output.scores[:, LOGPROB].sum(), output.scores.detach)


def stock_logprobs(stock, call):
    return tiny.stock_logprobs(stock, call.context, call.tokens, call.temperature)


@pytest.fixture
def calls():
    return [call for episode in varied_groups()[1].payload for call in episode.calls]


def test_forward_gives_each_calls_log_probabilities_and_no_gradient(calls):
    backend, stock = backend_of(tiny.model()), tiny.model()
    scores = backend.forward(calls)
    assert list(scores) == calls
    for call in calls:
        expected = stock_logprobs(stock, call).tolist()
        assert scores[call][:, LOGPROB] == pytest.approx(expected, abs=1e-5)
    assert not backend.has_gradient


def test_gradients_add_up_until_a_step_that_is_plain_adams(calls):
    backend, stock = backend_of(tiny.model()), tiny.model()
    backend.forward_backward(calls[:2], cross_entropy)
    backend.forward_backward(calls[2:], cross_entropy)
    norm = backend.optim_step(1e-3, scale=0.5)

    (-0.5 * sum(stock_logprobs(stock, call).sum() for call in calls)).backward()
    expected_norm = torch.nn.utils.get_total_norm([p.grad for p in stock.parameters()])
    torch.optim.Adam(stock.parameters(), lr=1e-3).step()
    assert norm == pytest.approx(expected_norm.item(), rel=1e-5)
    torch.testing.assert_close(
        backend.parameters, dict(stock.named_parameters()), atol=2e-5, rtol=0
    )
    assert not backend.has_gradient
