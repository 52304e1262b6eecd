"""Tokens that were added to a model, or that it has never been trained on."""

from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

import treadle
from treadle.lm.model.embeddings import has_untrained_output
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.saving import save_adapter, save_merged

CPU = torch.device("cpu")
TEMPLATE = tiny.TEMPLATE.replace("</s>", "<end>")
TURN_END = 2  # <end>, which the model's files do not declare
UNKNOWN = 3


@pytest.mark.parametrize(
    ("architecture", "added", "options"),
    [
        ("qwen3", 2, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", 2, {"modules_to_save": ["embed_tokens", "lm_head"]}),  # whose head is tied
        (
            "qwen3",
            -3,
            {"modules_to_save": ["embed_tokens", "lm_head"]},
        ),  # cut to the tokenizer's size
        ("qwen3", 2, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("llama", 2, {"trainable_token_indices": [tiny.VOCABULARY, tiny.VOCABULARY + 1]}),
        ("qwen3", 2, {}),
    ],
)
def test_an_adapter_with_resized_embeddings_loads_and_saves_as_it_was_trained(
    architecture, added, options
):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(Path("base").resolve(), architecture)
    )
    model.resize_token_embeddings(tiny.VOCABULARY + added, mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    tokens = torch.tensor([[0, 5, tiny.VOCABULARY + added - 1]])
    expected = model(tokens).logits

    loaded = ModelFiles.find("adapter").load(CPU, torch.float32)
    save_adapter(loaded, tiny.tokenizer(), Path("again"), torch.float32)
    save_merged(loaded, tiny.tokenizer(), Path("merged"), torch.float32)
    again = ModelFiles.find("again").load(CPU, torch.float32)
    for copy in (loaded, again, transformers.AutoModelForCausalLM.from_pretrained("merged")):
        torch.testing.assert_close(copy(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("row", "algorithm"),
    [({"prompt": "a <plan>", "answer": "b"}, "grpo"), ({"prompt": "a", "answer": "<plan>"}, "sft")],
)
@pytest.mark.slow
def test_a_token_without_an_embedding_is_named(row, algorithm):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(tiny.save("model"))
    rewards = {"reward": "exact"} if algorithm == "grpo" else {}
    with pytest.raises(
        (treadle.UserError, treadle.RunFailed), match=r"the token '<plan>'.*resize_token_embeddings"
    ):
        treadle.train(model="model", data=[row], algorithm=algorithm, **rewards)


def test_an_end_token_without_an_embedding_is_passed_over():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.save_pretrained(tiny.save("model"))
    assert ModelFiles.find("model").end_tokens == {tiny.END}


@pytest.mark.parametrize(
    "untrained", [torch.zeros_like, lambda head: head.mean(0), lambda head: head[7] + 1e-3]
)
def test_an_output_row_is_untrained_if_it_is_zero_or_the_mean_or_anothers(untrained):
    model = tiny.model("qwen3")
    head = model.lm_head.weight.data
    assert not has_untrained_output(model, range(tiny.VOCABULARY))
    head[5] = untrained(head).expand_as(head)[0]
    assert has_untrained_output(model, [4, 5])
    assert not has_untrained_output(model, [4])


@pytest.mark.parametrize(
    ("declared_end", "lora_rank", "reply"),
    [(tiny.END, 0, "red<end>"), (tiny.END, 8, "red</s>"), (TURN_END, 8, "red<end>")],
)
@pytest.mark.slow
def test_a_base_model_that_was_never_trained_on_the_turn_end_learns_to_stop(
    declared_end, lora_rank, reply
):
    """As in real base models, the turn end has the output row of other unused tokens, one of which is the likelier."""
    model = tiny.model("qwen3", eos_token_id=declared_end)
    model.lm_head.weight.data[TURN_END] = 0.99 * model.lm_head.weight.data[UNKNOWN]
    model.save_pretrained("base")
    tiny.tokenizer(TEMPLATE).save_pretrained("base")
    settings = {
        "algorithm": "sft",
        "steps": 20,
        "lr": 2e-2,
        "prompts_per_step": 1,
        "dtype": "float32",
    }
    run = treadle.train(
        model="base", data=[{"prompt": "hue?", "answer": "red"}], lora_rank=lora_rank, **settings
    )

    trained = [transformers.AutoModelForCausalLM.from_pretrained(run.model_path)]
    if lora_rank:
        trained.append(peft.AutoPeftModelForCausalLM.from_pretrained(Path(run.path, "adapter")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_path)
    question = [{"role": "user", "content": "hue?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    for model in trained:
        output = model.generate(**prompt, max_new_tokens=10, do_sample=False)
        assert tokenizer.decode(output[0]) == f"<s>u:hue?<end><s>a:{reply}"


@pytest.mark.slow
def test_a_run_of_release_1_0_resumes_without_an_adapter_on_its_head(monkeypatch):
    model = tiny.model("qwen3", eos_token_id=TURN_END)
    model.lm_head.weight.data[TURN_END] = 0
    model.save_pretrained("base")
    tiny.tokenizer(TEMPLATE).save_pretrained("base")
    settings = {
        "model": "base",
        "data": [{"prompt": "hue?", "answer": "red"}],
        "algorithm": "sft",
        "lora_rank": 2,
    }
    settings |= {"prompts_per_step": 1, "dtype": "float32", "out": "run"}
    with monkeypatch.context() as as_in_1_0:
        as_in_1_0.setattr("treadle.domains.language.build.has_untrained_output", lambda *_: False)
        treadle.train(steps=1, **settings)
    monkeypatch.setattr("treadle.runtime.storage.folder.RunFolder.was_begun_in_release_1_0", True)
    treadle.train(steps=2, resume=True, **settings)
    assert not [name for name in peft.utils.load_peft_weights("run/adapter") if "lm_head" in name]
