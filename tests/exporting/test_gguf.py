"""What a GGUF export keeps of a run, and what it refuses. test_llama_cpp.py runs the files."""

import json
from pathlib import Path

import gguf
import gguf_models
import pytest
import tiny
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import treadle
from treadle.domains.language.model_names import model_files
from treadle.lm.gguf.weights import quantise
from treadle.lm.gguf.writing import GgufExport
from treadle.lm.model import saving

Q8_0 = gguf.GGMLQuantizationType.Q8_0
GEMMA = {"query_pre_attn_scalar": 8}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def as_q8_0(weights):
    return torch.tensor(gguf.dequantize(quantise(weights).numpy(), Q8_0))


def test_q8_0_is_as_close_as_llama_cpps_own_rounding():
    weights = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    weights[0] = 0
    weights[1] *= 1e-9
    reference = torch.tensor(gguf.dequantize(gguf.quantize(weights.numpy(), Q8_0), Q8_0))
    assert (as_q8_0(weights) - weights).norm() <= (reference - weights).norm()
    assert not as_q8_0(weights)[:2].any()
    with pytest.raises(treadle.UserError, match="too large for q8_0"):
        quantise(weights * 1e8)


def test_q8_0_keeps_an_update_that_is_far_smaller_than_its_steps():
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(2048, 1024, generator=generator).bfloat16().float()
    update = 3e-4 * torch.randn(base.shape, generator=generator)

    def share_kept(rounding):
        change = rounding(base + update) - rounding(base)
        return float((change * update).sum() / update.square().sum())

    assert share_kept(lambda weights: weights.bfloat16().float()) < 0.5
    assert share_kept(as_q8_0) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_bias": True}), ("qwen3", {}), ("gemma3_text", GEMMA)],
)
def test_the_weights_that_are_scored_are_the_files(family, changes, monkeypatch):
    monkeypatch.setattr(saving, "PART_WEIGHTS", 1)
    gguf_models.save(Path("model"), family, **changes)
    original = load("model")
    for dtype, rounded in {"float32": lambda weights: weights, "q8_0": as_q8_0}.items():
        out, scored = Path(dtype), Path(f"{dtype}-scored")
        out.mkdir()
        scored.mkdir()
        export = GgufExport(model_files("model"), None, dtype)
        assert export.write(original, out, pytest.fail) == (dtype == "q8_0")
        export.read_back(out, scored, torch.float32)
        found = load(scored).state_dict()
        for name, weights in original.state_dict().items():
            expected = rounded(weights) if weights.ndim == 2 else weights
            assert torch.allclose(found[name], expected, rtol=0, atol=1e-6), name


@pytest.mark.slow
def test_a_runs_export_is_scored_with_its_rounded_weights(settings, capsys, monkeypatch):
    treadle.train(**settings, eval_data="held-out.jsonl", lora_rank=2, inline=True)
    reward = treadle.evaluate("run")["reward"]
    assert reward > 0
    treadle.export("run", "half", format="gguf")
    assert f"{reward:.3f} before, {reward:.3f} with float16 weights" in capsys.readouterr().err
    files = {path.name for path in Path("half").iterdir()}
    assert files == {"model-f16.gguf", "Modelfile", "README.md"}
    for name in ("half", "half/model-f16.gguf"):
        with pytest.raises(treadle.UserError, match="is GGUF"):
            treadle.evaluate(name, data="held-out.jsonl", reward="f1")

    # With matrices of zeros the model says only its first token, which is no digit.
    monkeypatch.setattr("treadle.lm.gguf.weights.quantise", lambda rows: quantise(0 * rows))
    treadle.export("run", "ruined", format="gguf", dtype="q8_0")
    assert f"{reward:.3f} before, 0.000 with q8_0 weights" in capsys.readouterr().err
    assert "| 0.000 (" in Path("ruined/README.md").read_text()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {}, "the family gpt2, but only with llama, mistral"),
        ("experts", {}, "the family qwen3_moe"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "layer_types"),
        ("gemma3_text", {}, "query_pre_attn_scalar"),
        ("gemma2", GEMMA | {"tie_word_embeddings": False}, "their own lm_head.weight"),
    ],
)
def test_a_model_that_llama_cpp_has_not_run_is_refused_by_name(family, changes, message):
    tiny.save("model", family, **changes)
    with pytest.raises(treadle.UserError, match=f"has not been tried with .*{message}"):
        treadle.export("model", "out", format="gguf")
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_a_tokenizer_that_llama_cpp_has_not_run_is_refused_by_name():
    def refusal(kind, template=gguf_models.CHATML, added=(), **parts):
        gguf_models.save(Path("model"), kind=kind, template=template)
        core = Tokenizer.from_file("model/tokenizer.json")
        core.add_tokens(list(added))
        for name, part in parts.items():
            setattr(core, name, part)
        core.save("model/tokenizer.json")
        with pytest.raises(treadle.UserError, match="has not been tried") as error:
            treadle.export("model", "out", format="gguf")
        return str(error.value)

    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    by_commas = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(",+"), "isolated"), bytes_only])
    pieces = models.WordPiece({"[UNK]": 4, "a": 5})
    assert '"Regex": ",+"' in refusal("gpt-2", pre_tokenizer=by_commas)
    assert "Lowercase" in refusal("gpt-2", normalizer=normalizers.Lowercase())
    assert "WordPiece" in refusal("gpt-2", model=pieces)
    assert "NFKC" in refusal("mistral", normalizer=normalizers.NFKC())
    assert "only some parts" in refusal("mistral", template="Q:" + gguf_models.CHATML)
    assert "such as user" in refusal("gpt-2", added=[AddedToken("user", rstrip=True)])


def test_stops_that_a_file_cannot_hold_are_told(capsys):
    gguf_models.save(Path("model"), usage={"stop": ['"""\nFROM x', "\x07", "fine"]})
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 3, 4]}))
    treadle.export("model", "out", format="gguf", dtype="float32")
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("A Modelfile cannot hold the stop string") == 2
    assert "no place for stop strings" in said
    assert "may not stop at !" in said
    lines = Path("out/Modelfile").read_text().splitlines()
    assert [line for line in lines if "stop" in line] == ['PARAMETER stop """fine"""']


def test_a_template_whose_turns_differ_is_not_guessed_at(capsys):
    numbered = "{% for m in messages %}{{ loop.index }}:{{ m.content }}</s>{% endfor %}"
    tiny.save("model", template=numbered)
    treadle.export("model", "out", format="gguf", dtype="float32")
    assert "sees only the last message" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "Choose from transformers, gguf"),
        ({"dtype": "q8_0"}, "q8_0 needs --format gguf"),
        ({"format": "gguf", "dtype": "q4_k_m"}, "Choose from float16, q8_0"),
        ({"format": "gguf", "adapter": True}, "Remove --adapter"),
    ],
)
def test_options_that_do_not_fit_are_refused(model_folder, options, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.export(model_folder, "out", **options)
