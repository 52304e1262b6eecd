"""Chooses how a model is computed on this machine, before its first pass, and says why.

Each fast path is probed here, and not again. A path that is off costs speed, and changes results
by no more than rounding.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from treadle.lm.model.attention import flash, paged
from treadle.lm.model.attention.plan import use_tree_attention
from treadle.lm.model.attention.spans import AttentionKind
from treadle.lm.model.compiled.layers import use_compiled_layers
from treadle.lm.model.compiled.library import why_unusable
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.kernels import float32_head, onednn
from treadle.lm.model.kernels.linear import use_onednn
from treadle.lm.model.kernels.norm import has_plain_norms, use_fused_norms
from treadle.lm.model.loading import Model
from treadle.lm.model.parity import Parity

NEEDS_CPU = "it is for the CPU"
REPLACED = "compiled kernels do its work"


class PathChoice(NamedTuple):
    """Whether one fast path is taken, and if not, why."""

    name: str
    why_not: str | None

    @property
    def is_on(self) -> bool:
        """Return whether the path is taken."""
        return self.why_not is None


@dataclass(frozen=True)
class ComputePaths:
    """The fast paths that one model takes. Sampler and learner both follow them."""

    device: torch.device
    dtype: torch.dtype
    bfloat16: PathChoice  # or float32
    tree: PathChoice  # or the model's own attention and cache
    flash: PathChoice  # or tiles
    compiled: PathChoice  # or tiles, and the next three
    onednn: PathChoice  # or PyTorch's default matrix products
    fused_norms: PathChoice  # or the model's own norms
    float32_head: PathChoice  # or logits in the dtype of the other layers
    # These four are the sampler's alone.
    dense_step: PathChoice  # or transformers' forward
    paged: PathChoice  # or a copy of the keys for each token, and no CUDA graphs
    prepacking: PathChoice
    decode_buffer: PathChoice
    attention_kinds: tuple[AttentionKind, ...]  # of the layers, in order
    # A hybrid's recurrent state is as large as the keys and values of so many tokens.
    state_tokens: int

    def install(self, model: Model) -> None:
        """Replace the forwards of a transformers model's layers by the chosen ones."""
        if self.tree.is_on:
            use_tree_attention(model)
        if self.compiled.is_on:
            head = float32_head.vocabulary_layers(model) if self.float32_head.is_on else []
            use_compiled_layers(model, float32_layers=head)
            return
        if self.onednn.is_on:
            use_onednn(model)
        if self.fused_norms.is_on:
            use_fused_norms(model)
        if self.float32_head.is_on:
            float32_head.use_float32_head(model)

    def describe(self) -> str:
        """Return one line that names this device's paths, with the reason for each that is off."""
        if self.compiled.is_on:
            for_device = [self.compiled, self.dense_step]
        elif self.device.type == "cpu":
            for_device = [self.compiled, self.fused_norms, self.onednn, self.prepacking]
        else:
            for_device = [self.fused_norms, self.flash, self.paged]
        choices = [self.bfloat16, self.tree, *for_device]
        if self.dtype != torch.float32:
            choices.append(self.float32_head)
        taken = [choice.name for choice in choices if choice.is_on]
        missing = [f"{choice.name} ({choice.why_not})" for choice in choices if not choice.is_on]
        sentences = []
        if taken:
            sentences.append(f"With {', '.join(taken)}.")
        if missing:
            sentences.append(f"Without {', '.join(missing)}.")
        return " ".join(sentences)


def choose_paths(
    model: Model, parity: Parity, hardware: Hardware, *, prepacks: bool = False
) -> ComputePaths:
    """Choose the paths for a model. `prepacks` allows the sampler a second copy of the weights."""
    why_not_flash = _why_not_flash(parity, hardware)
    why_not_compiled = why_unusable(hardware.device, hardware.dtype)
    why_not_onednn = _why_not_onednn(hardware) if why_not_compiled else REPLACED
    why_not_paged = _why_not_paged(parity, hardware)
    why_not_buffer = _why_not_buffer(why_not_paged, hardware) if why_not_compiled else REPLACED
    return ComputePaths(
        device=hardware.device,
        dtype=hardware.dtype,
        bfloat16=PathChoice("bfloat16", hardware.why_not_bfloat16()),
        tree=PathChoice("shared prefixes", parity.why_not_tree),
        flash=PathChoice("flash attention", why_not_flash),
        compiled=PathChoice("compiled kernels", why_not_compiled),
        onednn=PathChoice("oneDNN", why_not_onednn),
        fused_norms=PathChoice("fused norms", _why_not_fused_norms(model)),
        float32_head=PathChoice("a float32 head", _why_not_float32_head(model, hardware)),
        dense_step=PathChoice("a compiled sampler", why_not_compiled or parity.why_not_dense_step),
        paged=PathChoice("paged attention in CUDA graphs", why_not_paged),
        prepacking=PathChoice("prepacked weights", _why_not_prepacking(why_not_onednn, prepacks)),
        decode_buffer=PathChoice("a decode buffer", why_not_buffer),
        attention_kinds=parity.attention_kinds,
        state_tokens=_state_tokens(parity, hardware),
    )


def _state_tokens(parity: Parity, hardware: Hardware) -> int:
    numbers = sum(
        kind.key_heads * (kind.key_dim + kind.value_dim) for kind in parity.attention_kinds
    )
    return math.ceil(parity.state_bytes / max(1, numbers * hardware.dtype.itemsize))


def _why_not_flash(parity: Parity, hardware: Hardware) -> str | None:
    if not parity.tree:
        return "the model keeps its own attention"
    return flash.why_unusable(frozenset(parity.attention_kinds), hardware.device, hardware.dtype)


def _why_not_onednn(hardware: Hardware) -> str | None:
    if hardware.device.type != "cpu":
        return NEEDS_CPU
    if not onednn.works(hardware.dtype):
        return "it failed a probe in this dtype"
    return None


def _why_not_fused_norms(model: Model) -> str | None:
    if not has_plain_norms(model):
        return "the model has no plain RMSNorm"
    return None


def _why_not_float32_head(model: Model, hardware: Hardware) -> str | None:
    if hardware.dtype == torch.float32:
        return "it is for 16 bits"
    if not hardware.float32_head:
        return "the settings turn it off"
    if not float32_head.vocabulary_layers(model):
        return "the head is no plain linear layer"
    if not float32_head.works(hardware.device, hardware.dtype):
        return "it failed a probe"
    return None


def _why_not_paged(parity: Parity, hardware: Hardware) -> str | None:
    """Whether a graph can hold the model shows only in its first passes. `GraphCache` then says."""
    if not parity.attention_kinds:
        return "the model keeps its own attention"
    for kind in dict.fromkeys(parity.attention_kinds):
        why_not = paged.why_unusable(kind, hardware.device, hardware.dtype)
        if why_not:
            return why_not
    return None


def _why_not_prepacking(why_not_onednn: str | None, prepacks: bool) -> str | None:
    if why_not_onednn:
        return "they need oneDNN"
    if not prepacks:
        return "this run keeps no second copy of the weights"
    return None


def _why_not_buffer(why_not_paged: str | None, hardware: Hardware) -> str | None:
    if hardware.device.type != "cpu":
        return NEEDS_CPU
    if not why_not_paged:
        return "paged attention needs none"
    return None
