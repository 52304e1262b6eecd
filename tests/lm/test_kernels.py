import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups

import treadle
from treadle.lm.engine.requests import Request
from treadle.lm.engine.runner import TreeRunner
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.model.attention import tiles
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.head import chunked_logprobs
from treadle.lm.model.kernels import linear
from treadle.lm.model.kernels.norm import use_fused_norms

WIDE = {
    "hidden_size": 64,
    "head_dim": 16,
    "attention_bias": True,
}  # so that keys and values are fused too


@pytest.mark.usefixtures("without_kernels")
def test_fused_and_packed_products_sample_what_the_stock_model_does():
    model = tiny.model(**WIDE)
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    for prepacks in (True, False):
        (done,) = tiny.finish(
            tiny.engine(model, end_tokens=(), prepacks=prepacks), [Request([0, 5, 6], 9, 0)]
        )
        assert tiny.stock_logprobs(model, [0, 5, 6], done.tokens).tolist() == pytest.approx(
            done.logprobs, abs=1e-4
        )
    expected = naive_gradient(copy.deepcopy(model), groups := varied_groups())
    assert_same(applied_gradient(tiny.learner(model, max_grad_norm=1e9), groups)[0], expected)


@pytest.mark.parametrize(
    ("architecture", "swapped"), [("llama", 5), ("qwen3", 9), ("gemma", 0), ("hybrid", 0)]
)
def test_only_plain_norms_are_swapped(architecture, swapped):
    use_fused_norms(model := tiny.model(architecture))
    assert sum("forward" in vars(module) for module in model.modules()) == swapped


class OptionallyGated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 8))
        self.variance_epsilon = 1e-6

    def forward(self, x, gate=None):
        gated = x if gate is None else x * gate
        return torch.nn.functional.rms_norm(gated, (8,), self.weight, self.variance_epsilon)


def test_a_norm_is_found_by_what_it_does_and_keeps_its_gate():
    stock, swapped = OptionallyGated(), OptionallyGated()
    use_fused_norms(swapped)
    x, gate = torch.randn(2, 3, 8)
    assert "forward" in vars(swapped)
    assert torch.allclose(swapped(x), stock(x), atol=1e-6)
    assert torch.equal(swapped(x, gate), stock(x, gate))
    assert torch.equal(swapped(x, gate=gate), stock(x, gate))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.slow
@pytest.mark.usefixtures("either_kernels")
def test_the_gradient_in_bfloat16_is_near_the_exact_one_over_several_packs(architecture):
    model, groups = tiny.model(architecture, initializer_range=0.05), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, dtype=torch.bfloat16, max_grad_norm=1e9, pack_tokens=40, lr=0)
    for _ in range(2):  # nothing is left over from the first
        gradient, _ = applied_gradient(learner, groups)
        got, want = (
            torch.cat([each[name].flatten() for name in expected]) for each in (gradient, expected)
        )
        assert (got - want).norm() < 0.04 * want.norm()


@pytest.mark.slow
@pytest.mark.usefixtures("either_kernels")
def test_sums_over_thousands_of_tokens_stay_right_in_bfloat16():
    model, rng = tiny.model("qwen3", initializer_range=0.05), random.Random(0)
    calls = [
        tiny.call([0], rng.choices([5 + n % 2, 5 + n % 2, 7], k=250), [-9.0] * 250)
        for n in range(16)
    ]
    groups = [tiny.group([(float(n % 2), [call]) for n, call in enumerate(calls)])]
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, dtype=torch.bfloat16, max_grad_norm=1e9)
    for name, gradient in applied_gradient(learner, groups)[0].items():
        if "layernorm" in name or "embed" in name:
            assert (gradient - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize("bias", [0, 10])
@pytest.mark.usefixtures("either_kernels")
def test_attention_in_bfloat16_stays_right_when_scores_are_large(bias):
    q, k, v = torch.randn(3, 40, 2, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = (q + bias / 4).bfloat16(), (k + bias).bfloat16(), v.bfloat16()
    got = tiles.TiledAttention([TokenSpan(np.arange(40), 40)], q.device).attend(
        q, k, v, 1 / 8, None, None
    )
    exact = [x.double().transpose(0, 1) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True).transpose(
        0, 1
    )
    assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.usefixtures("either_kernels")
def test_a_nearly_certain_token_keeps_its_small_gradient_in_bfloat16():
    logits = torch.tensor([[8.0, 0.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    exact = logits.detach().double().requires_grad_()
    chunked_logprobs(torch.clone, logits, [0], [0], 1.0, 3).backward()
    exact.log_softmax(-1)[0, 0].backward()
    assert torch.allclose(logits.grad.double(), exact.grad, rtol=0.02, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
@pytest.mark.parametrize("activation_tokens", [0, 999])
@pytest.mark.usefixtures("either_kernels")
def test_attention_that_is_computed_again_gives_the_same_gradient(
    architecture, activation_tokens, monkeypatch
):
    for name, value in {"KEPT_PAIRS": 0, "KEPT_PAIRS_PER_TOKEN": 0, "TILE_QUERIES": 3}.items():
        monkeypatch.setattr(tiles, name, value)
    model, groups = tiny.model(architecture), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, max_grad_norm=1e9, activation_tokens=activation_tokens)
    assert_same(applied_gradient(learner, groups)[0], expected)


@pytest.mark.slow
@pytest.mark.usefixtures("either_kernels")
def test_what_the_backward_pass_keeps_grows_in_step_with_the_length():
    def kept(length):
        sizes, learner = {}, tiny.learner(tiny.model(max_position_embeddings=8192))
        calls = [tiny.call([5] * length, [6 + reward], [-3.0]) for reward in range(2)]

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.update([tiny.group([(0.0, calls[:1]), (1.0, calls[1:])])], 1)
        return sum(sizes.values())

    assert kept(7000) < 2.02 * kept(3500)


@pytest.mark.slow
@pytest.mark.usefixtures("either_kernels")
def test_a_lora_run_keeps_one_copy_of_its_base(settings, monkeypatch):
    addresses = []
    for kind, method in ((LogprobModel, "forward"), (TreeRunner, "run")):
        original = getattr(kind, method)

        def spy(self, work, original=original, **options):
            named = self.model.named_parameters()
            addresses.append(frozenset(p.data_ptr() for name, p in named if "lora_" not in name))
            return original(self, work, **options)

        monkeypatch.setattr(kind, method, spy)
    monkeypatch.setattr(
        "treadle.lm.engine.runner.prepacked", lambda _: pytest.fail("a packed copy was made")
    )
    treadle.train(**settings | {"dtype": "bfloat16"}, lora_rank=4, kl_coef=0.1)
    assert len(set(addresses)) == 1


@pytest.mark.skipif(
    not linear.suits(torch.nn.Linear(64, 64)), reason="this build of PyTorch has no oneDNN"
)
@pytest.mark.slow
def test_a_processor_without_bfloat16_trains_in_float32(settings):
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in (settings | {"dtype": "auto"}).items()
    ]
    capped = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    command = [sys.executable, "-m", "treadle", "train", *flags]
    done = subprocess.run(command, env=capped, capture_output=True, text=True)
    assert "on cpu, float32" in done.stderr
    assert all(line["logprob_gap"] < 1e-5 for line in treadle.Run(Path("run")).metrics)
    assert done.returncode == 0


@pytest.mark.slow
def test_a_model_with_a_fixed_position_table_trains_in_bfloat16(settings):
    folder = tiny.save("xglm", "xglm", d_model=32, ffn_dim=64, num_layers=2, attention_heads=4)
    line = treadle.train(**settings | {"model": folder, "dtype": "bfloat16"}).metrics[-1]
    assert line["logprob_gap"] < 0.05 < line["grad_norm"]


def test_a_full_cache_is_pointed_out():
    engine = tiny.engine(tiny.model(), end_tokens=(), cache_tokens=150)
    older, younger = tiny.finish(engine, [Request([0, 5], 100, seed) for seed in range(2)])
    assert not older.notices
    assert "KV cache is full" in younger.notices[0]
