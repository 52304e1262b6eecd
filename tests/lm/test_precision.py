"""In bfloat16: logits that are not rounded, and small updates that survive the rounded copy."""

import copy

import pytest
import tiny
import torch
from runs import same_checkpoints
from safetensors.torch import load_file

import treadle
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.kernels import float32_head, linear, prepack
from treadle.lm.model.loading import unwrapped
from treadle.lm.model.parity import check_parity
from treadle.lm.model.rounding import dither
from treadle.lm.settings import LearnerSettings, ModelSettings


@pytest.mark.parametrize("adapted", [False, True])
def test_the_head_gives_exact_logits_and_the_usual_gradients(adapted, monkeypatch):
    monkeypatch.setattr(float32_head, "CPU_BLOCK_WEIGHTS", 7 * 32)
    model = tiny.model("qwen3" if adapted else "llama")
    if adapted:
        model = with_new_adapter(model, LearnerSettings(lora_rank=4), seed=0, adapts_head=True)
    model = unwrapped(model).bfloat16()
    head = model.get_output_embeddings()
    exact = copy.deepcopy(head).double()
    float32_head.use_float32_head(model)

    x = (10 * torch.randn(1, 5, 32)).bfloat16().requires_grad_()
    exact_x = x.detach().double().requires_grad_()
    logits, exact_logits = head(x), exact(exact_x)
    assert (logits - exact_logits).abs().max() < 1e-4
    assert (logits.bfloat16() - exact_logits).abs().max() > 1e-2

    direction = torch.randn(logits.shape)
    logits.backward(direction)
    exact_logits.backward(direction.double())
    for own, true in zip([x, *head.parameters()], [exact_x, *exact.parameters()], strict=True):
        if own.requires_grad:
            assert (own.grad - true.grad).norm() <= 0.02 * true.grad.norm()


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.usefixtures("either_kernels")
def test_sampler_and_learner_tell_apart_logits_that_bfloat16_would_not(tree, monkeypatch):
    """The head's bias lifts all logits to 2,048, where bfloat16 has steps of 8 and more."""
    # Packed weights are tried also on a processor whose oneDNN has no bfloat16.
    monkeypatch.setattr(linear, "works", lambda dtype: True)
    monkeypatch.setattr("treadle.lm.model.kernels.onednn.works", lambda dtype: True)
    monkeypatch.setattr(prepack, "pack", torch.clone)
    monkeypatch.setattr(prepack, "product", torch.nn.functional.linear)
    stock, model = tiny.model().bfloat16().float(), tiny.model().bfloat16()
    model.lm_head.bias = torch.nn.Parameter(torch.full([tiny.VOCABULARY], 2048.0).bfloat16())
    engine = tiny.engine(model, dtype=torch.bfloat16, tree=tree, end_tokens=())
    (done,) = tiny.finish(engine, [Request([0, 5, 6], 8, 0, Sampling())])
    true = tiny.stock_logprobs(stock, [0, 5, 6], done.tokens)
    assert (torch.tensor(done.logprobs) - true).abs().mean() < 0.05

    def learners_error(**settings):
        hardware = Hardware.choose(
            ModelSettings(device="cpu", dtype="bfloat16", **settings), model.config
        )
        scorer = LogprobModel(copy.deepcopy(model), check_parity(stock), hardware)
        (pack,) = pack_calls([tiny.call([0, 5, 6], done.tokens, [])], 99, branching=True)
        return (scorer(pack)[:, 0] - true).abs().mean()

    assert learners_error() < 0.05
    assert learners_error(float32_head=False) > 0.3


def test_the_run_says_whether_its_head_is_in_float32():
    model = tiny.model()

    def described(dtype, is_on):
        hardware = Hardware(model.device, dtype, is_on)
        return choose_paths(model, check_parity(model), hardware).describe()

    assert "a float32 head (the settings turn it off)" in described(torch.bfloat16, False)
    assert "a float32 head." in described(torch.bfloat16, True)
    assert "head" not in described(torch.float32, True)


@pytest.mark.parametrize("size", [1e-5, 1e-4])
def test_a_dithered_weight_rounds_to_itself_and_its_small_updates_survive(size):
    torch.manual_seed(0)
    start = (0.2 * torch.randn(600_000)).bfloat16().float()
    update = size * torch.randn_like(start).sign()
    master = start.clone()
    dither([master])
    assert torch.equal(master.bfloat16().float(), start)

    def kept(weights):
        return ((weights + update).bfloat16().float() - start) @ update / (update @ update)

    assert kept(master) == pytest.approx(1, abs=0.05)
    assert kept(start) < 0.25


def test_dither_leaves_zeros_infinities_and_finer_weights_as_they_are():
    weights = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 0.1234567])
    dithered = weights.clone()
    dither([dithered])
    assert torch.equal(dithered, weights)


@pytest.mark.slow
def test_a_dithered_run_delivers_its_small_updates_and_resumes_exactly(settings):
    tiny.model().bfloat16().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    settings |= {"model": "base", "algorithm": "grpo", "dtype": "bfloat16", "lr": 2e-5, "steps": 2}
    settings |= {"inline": True, "deterministic": True, "dither": True}

    def changed_weights(run):
        start, end = (load_file(f"{folder}/model.safetensors") for folder in ("base", run))
        return sum((start[name] != end[name]).sum() for name in start)

    treadle.train(**settings)
    treadle.train(**settings | {"out": "nearest", "dither": False})
    assert changed_weights("run/model") > 2 * changed_weights("nearest/model")

    treadle.train(**settings | {"out": "resumed", "steps": 1})
    treadle.resume("resumed", steps=2)
    assert same_checkpoints("run", "resumed")
