"""A quantised base against plain transformers, with the weights that its codes stand for."""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import runs
import tiny
import torch
import transformers
from families import FAMILIES
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups
from safetensors.torch import load_file, save_file

import treadle
from treadle.lm.engine.requests import Request
from treadle.lm.model import saving
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.kernels.quantised import bitsandbytes
from treadle.lm.model.loading import ModelFiles, trainable
from treadle.lm.model.quantised import loading
from treadle.lm.model.quantised.layers import dequantise_model, is_quantised
from treadle.lm.model.usage import Usage
from treadle.lm.model.usage_files import save_usage
from treadle.lm.settings import LearnerSettings

CPU = torch.device("cpu")
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
MODELS = {
    "llama": WIDE | {"attention_bias": True},
    "experts": WIDE | {"moe_intermediate_size": 64},
    "gpt_oss": WIDE | FAMILIES["gpt_oss"],
    "hybrid": WIDE,
}
PROMPT = [0, 5, 6, 7, 8, 9]


def with_adapter(model):
    model = with_new_adapter(model, LearnerSettings(lora_rank=4), seed=0)
    generator = torch.Generator().manual_seed(0)
    for weight in trainable(model).values():
        weight.data.normal_(std=0.05, generator=generator)
    return model


def load(folder, bits="as stored"):
    files = ModelFiles.find(str(folder))
    if bits != "as stored":
        files = replace(files, bits=bits)
    return files.load(CPU, torch.float32)


def logits(model):
    return model(torch.tensor([PROMPT])).logits


@pytest.mark.parametrize(("bits", "least", "most"), [(4, 0.05, 0.11), (8, 0.002, 0.008)])
@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_each_weight_stays_near_its_place(architecture, bits, least, most):
    original = tiny.model(architecture, **MODELS[architecture])
    model = copy.deepcopy(original)
    tiny.quantise_model(model, bits)
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    dequantise_model(model)
    for name, weight in original.named_parameters():
        error = (model.get_parameter(name) - weight).norm()
        if weight.ndim > 1 and "proj" in name and "bias" not in name:
            assert least < error / weight.norm() < most
            assert sizes[name] == weight.numel() * (bits + 0.5) / 8
        else:
            assert error == 0


@pytest.mark.parametrize(
    ("architecture", "bits"), [*((name, 4) for name in MODELS), ("experts", 8)]
)
def test_sampler_and_learner_compute_the_dequantised_model(architecture, bits):
    folder = tiny.save("base", architecture, **MODELS[architecture])
    stock = tiny.model(architecture, **MODELS[architecture])
    tiny.quantise_model(stock, bits)
    dequantise_model(stock)
    stock, model = with_adapter(stock), with_adapter(load(folder, bits))
    assert sum(map(is_quantised, model.modules())) >= 8

    (done,) = tiny.finish(tiny.engine(model, end_tokens=()), [Request(PROMPT, 8, 0)])
    expected = tiny.stock_logprobs(stock, PROMPT, done.tokens)
    assert done.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    groups = varied_groups()
    gradient, _ = applied_gradient(tiny.learner(model, max_grad_norm=1e9), groups)
    assert_same(gradient, naive_gradient(stock, groups))


def test_a_matrix_is_quantised_before_the_next_is_read(monkeypatch):
    unquantised, quantise = [], loading.quantised_parameter

    def note(module, *args):
        unquantised.append(sum(not weight.is_meta for weight in module.parameters()))
        return quantise(module, *args)

    monkeypatch.setattr(loading, "quantised_parameter", note)
    load(tiny.save("base", **WIDE), 4)
    assert unquantised == [0] * 14


@pytest.mark.parametrize("architecture", ["llama", "experts", "gpt_oss"])
def test_a_merged_model_is_written_a_layer_at_a_time(architecture, monkeypatch):
    monkeypatch.setattr(saving, "PART_WEIGHTS", 1)
    model = with_adapter(load(tiny.save("base", architecture, **MODELS[architecture]), 4))
    saving.save_merged(model, tiny.tokenizer(), Path("merged"), torch.float32)
    assert len(list(Path("merged").glob("*.safetensors"))) >= 4
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(
        "merged", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoint_of_bitsandbytes_stays_small_or_is_widened(bits):
    bitsandbytes()
    options = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4"}
    config = transformers.BitsAndBytesConfig(**options, llm_int8_skip_modules=["lm_head", "o_proj"])
    auto = transformers.AutoModelForCausalLM
    theirs = auto.from_pretrained(tiny.save("base", **WIDE), quantization_config=config)
    theirs.save_pretrained("small")
    tiny.tokenizer().save_pretrained("small")
    expected = logits(theirs.dequantize(torch.float32))

    small, wide = load("small"), load("small", None)
    assert sum(map(is_quantised, small.modules())) == 12
    assert not any(map(is_quantised, wide.modules()))
    torch.testing.assert_close(logits(wide), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(logits(small), expected, atol=1e-5 if bits == 4 else 0.1, rtol=0)

    files = replace(ModelFiles.find("small"), bits=None)
    saving.save_adapter(with_adapter(wide), files.tokenizer, Path("adapter"), torch.float32)
    save_usage(Path("adapter"), Usage(), files)
    assert ModelFiles.find("adapter").bits is None


def rewrite(folder, change_tensors, quantization_config):
    tensors = load_file(f"{folder}/model.safetensors")
    change_tensors(tensors)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | {"quantization_config": quantization_config}
    path.write_text(json.dumps(config))


def test_a_checkpoint_in_mxfp4_is_read_exactly():
    """By the OCP's format: E2M1 numbers, the low half first, and a power of two for each 32."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, expected = torch.cat([magnitudes, -magnitudes]), {}

    def to_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"] = codes[..., 0::2] | (codes[..., 1::2] << 4)
            tensors[f"{name}_scales"] = exponents
            values = levels[codes.long()] * 2.0 ** (exponents[..., None].float() - 127)
            expected[name] = values.flatten(2).mT

    folder = tiny.save("base", "gpt_oss", **MODELS["gpt_oss"])
    rewrite(folder, to_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    exact, small = load(folder), load(folder, 8)
    assert is_quantised(small.model.layers[0].mlp.experts)
    dequantise_model(small)
    assert len(expected) == 4
    for name, weights in expected.items():
        assert torch.equal(exact.get_parameter(name), weights)
        assert (small.get_parameter(name) - weights).norm() < 0.01 * weights.norm()


def test_a_checkpoint_in_fp8_is_read_exactly():
    expected = {}

    def to_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scales = torch.rand(*(size // 32 for size in tensors[name].shape)) + 0.5
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            expected[name] = tensors[name].float() * torch.kron(scales, torch.ones(32, 32))

    folder = tiny.save("base", "qwen3", **WIDE)
    rewrite(folder, to_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    model = load(folder)
    for name, weights in expected.items():
        torch.testing.assert_close(model.get_parameter(name), weights)
    assert sum(map(is_quantised, load(folder, 4).modules())) == len(expected) == 14


@pytest.mark.slow
def test_a_run_says_its_base_resumes_and_is_scored_as_it_is_exported(settings):
    settings |= {"model": tiny.save("base", **WIDE), "quantize": "4bit", "lora_rank": 4}
    settings |= {"eval_data": "held-out.jsonl", "keep_best": "last", "deterministic": True}
    run = treadle.train(**settings | {"steps": 3, "lr": 1e-2})
    assert max(line["logprob_gap"] or 0 for line in run.metrics[1:]) < 1e-4
    treadle.train(**settings | {"steps": 2, "lr": 1e-2, "out": "halves"})
    assert runs.same_weights(run, treadle.resume("halves", steps=3))

    def stated(folder):
        return json.loads(Path(folder, "treadle_config.json").read_text())["quantize"]

    adapter = treadle.export(run, "adapter", adapter=True)
    assert (stated(adapter), stated(run.model_path)) == ("4bit", "4bit")
    expected = logits(load(adapter))
    assert (logits(load(adapter, None)) - expected).abs().max() > 0.01
    for folder in (run.model_path, treadle.export(adapter, "merged")):
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)
    assert treadle.evaluate(run)["reward"] == pytest.approx(run.metrics[-1]["eval_reward"])
    for merged in (run.path, "merged"):
        with pytest.raises(treadle.UserError, match="rounds away what its adapter has learned"):
            treadle.train(**settings | {"model": merged, "out": "further"})


def test_the_codes_do_not_depend_on_the_runs_dtype():
    files = replace(ModelFiles.find(tiny.save("base", **WIDE)), bits=4)
    layers = [
        files.load(CPU, dtype).model.layers[0].mlp for dtype in (torch.float32, torch.bfloat16)
    ]
    assert torch.equal(layers[0].up_proj.weight, layers[1].up_proj.weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Add --lora-rank 16"),
        ({"lora_rank": 4, "learners": 2}, "is not sharded"),
        ({"lora_rank": 4, "engine": "vllm"}, "Use --engine builtin"),
    ],
)
def test_what_a_quantised_base_rules_out(settings, changes, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.check(
            **settings | {"model": tiny.save("base", **WIDE), "quantize": "4bit"} | changes
        )


@pytest.mark.slow
def test_importing_bitsandbytes_asks_the_hub_for_no_code():
    program = """
import kernels
kernels.get_kernel = lambda *args, **options: exit("it asked")
from treadle.lm.model.pretrained import import_peft
import_peft()
import sys
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
