"""Speeds up decoding's thin matrix products on the CPU, by packed weights and wider products."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.lm.model.kernels.float32_head import gives_float32
from treadle.lm.model.kernels.linear import suits
from treadle.lm.model.kernels.onednn import pack, product

# The names that transformers gives to layers that read the same input.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def prepacked(model: nn.Module) -> ExitStack:
    """Run the model's linear layers on a packed copy of their weights, until the result is closed.

    The weights must not change in that time.
    """
    forwards: dict[nn.Module, Callable[[torch.Tensor], torch.Tensor]] = {}
    # Parents come first, so siblings are fused before any of them would be packed alone.
    for module in model.modules():
        for names in SIBLINGS:
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if _can_fuse(layers):
                fused = _FusedLinear(layers)
                for index, layer in enumerate(layers):
                    forwards[layer] = partial(fused.forward, index)
        if module not in forwards and suits(module) and not gives_float32(module):
            forwards[module] = partial(product, weight=pack(module.weight), bias=module.bias)

    undo = ExitStack()
    for layer, forward in forwards.items():
        undo.callback(setattr, layer, "forward", layer.forward)
        layer.forward = forward
    return undo


def _can_fuse(layers: list[Any]) -> bool:
    if not all(suits(layer) for layer in layers):
        return False
    kinds = {(layer.in_features, layer.bias is None) for layer in layers}
    return len(kinds) == 1


class _FusedLinear:
    """Sibling layers as one product. The first of them to see an input computes for all."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._weight = pack(torch.cat([layer.weight for layer in layers]))
        self._bias = None
        if layers[0].bias is not None:
            self._bias = torch.cat([layer.bias for layer in layers])
        self._widths = [len(layer.weight) for layer in layers]
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}  # the outputs for that input, by sibling

    def forward(self, sibling: int, x: torch.Tensor) -> torch.Tensor:
        """Return the output of one of the siblings."""
        if x is not self._input or sibling not in self._unclaimed:
            outputs = product(x, self._weight, self._bias).split_with_sizes(self._widths, dim=-1)
            self._input = x
            self._unclaimed = dict(enumerate(outputs))
        output = self._unclaimed.pop(sibling)
        if not self._unclaimed:
            # Otherwise every layer would keep its input alive until the next pass.
            self._input = None
        return output.contiguous()
