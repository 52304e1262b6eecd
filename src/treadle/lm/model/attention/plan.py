"""The layout of one forward pass over a tree, and the attention function that follows it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from treadle.lm.model.attention.compiled import CompiledAttention
from treadle.lm.model.attention.flash import FlashAttention
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.attention.tiles import TiledAttention
from treadle.lm.model.loading import Model, unwrapped, vision_modules
from treadle.runtime.system.machine import to_device

IMPLEMENTATION_NAME = "treadle_tree"


class TreeAttention(Protocol):
    """Computes the attention layers of one forward pass."""

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [tokens, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""


class AttentionPlan:
    """Says which keys each token of a pass may see. Every layer reads the same plan."""

    def __init__(
        self,
        tokens: Sequence[int],
        spans: Sequence[TokenSpan],
        device: torch.device,
        *,
        use_flash: bool,
        use_compiled: bool = False,
        pad_keys: bool = False,
    ) -> None:
        """Lay out a pass. `pad_keys` makes flash attention's shapes repeat, for sampling only."""
        self._spans = spans
        self._device = device
        self._use_flash = use_flash
        self._use_compiled = use_compiled
        self._pad_keys = pad_keys
        depths = np.concatenate([np.arange(len(path) - new, len(path)) for path, new in spans])
        # They are one tensor [2, tokens], so that they reach the device in one copy.
        self.tokens_and_depths = to_device(np.stack([np.array(tokens), depths]), device)

    @cached_property
    def tiles(self) -> TiledAttention:
        """Return the layout in tiles. It is built when needed, since most decoding does without."""
        return TiledAttention(self._spans, self._device)

    @cached_property
    def flash(self) -> FlashAttention:
        """Return the layout for the flash kernel."""
        return FlashAttention(self._spans, self._device, padded=self._pad_keys)

    @cached_property
    def compiled(self) -> CompiledAttention:
        """Return the layout for the compiled kernels."""
        return CompiledAttention(self._spans)

    def inputs(self, attention: TreeAttention | None = None) -> dict[str, Any]:
        """Return the keyword arguments for the model's forward.

        By default the spans' paths point into the row itself. An `attention` that wraps this plan
        can take the keys from elsewhere.
        """
        if attention is None:
            attention = self
        tokens, depths = self.tokens_and_depths.split(1)
        return {
            "input_ids": tokens,
            "position_ids": depths,
            "use_cache": False,
            "tree_attention": attention,
        }

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""
        if self._use_flash:
            return self.flash.attend(queries, keys, values, scale, window)
        if self._use_compiled and CompiledAttention.takes(queries, keys, values):
            return self.compiled.attend(queries, keys, values, scale, window, softcap)
        return self.tiles.attend(queries, keys, values, scale, window, softcap)


def use_tree_attention(model: Model) -> None:
    """Replace the model's attention. Its forward then needs `AttentionPlan.inputs`."""
    transformers.AttentionInterface.register(IMPLEMENTATION_NAME, _attention_forward)
    language_model = unwrapped(model)
    if vision_modules(model):
        language_model = language_model.get_decoder()
    language_model.set_attn_implementation(IMPLEMENTATION_NAME)


def _attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,  # [1, key heads, tokens, dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Serve transformers' call from an attention layer. It expects an output and weights."""
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask or sinks of its own")
    if scaling is None:
        scaling = query.shape[3] ** -0.5
    queries = query.squeeze(0).transpose(0, 1).to(value.dtype)
    keys = key.squeeze(0).transpose(0, 1).to(value.dtype)
    values = value.squeeze(0).transpose(0, 1)
    output = tree_attention.attend(queries, keys, values, scaling, sliding_window, softcap)
    return output[None], None
