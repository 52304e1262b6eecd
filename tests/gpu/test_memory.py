"""The memory plan against whole steps on fake tensors, and the manual's table that follows from it."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from fake_steps import peaks_of_two_steps
from popular_models import MODELS, WAYS, config_of, needs_of, plan_for, smallest_card

import treadle
from treadle.cli.reports import check_lines
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.model import hardware
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import trainable
from treadle.lm.settings import LearnerSettings, ModelSettings
from treadle.runtime.system.machine import ProcessRole

PAGE = Path(__file__).parents[2] / "docs" / "gpus.md"
TARGETS = [
    ("Qwen3-8B", "LoRA on 4 bits", 16),
    ("Qwen3-4B", "all weights", 80),
    ("Qwen3-30B-A3B", "LoRA on 4 bits", 48),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), [target[:2] for target in TARGETS])
def test_whole_steps_stay_just_within_the_plan(name, way):
    """Four layers keep it quick. `benchmarks/memory.py` runs them all."""
    needs = needs_of(name, num_hidden_layers=4)
    plan = plan_for(needs, way, smallest_card(needs, way))
    peaks = peaks_of_two_steps(plan)
    assert peaks.pop("host") <= plan.host_bytes
    assert 0.8 * plan.peak < max(peaks.values()) <= plan.peak < plan.free


@pytest.mark.slow
def test_the_manual_has_the_smallest_card_for_each_popular_model():
    """After a change, run it with WRITE_DOCS=1."""
    lines, cards = [], {}
    for name, (_, _, billions) in MODELS.items():
        needs = needs_of(name)
        sizes = needs.sizes
        assert sizes.weights / 1e9 == pytest.approx(billions, abs=0.011)
        cards |= {(name, way): smallest_card(needs, way) for way in WAYS}
        learning = "Tiles" if sizes.has_unfused_attention else "Flash"
        decoding = "Paged, with states" if sizes.state else "Paged"
        cells = [name, learning, decoding, *(f"{cards[name, way]} GB" for way in WAYS)]
        lines.append(f"| {' | '.join(cells)} |\n")
    assert all(cards[name, way] <= card for name, way, card in TARGETS)

    before, rule, after = PAGE.read_text().partition("|---|---|---|---|---|---|\n")
    page = before + rule + "".join(lines) + after[after.index("\n\n") + 1 :]
    if os.environ.get("WRITE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


def check(settings, name, **changes):
    config_of(name, max_position_embeddings=40_960).save_pretrained(name)
    tiny.tokenizer().save_pretrained(name)
    return treadle.check(
        **settings
        | {"model": name, "dtype": "auto", "device": "auto", "max_tokens": 4096}
        | changes
    )


@pytest.mark.slow
def test_check_plans_for_a_gpu_without_one_and_names_the_least_change(settings):
    report = check(settings, "Qwen3-4B", device_memory="80GB")
    assert report["hardware"] == "cuda, bfloat16"
    assert report["memory"]["gpu"]["optimiser_state"] == "host"
    assert "the optimiser's state in main memory" in "\n".join(check_lines(report))
    assert not any("memory" in warning for warning in report["warnings"])

    for card, remedy in {
        "24GB": "It fits with --lora-rank 16, which",
        "9GB": "It fits with --lora-rank 16 --quantize 4bit, which",
        "2GB": "Even with --lora-rank 16 --quantize 4bit it needs",
    }.items():
        with pytest.raises(treadle.UserError, match=remedy):
            check(settings, "Qwen3-4B", device_memory=card)
    with pytest.raises(treadle.UserError, match="It fits with --optimiser-state host"):
        check(settings, "Qwen3-4B", device_memory="64GB", optimiser_state="device")
    with pytest.raises(treadle.UserError, match="It fits with --lora-rank 16 --learners 4"):
        check(settings, "Qwen3-4B", device_memory="8GB", learners=2)
    large = check(settings, "Qwen3-4B", device_memory="80GB", cache_tokens=10**6, pack_tokens=10**6)
    assert sum("the GPU has room for" in warning for warning in large["warnings"]) == 2
    long = check(settings, "Qwen3-4B", device_memory="16GB", lora_rank=16, max_tokens=30_000)
    assert any("tokens will not fit" in warning for warning in long["warnings"])


def test_a_size_needs_its_unit():
    assert ModelSettings(device_memory="23.5 GiB").device_memory_bytes == 47 * 2**29
    for size in (24, "24", "large"):
        with pytest.raises(ValueError, match="such as 24GB"):
            ModelSettings(device_memory=size)


def test_ranks_divide_the_weights_between_them():
    needs = plan_for(needs_of("Qwen3-14B"), "all weights", 80).needs
    plan = MemoryPlan.of(replace(needs, role=ProcessRole(samples=False, ranks=4)))
    assert plan.needs.resident_bytes == 16 * needs.sizes.weights // 4
    assert plan.least < plan.free
    # With two axes, the embeddings and the head are sharded over only one.
    split = replace(needs, role=ProcessRole(samples=False, ranks=4, tensor_parallel=2))
    unsplit = needs.sizes.outer_weights
    assert split.resident_bytes == pytest.approx(4 * (needs.sizes.weights + unsplit), rel=1e-3)


def test_an_older_gpu_gets_float16_unless_the_model_overflows_it(monkeypatch):
    monkeypatch.setattr(hardware, "find_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    chosen = [
        Hardware.choose(ModelSettings(), config_of(name)) for name in ("Qwen3-4B", "Gemma-3-4B")
    ]
    assert [each.dtype for each in chosen] == [torch.float16, torch.float32]


def test_by_default_no_expert_and_no_unused_vision_tower_is_trained():
    def adapted(name, **options):
        skeleton = needs_of(name).files.skeleton()
        return trainable(with_new_adapter(skeleton, LearnerSettings(lora_rank=16), 0, **options))

    assert all(".self_attn." in name for name in adapted("Qwen3-30B-A3B"))
    assert all(".language_model." in name for name in adapted("Gemma-3-4B"))
    # Runs of release 1.0 go on as they began.
    assert any(".experts." in name for name in adapted("Qwen3-30B-A3B", adapts_every_part=True))
    assert any("vision_tower" in name for name in adapted("Gemma-3-4B", adapts_every_part=True))
