"""The model families that have been run in llama.cpp, and what it must be told about each."""

import math
from typing import Any, NamedTuple, NoReturn

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from treadle.errors import UserError

OTHER_WAY = "Export it without --format, and try llama.cpp's convert_hf_to_gguf.py on that folder."


class Family(NamedTuple):
    """How llama.cpp's model of a family differs from that of transformers."""

    architecture: gguf.MODEL_ARCH
    rope_types: tuple[str, ...]
    # transformers rotates a head's number i with number i + half. These rotate neighbours.
    rotates_neighbours: bool = False
    # If it is set, every so-manyth layer sees all tokens, and the others a sliding window.
    full_attention_every: int = 0
    # The Gemmas of this depth scale attention by their width, and not by the size of a head.
    depth_scaled_by_width: int = 0

    @property
    def is_gemma(self) -> bool:
        """True for the families that use GELU, and whose norms store their weight minus 1."""
        return self.architecture in (gguf.MODEL_ARCH.GEMMA2, gguf.MODEL_ARCH.GEMMA3)


_LLAMA = Family(
    gguf.MODEL_ARCH.LLAMA, ("default", "linear", "llama3", "yarn"), rotates_neighbours=True
)
# By transformers' `model_type`. An entry needs a case in tests/exporting/test_llama_cpp.py.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family(gguf.MODEL_ARCH.QWEN2, ("default", "yarn")),
    # With YaRN, Ollama's Qwen3 gives other probabilities than transformers'.
    "qwen3": Family(gguf.MODEL_ARCH.QWEN3, ("default",)),
    "smollm3": Family(gguf.MODEL_ARCH.SMOLLM3, ("default",), rotates_neighbours=True),
    "gemma2": Family(
        gguf.MODEL_ARCH.GEMMA2, ("default",), full_attention_every=2, depth_scaled_by_width=46
    ),
    "gemma3_text": Family(
        gguf.MODEL_ARCH.GEMMA3,
        ("default", "linear"),
        full_attention_every=6,
        depth_scaled_by_width=62,
    ),
}
# llama.cpp is told only of these. Its other values for YaRN are transformers' defaults.
YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
SMOLLM3_NO_ROPE_EVERY = 4  # layers


def refuse(what: str) -> NoReturn:
    """Refuse something that has never been run in llama.cpp."""
    raise UserError(f"GGUF export has not been tried with {what}. {OTHER_WAY}")


class Architecture:
    """A model's layers, in llama.cpp's terms. Making one refuses what llama.cpp would get wrong."""

    def __init__(self, config: Any) -> None:
        if config.model_type not in FAMILIES:
            refuse(f"the family {config.model_type}, but only with {', '.join(FAMILIES)}")
        self._config = config
        self._family = FAMILIES[config.model_type]
        self._names = gguf.get_tensor_name_map(self._family.architecture, config.num_hidden_layers)
        self._width_per_head = config.hidden_size // config.num_attention_heads
        self._head_size = getattr(config, "head_dim", None) or self._width_per_head
        # A family with two kinds of layer may have settings for each.
        self._rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        self._sliding_rope = config.rope_parameters.get("sliding_attention", self._rope)

        for setting, is_supported in self._supported_settings().items():
            if not is_supported:
                refuse(f"{config.model_type} models that have this one's {setting}")

    @property
    def name(self) -> str:
        """Return llama.cpp's name for the architecture."""
        return gguf.MODEL_ARCH_NAMES[self._family.architecture]

    def _supported_settings(self) -> dict[str, bool]:
        """Say, for each setting that llama.cpp is not told of, whether it has the assumed value."""
        config = self._config
        supported = {
            f"rope_parameters ({self._rope['rope_type']})": self._has_supported_rope(),
            "layer_types": self._has_usual_layer_types(),
        }
        if self._family is not _LLAMA:
            supported["attention_bias"] = not getattr(config, "attention_bias", False)
            supported["mlp_bias"] = not getattr(config, "mlp_bias", False)
        if config.model_type == "qwen2":
            supported["head_dim"] = self._head_size == self._width_per_head
        if config.model_type == "smollm3":
            layers = range(1, config.num_hidden_layers + 1)
            has_rope = [layer % SMOLLM3_NO_ROPE_EVERY != 0 for layer in layers]
            supported["no_rope_layers"] = list(config.no_rope_layers) == has_rope
        if self._family.is_gemma:
            return supported | self._supported_gemma_settings()
        return supported | {"hidden_act": config.hidden_act == "silu"}

    def _supported_gemma_settings(self) -> dict[str, bool]:
        config = self._config
        is_gemma2 = config.model_type == "gemma2"
        scalar = self._head_size
        if config.num_hidden_layers == self._family.depth_scaled_by_width:
            scalar = self._width_per_head
        return {
            "hidden_activation": config.hidden_activation == "gelu_pytorch_tanh",
            "query_pre_attn_scalar": config.query_pre_attn_scalar == scalar,
            "attn_logit_softcapping": bool(config.attn_logit_softcapping) == is_gemma2,
            "final_logit_softcapping": bool(config.final_logit_softcapping) or not is_gemma2,
            "use_bidirectional_attention": not config.use_bidirectional_attention,
        }

    def _has_supported_rope(self) -> bool:
        rope = self._rope
        if rope["rope_type"] == "yarn" and not (rope.keys() <= YARN_KEYS and rope.get("factor")):
            return False
        if self._sliding_rope is not rope and self._sliding_rope["rope_type"] != "default":
            return False
        is_whole_head = rope.get("partial_rotary_factor", 1) == 1
        return is_whole_head and rope["rope_type"] in self._family.rope_types

    def _has_usual_layer_types(self) -> bool:
        period = self._family.full_attention_every or 1
        layer_types = getattr(self._config, "layer_types", None) or []
        for number, layer_type in enumerate(layer_types, start=1):
            if (layer_type == "full_attention") != (number % period == 0):
                return False
        return True

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Add the model's sizes and settings to a file."""
        config = self._config
        context = config.max_position_embeddings
        if config.model_type == "mistral" and config.sliding_window:
            # llama.cpp's Llama has no window, and up to this length the window hides nothing.
            context = min(context, config.sliding_window)
        writer.add_context_length(context)
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)

        if self._family.is_gemma:
            writer.add_sliding_window(config.sliding_window)
            writer.add_rope_freq_base_swa(self._sliding_rope["rope_theta"])
            # Ollama has a name of its own for that.
            ollama_key = f"{self.name}.rope.local.freq_base"
            writer.add_float32(ollama_key, self._sliding_rope["rope_theta"])
            if config.attn_logit_softcapping:
                writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
            if config.final_logit_softcapping:
                writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def extra_tensors(self) -> dict[str, torch.Tensor]:
        """Return what llama.cpp reads from a tensor, and transformers works out from the config."""
        if self._rope["rope_type"] != "llama3":
            return {}
        exponents = torch.arange(0, self._head_size, 2) / self._head_size
        unscaled = torch.exp(-exponents * math.log(self._rope["rope_theta"]))
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self._config, "cpu")
        return {"rope_freqs.weight": unscaled / scaled}

    def tensor_name(self, name: str) -> str:
        """Return llama.cpp's name for one of transformers' tensors."""
        translated = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        lacks_head = name == "lm_head.weight" and self._config.model_type == "gemma2"
        if translated is None or lacks_head:
            refuse(f"{self._config.model_type} models that have their own {name}")
        return translated

    def to_llama_cpp(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return one of transformers' tensors as llama.cpp wants it."""
        if self._is_stored_minus_one(name):
            return tensor + 1
        if self._is_reordered(name):
            # (heads, halves, pairs, ...) becomes (heads, pairs, halves, ...).
            rows = tensor.unflatten(0, (-1, 2, self._head_size // 2))
            return rows.transpose(1, 2).flatten(0, 2)
        return tensor

    def from_llama_cpp(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Undo `to_llama_cpp`."""
        if self._is_stored_minus_one(name):
            return tensor - 1
        if self._is_reordered(name):
            rows = tensor.unflatten(0, (-1, self._head_size // 2, 2))
            return rows.transpose(1, 2).flatten(0, 2)
        return tensor

    def _is_stored_minus_one(self, name: str) -> bool:
        return self._family.is_gemma and name.endswith("norm.weight")

    def _is_reordered(self, name: str) -> bool:
        return self._family.rotates_neighbours and (".q_proj." in name or ".k_proj." in name)
