"""Fake tensors on another device have no values. They refuse to mix with the CPU's, and to be read by the host."""

import pytest
import tiny
import torch
import transformers
from gradients import varied_groups
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)

from treadle.lm.engine import build
from treadle.lm.engine.graphs import Capturer
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.build import build_learner
from treadle.lm.model import head
from treadle.lm.model.attention import flash, tiles
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import Parity
from treadle.lm.settings import LearnerSettings

pytestmark = pytest.mark.slow

DEVICE = torch.device("lazy")


@pytest.fixture(params=["flash", "tiles"])
def faked(request, monkeypatch):
    """A model, and the list of the tensors that the host has waited for. Any other way of reading one raises."""
    for table in (
        build.MAX_RUNNING,
        build.PREFILL_TOKENS,
        tiles.CALL_COST,
        tiles.MAX_BATCH_COST,
    ):
        monkeypatch.setitem(table, DEVICE.type, table["cuda"])
    monkeypatch.setattr(flash, "has_kernel", lambda *_: request.param == "flash")
    monkeypatch.setattr(Capturer, "run_without_syncing", lambda _, forward: forward())
    monkeypatch.setattr(Capturer, "capture", lambda _, forward: (lambda: None, forward()))
    waits, config = [], tiny.model().config

    def tolist(tensor):
        waits.append(tensor)
        return [[0.5 if row % 2 else 5.0] * tensor.shape[1] for row in range(len(tensor))]

    monkeypatch.setattr(FakeTensor, "tolist", tolist)
    monkeypatch.setattr(FakeTensor, "__deepcopy__", lambda tensor, _: tensor.clone(), raising=False)
    # Short arrays would count as constants, whose values it tries to move for real.
    monkeypatch.setattr(
        torch, "from_numpy", lambda a: torch.empty(a.shape, dtype=getattr(torch, a.dtype.name))
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        with DEVICE:
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        yield model, waits


def test_the_fake_device_notices_mistakes(faked):
    weight = faked[0].lm_head.weight
    with pytest.raises(RuntimeError, match=r"[Dd]evice"):
        weight + torch.ones(weight.shape)
    with pytest.raises(DataDependentOutputException):
        weight.sum().item()


def test_the_sampler_keeps_to_its_device_and_waits_for_it_once_a_token(faked):
    model, waits = faked
    samplings = [Sampling(0), Sampling(0.7, top_p=0.9, top_k=5), Sampling()]
    requests = [
        Request([0, 5, 6 + seed], 12, seed, sampling) for seed, sampling in enumerate(samplings)
    ]
    tiny.finish(tiny.engine(model, dtype=torch.bfloat16, tree=True), requests)
    assert [tensor.device.type for tensor in waits] == [DEVICE.type] * 12


def test_the_learner_keeps_to_its_device_and_waits_for_it_once_a_batch(faked, monkeypatch):
    model, waits = faked
    monkeypatch.setattr(
        head, "checkpoint", lambda score, *inputs, **_: score(*inputs)
    )  # it knows no such device
    for name in ("advantages", "weights"):  # on the host, with real numbers
        monkeypatch.setattr(
            AdvantageEstimator, name, unset_fake_temporarily()(getattr(AdvantageEstimator, name))
        )
    build_learner(
        model,
        None,
        LearnerSettings(
            lr=1e-3, kl_coef=0.1, algorithm="gspo", kl_estimator="k1", entropy_coef=0.1
        ),
        parity=Parity(True, None),
        hardware=Hardware(DEVICE, torch.bfloat16),
        max_tokens=40,
        total_steps=1,
        pack_tokens=40,
        activation_tokens=999,
    ).accumulate(varied_groups(), 1)
    assert len(waits) == 1
    assert {(p.grad.device.type, p.grad.dtype) for p in model.parameters()} == {
        (DEVICE.type, torch.float32)
    }
