"""The families of dense transformers whose layers `step` can run, and where their parts are."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from treadle.lm.model.attention.compiled import has_kernel
from treadle.lm.model.compiled.layers import find_activation
from treadle.lm.model.quantised.layers import is_quantised


@dataclass(frozen=True)
class Family:
    """The names of a layer's norms, by their place. None means that there is no norm there."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    norm_offset: float = 0.0  # is added to every norm's weight
    rotary_by_layer_type: bool = False  # local and global layers turn at different speeds


GEMMA_NORMS: dict[str, Any] = {
    "after_attention": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
    "norm_offset": 1.0,
}
# By transformers' `model_type`. A family is listed only if its layers do nothing else at any
# length, because the start-up check sees only a few tokens.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "smollm3": Family(),
    "gemma2": Family(**GEMMA_NORMS),
    "gemma3_text": Family(**GEMMA_NORMS, rotary_by_layer_type=True),
    "olmo2": Family(
        before_attention=None,
        after_attention="post_attention_layernorm",
        before_mlp=None,
        after_mlp="post_feedforward_layernorm",
    ),
}


def why_not_dense(model: Any) -> str | None:
    """Return why `step` cannot run a model's layers, or None if it may."""
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"it does not know the family {config.model_type}"
    heads_per_key = config.num_attention_heads // config.num_key_value_heads
    for layer in model.get_decoder().layers:
        if not has_kernel(heads_per_key, layer.self_attn.head_dim):
            return "the model's attention heads are too large"
        if find_activation(activation_of(layer.mlp)) is None:
            return "it does not know the model's activation"
        if any(map(is_quantised, layer.modules())):
            return "the model is quantised"
        if not all(_is_plain(module) for module in layer.modules()):
            return "the adapter is not a plain LoRA"
    return None


def activation_of(mlp: Any) -> nn.Module:
    """Return an MLP's activation function, which Phi-3 names differently."""
    return mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn


def _is_plain(module: Any) -> bool:
    """Return False for any of peft's wrappers but that of LoRA, without a variant such as DoRA."""
    if not type(module).__module__.startswith("peft."):
        return True
    is_lora = hasattr(module, "lora_A") and type(module.base_layer) is nn.Linear
    return is_lora and not module.lora_variant and not module.merged
