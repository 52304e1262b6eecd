import json
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import treadle

pytestmark = pytest.mark.slow


def logits(model):
    return model(torch.tensor([[0, 5, 6, 7]])).logits.float()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_a_run_is_evaluated_with_its_own_settings(settings):
    run = treadle.train(**settings, eval_data="held-out.jsonl", system="be")
    result = treadle.evaluate("run")
    assert (result["rows"], result["temperature"]) == (8, 0)
    assert result["reward"] == pytest.approx(run.metrics[-1]["eval_reward"])
    assert treadle.evaluate("run", data=["a", "b"], reward=lambda completion: 3)["reward"] == 3


def test_avg_at_k_and_pass_at_k(model_folder):
    def reward(completions, right, **_):
        return [index < right[0] for index in range(len(completions))]

    rows = [{"prompt": "a", "right": right} for right in (0, 1, 2, 4)]
    result = treadle.evaluate(model_folder, data=rows, reward=reward, samples=4, max_tokens=2)
    assert (result["temperature"], result["episodes"]) == (1, 16)
    assert result["reward"] == result["pass@1"] == 7 / 16
    assert (result["pass@2"], result["pass@4"]) == pytest.approx(
        ((0 + 3 / 6 + 5 / 6 + 1) / 4, 3 / 4)
    )
    assert result["intervals"]["pass@4"] == pytest.approx((0.3006, 0.9544), abs=1e-4)


def test_more_rows_than_one_batch_are_each_evaluated_once(model_folder):
    rows = [{"prompt": "a", "number": number} for number in range(300)]
    result = treadle.evaluate(
        model_folder, data=rows, reward=lambda completion, number: number, max_tokens=1
    )
    assert (result["rows"], result["reward"]) == (300, 149.5)


def test_exports_of_a_lora_run_all_give_the_trained_model(settings):
    run = treadle.train(**settings, lora_rank=4, lora={"alpha": 16})
    trained = logits(load(run.model_path))
    assert (trained - logits(load(settings["model"]))).abs().max() > 0.1
    for adapter in (
        "run/adapter",
        treadle.export(treadle.Run(Path("run")), "adapter", adapter=True),
    ):
        adapted = peft.PeftModel.from_pretrained(load(settings["model"]), adapter)
        assert torch.allclose(logits(adapted), trained, atol=1e-4)
    assert torch.allclose(logits(load(treadle.export("run/adapter", "merged"))), trained, atol=1e-4)

    for name, adapter in (("model", False), ("adapter_model", True)):
        folder = treadle.export("run", name, adapter=adapter, dtype="bfloat16")
        assert {tensor.dtype for tensor in load_file(folder / f"{name}.safetensors").values()} == {
            torch.bfloat16
        }
    assert load("model").dtype == torch.bfloat16
    with pytest.raises(treadle.UserError, match="not an empty folder"):
        treadle.export("run", "merged")
    with pytest.raises(treadle.UserError, match="has no adapter"):
        treadle.export("merged", "none", adapter=True)


def test_an_adapter_trains_further_with_itself_as_the_reference_and_no_dropout(settings):
    treadle.train(**settings, lora_rank=4)
    config = Path("run/adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.5}))
    settings |= {"model": "run/adapter", "out": "further", "kl_coef": 0.1, "steps": 1}
    treadle.train(**settings)
    first, second = treadle.resume("further", steps=2).metrics
    assert first["kl"] == 0 < second["kl"]
    assert second["logprob_gap"] < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_head_merges_without_changing_the_embedding(settings):
    run = treadle.train(**settings, lora_rank=4, lora={"target_modules": "q_proj,lm_head"})
    adapted = peft.PeftModel.from_pretrained(load(settings["model"]), "run/adapter")
    assert torch.allclose(logits(load(run.model_path)), logits(adapted), atol=1e-4)


def test_a_hub_data_set_is_evaluated_on_its_test_split(settings, monkeypatch):
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, split: {"train": ["a"] * 5, "test": ["b"] * 3}[split]
    )
    run = treadle.train(**settings | {"data": "owner/set", "eval_data": "owner/set"})
    assert run.metrics[-1]["eval_episodes"] == treadle.evaluate("run")["rows"] == 3


def test_with_several_rewards_a_pass_needs_full_marks(model_folder):
    settings = {
        "data": ["a"],
        "reward": [lambda completion: 1, lambda completion: 0],
        "max_tokens": 1,
    }
    assert treadle.evaluate(model_folder, **settings)["pass@1"] == 0
    assert treadle.evaluate(model_folder, **settings, pass_threshold=1)["pass@1"] == 1
