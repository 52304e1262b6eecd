"""One forward pass over a tree, and the attention function that transformers calls in it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from treadle.lm.model.attention import flash
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.attention.tiles import Tiles
from treadle.lm.model.loading import Model, unwrapped, vision_modules
from treadle.runtime.machine import to_device

NAME = "treadle_tree"


class KeyStore(Protocol):
    def exchange(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keep the row's keys and values [tokens, heads, dim], and return the tensors that paths point into."""


class AttentionPlan:
    """Without a `store`, paths point into the row itself."""

    def __init__(
        self,
        tokens: Sequence[int],
        spans: Sequence[TokenSpan],
        device: torch.device,
        store: KeyStore | None = None,
    ) -> None:
        self._spans, self._device, self.store = spans, device, store
        depths = np.concatenate([np.arange(len(path) - new, len(path)) for path, new in spans])
        self.tokens_and_depths = to_device(np.stack([np.array(tokens), depths]), device)
        self.windows: list[int | None] = []  # one for each attention call so far
        self.is_all_flash = True  # so far
        self.steady: DecodeKVBuffer | None = None  # if the engine has one that describes this pass

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(self._spans, self._device)

    @cached_property
    def paths(self) -> flash.Paths:
        return flash.Paths(self._spans, self._device, padded=self.store is not None)

    def inputs(self) -> dict[str, Any]:
        """The keyword arguments for the model's forward."""
        self.windows = []
        tokens, depths = self.tokens_and_depths.split(1)
        return {"input_ids": tokens, "position_ids": depths, "use_cache": False, "tree_plan": self}


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,  # [1, key heads, tokens, dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask or sinks of its own")
    queries, keys, values = (
        x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value)
    )  # tokens first
    layer = len(tree_plan.windows)
    if tree_plan.store:
        keys, values = tree_plan.store.exchange(layer, keys, values)
    tree_plan.windows.append(sliding_window)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    if not softcap and flash.suits(keys, values):
        return tree_plan.paths.attend(queries, keys, values, scale, sliding_window)[None], None
    tree_plan.is_all_flash = False
    steady = None if softcap else tree_plan.steady
    if (
        steady
        and (out := steady.attend(layer, queries, keys, values, scale, sliding_window)) is not None
    ):
        return out[None], None
    return tree_plan.tiles.attend(queries, keys, values, scale, sliding_window, softcap)[None], None


def use_tree_attention(model: Model) -> None:
    """From now on the model's forward needs `AttentionPlan.inputs`."""
    transformers.AttentionInterface.register(NAME, tree_attention)
    (
        unwrapped(model).get_decoder() if vision_modules(model) else unwrapped(model)
    ).set_attn_implementation(NAME)
