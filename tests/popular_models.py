"""The shapes of some popular models, from their published configs, and plans for their memory."""

from dataclasses import replace

import torch
import transformers

from treadle.lm.memory.needs import Needs
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import LearnerSettings
from treadle.runtime.system.machine import ProcessRole

PROMPT_TOKENS = 512
ANSWER_TOKENS = 4096


def dense(width, mlp, layers, heads, key_heads, head_dim=128, vocabulary=151_936, tied=False):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
SIGLIP = TOWER | {"num_hidden_layers": 27, "num_attention_heads": 16, "vision_use_head": False}
# By name: the model's type, its config, and its published number of parameters in billions.
MODELS = {
    "Qwen3-0.6B": ("qwen3", dense(1024, 3072, 28, 16, 8, tied=True), 0.6),
    "LFM2-1.2B": (
        "lfm2",
        dense(2048, 12288, 16, 32, 8, 64, 65_536, tied=True)
        | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        1.17,
    ),
    "SmolLM3-3B": ("smollm3", dense(2048, 11008, 36, 16, 4, 128, 128_256, tied=True), 3.08),
    "Llama-3.2-3B": ("llama", dense(3072, 8192, 28, 24, 8, 128, 128_256, tied=True), 3.21),
    "Qwen3-4B": ("qwen3", dense(2560, 9728, 36, 32, 8, tied=True), 4.02),
    "Gemma-3-4B": (
        "gemma3",
        {
            "text_config": dense(2560, 10240, 34, 8, 4, 256, 262_208, tied=True)
            | {"sliding_window": 1024},
            "vision_config": SIGLIP | {"image_size": 896, "patch_size": 14},
        },
        4.3,
    ),
    "Llama-3.1-8B": ("llama", dense(4096, 14336, 32, 32, 8, 128, 128_256), 8.03),
    "Qwen3-8B": ("qwen3", dense(4096, 12288, 36, 32, 8), 8.19),
    "Qwen3-VL-8B": (
        "qwen3_vl",
        {
            "text_config": dense(4096, 12288, 36, 32, 8),
            "vision_config": TOWER | {"depth": 27, "num_heads": 16, "out_hidden_size": 4096},
        },
        8.77,
    ),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        dense(4096, 12288, 32, 16, 4, 256, 248_320)
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        8.95,  # without its vision tower
    ),
    "Qwen3-14B": ("qwen3", dense(5120, 17408, 40, 40, 8), 14.77),
    "gpt-oss-20b": (
        "gpt_oss",
        dense(2880, 2880, 24, 64, 8, 64, 201_088)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
        20.91,
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        dense(2048, 6144, 48, 32, 4)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        30.53,
    ),
}
WAYS = {"all weights": (0, None), "LoRA": (16, None), "LoRA on 4 bits": (16, 4)}


def config_of(name, **changes):
    kind, values, _ = MODELS[name]
    return transformers.AutoConfig.for_model(kind, **values | changes)


def needs_of(name, **changes):
    config = config_of(name, **changes)
    processor = "a processor" if config.model_type == "qwen3_vl" else None
    files = ModelFiles(name, None, 0, config, None, frozenset(), processor)
    hardware = Hardware(torch.device("cuda"), torch.bfloat16, is_imagined=True)
    role = ProcessRole(shares_weights=True)
    return Needs(files, hardware, role, LearnerSettings(), PROMPT_TOKENS + ANSWER_TOKENS)


def plan_for(needs, way, gigabytes):
    rank, bits = WAYS[way]
    changed = replace(
        needs,
        files=replace(needs.files, bits=bits),
        learner=LearnerSettings(lora_rank=rank),
        hardware=replace(needs.hardware, memory_limit=gigabytes * 10**9),
    )
    return MemoryPlan.of(changed)


def smallest_card(needs, way):
    """In whole gigabytes. A larger card has larger passes, so the need grows with the card."""
    gigabytes = 1
    while True:
        plan = plan_for(needs, way, gigabytes)
        if plan.least <= plan.free:
            return gigabytes
        gigabytes = max(gigabytes + 1, plan.least // 10**9)
