"""Models and adapters as other programs leave them."""

import asyncio
import json
from pathlib import Path

import huggingface_hub
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mistral import tokenizer as mistral
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import treadle
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.saving import save_merged

CPU, TOKENS = torch.device("cpu"), torch.tensor([[0, 5, 6]])


def adapter_on(base, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    ).save_pretrained("adapter")
    return "adapter"


def test_an_adapter_whose_tensors_have_other_names_is_refused_and_not_loaded_blank(model_folder):
    path = Path(adapter_on(model_folder), "adapter_model.safetensors")
    save_file(
        {
            name.replace(".layers", ".language_model.layers"): own
            for name, own in load_file(path).items()
        },
        path,
    )
    with pytest.raises(treadle.UserError, match="must fit"):
        ModelFiles.find("adapter").load(CPU, torch.float32)


def test_an_adapter_that_rewrites_its_base_spares_the_one_that_others_share(model_folder):
    bases = {}
    shared = ModelFiles.find(str(model_folder)).load(CPU, torch.float32, bases)
    before = shared(TOKENS).logits
    ModelFiles.find(adapter_on(model_folder, init_lora_weights="olora")).load(
        CPU, torch.float32, bases
    )
    assert torch.equal(shared(TOKENS).logits, before)


@pytest.mark.parametrize("template", [None, "{{ 'its own' }}"])
def test_an_adapter_from_the_hub_has_its_own_tokenizer_or_else_its_bases(
    model_folder, monkeypatch, template
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path.cwd()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit, cached = "0" * 40, Path("models--owner--adapter")
    for folder in ("refs", "snapshots"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    snapshot = Path(adapter_on(model_folder)).rename(cached / "snapshots" / commit)
    if template:
        tiny.tokenizer(template).save_pretrained(snapshot)
    assert ModelFiles.find("owner/adapter").tokenizer.chat_template == (template or tiny.TEMPLATE)


def test_an_adapter_that_brings_only_a_tokenizer_sees_through_its_bases_processor():
    base = tiny.save_seeing(Path("seeing").resolve())
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(
        "adapter"
    )
    tiny.byte_tokenizer().save_pretrained("adapter")
    assert ModelFiles.find("adapter").processor.image_seq_len == 4


@pytest.mark.parametrize("sees", [False, True])
def test_mistrals_own_tokenizer_which_has_no_chat_template_is_passed_over(sees, monkeypatch):
    """transformers is made to believe that mistral-common is installed, and that these models are Mistral's."""
    folder = tiny.save_seeing("model") if sees else tiny.save("model", "mistral")
    Path(folder, "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(
        TOKENIZER_MAPPING_NAMES, "idefics3" if sees else "mistral", "MistralCommonBackend"
    )
    with pytest.raises(
        (ImportError, NameError, AttributeError)
    ):  # so left to itself, it does reach for that package
        transformers.AutoTokenizer.from_pretrained(folder)
    files = ModelFiles.find(folder)
    assert files.tokenizer.chat_template == (tiny.SEEING_TEMPLATE if sees else tiny.TEMPLATE)
    files.processor_or_tokenizer.save_pretrained("saved")
    assert not any("mistral_format" in path.read_text() for path in Path("saved").iterdir())


def test_generation_settings_are_saved_as_they_came_however_odd():
    model = tiny.model()
    model.generation_config.temperature, model.generation_config.pad_token_id = 0.9, -1
    save_merged(model, tiny.tokenizer(), Path("saved"), torch.float32)
    saved = json.loads(Path("saved/generation_config.json").read_text())
    assert (saved["temperature"], saved["pad_token_id"]) == (0.9, -1)


def test_a_roberta_classifier_with_only_id2label_scores_a_text_beyond_its_length():
    sizes = {"vocab_size": 264, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(
        **sizes, max_position_embeddings=20, id2label={0: "bad", 1: "good"}
    )
    transformers.RobertaForSequenceClassification(config).save_pretrained("scorer")
    saved = json.loads(Path("scorer/config.json").read_text())
    Path("scorer/config.json").write_text(json.dumps(saved | {"label2id": None}))
    tiny.byte_tokenizer().save_pretrained("scorer")
    messages = [{"role": "user", "content": "a" * 50}, {"role": "assistant", "content": "b"}]
    good, bad = (
        asyncio.run(treadle.RewardModel("scorer", label=label)(messages))
        for label in ("good", "bad")
    )
    assert good + bad == pytest.approx(1)
    assert good != bad
