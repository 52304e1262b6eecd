"""The layout of one forward pass over a tree, and the attention function that follows it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from treadle.lm.model.attention.compiled import CompiledAttention
from treadle.lm.model.attention.flash import FlashAttention
from treadle.lm.model.attention.spans import TokenSpan, depths_of
from treadle.lm.model.attention.tiles import TiledAttention
from treadle.lm.model.loading import Model, unwrapped, vision_modules
from treadle.lm.model.recurrent.mixers import use_tree_mixers
from treadle.lm.model.recurrent.recurrence import Recurrence, TreeRecurrence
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
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim].

        `sinks` [heads] are scores that take part in each softmax, and have no value.
        """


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
        recurrence: Recurrence | None = None,
        positions: np.ndarray | None = None,
    ) -> None:
        """Lay out a pass. A hybrid model needs a `recurrence` if it continues earlier ones.

        `positions` [axes, tokens] are for a model that does not go by the tokens' depths alone.
        """
        self._recurrence = recurrence
        self._spans = spans
        self._device = device
        self.uses_flash = use_flash
        self._use_compiled = use_compiled
        if positions is None:
            positions = depths_of(spans)[None]
        # They are one tensor, so that they reach the device in one copy.
        self._tokens_and_positions = to_device(np.vstack([tokens, positions]), device)

    @cached_property
    def tiles(self) -> TiledAttention:
        """Return the layout in tiles. It is built when needed, since most decoding does without."""
        return TiledAttention(self._spans, self._device)

    @cached_property
    def flash(self) -> FlashAttention:
        """Return the layout for the flash kernel."""
        return FlashAttention(self._spans, self._device)

    @cached_property
    def compiled(self) -> CompiledAttention:
        """Return the layout for the compiled kernels."""
        return CompiledAttention(self._spans)

    def recurrence(self) -> Recurrence:
        """Return what computes the recurrent layers. Only a hybrid model asks for it."""
        if self._recurrence is None:
            self._recurrence = TreeRecurrence.of_whole_tree(self._spans, self._device)
        return self._recurrence

    def inputs(self, attention: TreeAttention | None = None) -> dict[str, Any]:
        """Return the keyword arguments for the model's forward.

        By default the spans' paths point into the row itself. An `attention` that wraps this plan
        can take the keys from elsewhere.
        """
        if attention is None:
            attention = self
        both = self._tokens_and_positions
        return model_inputs(both[0], both[1:], attention, self.recurrence)

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""
        if self.uses_flash:
            return self.flash.attend(queries, keys, values, scale, window)
        if self._use_compiled and CompiledAttention.takes(queries, keys, values):
            return self.compiled.attend(queries, keys, values, scale, window, softcap, sinks)
        return self.tiles.attend(queries, keys, values, scale, window, softcap, sinks)


def model_inputs(
    tokens: torch.Tensor,  # [tokens]
    positions: torch.Tensor,  # [axes, tokens]
    attention: TreeAttention,
    recurrence: Callable[[], Recurrence],
) -> dict[str, Any]:
    """Return the keyword arguments for the forward of a model that uses tree attention."""
    if len(positions) > 1:
        # The batch, which has one row, comes after the axes.
        positions = positions[:, None]
    return {
        "input_ids": tokens[None],
        "position_ids": positions,
        "use_cache": False,
        "tree_attention": attention,
        "tree_recurrence": recurrence,
    }


def use_tree_attention(model: Model) -> None:
    """Replace attention and recurrent layers. The model then needs `AttentionPlan.inputs`."""
    transformers.AttentionInterface.register(IMPLEMENTATION_NAME, _attention_forward)
    language_model = unwrapped(model)
    if vision_modules(model):
        language_model = language_model.get_decoder()
    language_model.set_attn_implementation(IMPLEMENTATION_NAME)
    use_tree_mixers(language_model)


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
    s_aux: torch.Tensor | None = None,  # the sinks
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Serve transformers' call from an attention layer. It expects an output and weights."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    if scaling is None:
        scaling = query.shape[3] ** -0.5
    queries = query.squeeze(0).transpose(0, 1).to(value.dtype)
    keys = key.squeeze(0).transpose(0, 1).to(value.dtype)
    values = value.squeeze(0).transpose(0, 1)
    output = tree_attention.attend(queries, keys, values, scaling, sliding_window, softcap, s_aux)
    return output[None], None
