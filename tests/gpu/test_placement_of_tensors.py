"""Fake tensors on another device refuse to mix with the CPU's, and count what the host asks for."""

import re
from pathlib import Path

import pytest
import tiny
import torch
import torchgen
import yaml
from fake_gpu import DEVICE, fake_gpu
from fake_steps import fake_engine, fake_model
from gradients import varied_groups
from popular_models import needs_of, plan_for
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.lm.engine.build import EngineLimits
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.learner.build import build_learner
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.lm.settings import LearnerSettings

pytestmark = pytest.mark.slow

LIMITS = EngineLimits(cache_tokens=300_000, max_running=64, prefill_tokens=16_384)
SAMPLINGS = [Sampling(0), Sampling(0.7, top_p=0.9, top_k=5), Sampling()]


def small(name, way="all weights", layers=1):
    return fake_model(plan_for(needs_of(name, num_hidden_layers=layers), way, 80).needs)


def learner_of(model, **settings):
    return build_learner(
        model,
        None,
        LearnerSettings(lr=1e-3, algorithm="gspo", kl_estimator="k1", **settings),
        parity=check_parity(model),
        hardware=Hardware(DEVICE, torch.bfloat16),
        max_tokens=40,
        total_steps=1,
        pack_tokens=40,
        activation_tokens=999,
    )


def test_the_fake_device_notices_mistakes():
    with fake_gpu():
        weight = torch.empty(3, 3, device=DEVICE)
        with pytest.raises(RuntimeError, match=r"[Dd]evice"):
            weight + torch.ones(weight.shape)
        with pytest.raises(DataDependentOutputException):
            weight.sum().item()


@pytest.mark.parametrize("has_kernels", [True, False])
def test_the_sampler_keeps_to_its_device_and_waits_for_it_once_a_token(has_kernels):
    with fake_gpu(has_kernels=has_kernels) as meter:
        model = small("Qwen3-0.6B")
        engine = fake_engine(model, LIMITS)
        engine.load(tiny.publish(model, dtype=torch.bfloat16))
        requests = [Request([0, 5, 6 + seed], 5, seed, each) for seed, each in enumerate(SAMPLINGS)]
        tiny.finish(engine, requests)
    assert meter.waits == 5


@pytest.mark.parametrize(
    ("name", "way", "layers"),
    [("Qwen3-4B", "LoRA", 1), ("Qwen3-30B-A3B", "LoRA on 4 bits", 1), ("Qwen3.5-9B", "LoRA", 4)],
)
def test_a_token_costs_one_graph_one_wait_and_no_copy_of_any_key(name, way, layers):
    rows, prompt = 32, list(range(4000))
    with fake_gpu() as meter:
        model = small(name, way, layers)
        engine = fake_engine(model, LIMITS)
        engine.load(tiny.publish(model, dtype=torch.bfloat16))
        for seed in range(rows):
            engine.generate(Request([*prompt, seed], 100, seed))
        engine.step()

        # The first decoding pass runs outside a graph, so all that a graph will hold shows here.
        meter.launches.clear()
        meter.written_bytes = 0
        engine.step()
        passes = meter.launches["attend_kernel"]
        logits = rows * model.config.vocab_size * 4
        states = rows * 4 * needs_of(name, num_hidden_layers=layers).sizes.state
        # One copy of the rows' keys and values would be over 500 MB, and one of the experts 1 GB.
        assert meter.written_bytes < passes * (states + 40_000_000 * layers) + (2 + passes) * logits

        engine.step()
        meter.launches.clear()
        meter.waits = meter.uploaded_bytes = 0
        engine.step()
    assert (meter.launches["graph"], meter.waits) == (1, 1)
    assert meter.launches.total() <= 25
    assert meter.uploaded_bytes <= 128 * rows


@pytest.mark.parametrize("has_kernels", [True, False])
def test_the_learner_keeps_to_its_device_and_waits_for_it_once_a_batch(has_kernels):
    with fake_gpu(has_kernels=has_kernels) as meter:
        model = small("Qwen3-0.6B")
        learner_of(model, kl_coef=0.1, entropy_coef=0.1).accumulate(varied_groups(), 1)
    assert meter.waits == 1
    gradients = [weight.grad for weight in model.parameters()]
    assert {(each.device.type, each.dtype) for each in gradients} == {(DEVICE.type, torch.float32)}


def operators_on_mps():
    """Those with a kernel for it, or that PyTorch makes of others, by its own list."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), yaml.CSafeLoader)
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def runs(entry):
        keys = ", ".join(entry.get("dispatch", {}))
        if re.search(r"\bMPS\b|Composite", keys):
            return True
        if "structured_delegate" in entry:
            return runs(by_name[entry["structured_delegate"]])
        return not keys

    return {name for name, entry in by_name.items() if runs(entry)}


@pytest.mark.parametrize(("name", "layers"), [("Qwen3-0.6B", 1), ("Qwen3.5-9B", 4)])
def test_a_step_uses_nothing_that_apples_gpu_lacks(name, layers, monkeypatch):
    used, dtypes = set(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
            on_device = [tensor for tensor in tensors if tensor.device.type == DEVICE.type]
            if on_device and func.namespace == "aten":
                used.add(func.name().removeprefix("aten::"))
                dtypes.update(tensor.dtype for tensor in on_device)
            return result

    # The probe for this head finds out whether the device has its product.
    monkeypatch.setattr("treadle.lm.model.kernels.float32_head.works", lambda *_: False)
    monkeypatch.setattr(FakeTensor, "item", lambda _: 1.0, raising=False)
    with fake_gpu(has_kernels=False):
        model = small(name, layers=layers)
        with Watch():
            engine = fake_engine(model, LIMITS)
            engine.load(tiny.publish(model, dtype=torch.bfloat16))
            tiny.finish(engine, [Request([0, 5, 6], 2, 0, each) for each in SAMPLINGS])
            learner_of(model, entropy_coef=0.1).update(varied_groups(), 1)
    available = operators_on_mps()
    assert "mm.dtype" not in available
    assert "_fused_adamw_" in used
    assert used - available == set()
    assert torch.float64 not in dtypes
