"""Decoding's thin matrix products are faster on the CPU with packed weights, and with fewer and wider products."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.lm.model.kernels import linear

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
)  # transformers' names for layers with one input


class _Fused:
    """The first sibling to see an input computes for all."""

    def __init__(self, layers: list[Any]) -> None:
        self._weight = linear.pack(torch.cat([layer.weight for layer in layers]))
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._widths = [len(layer.weight) for layer in layers]
        self._waiting: dict[
            int, tuple[torch.Tensor, torch.Tensor]
        ] = {}  # input and output, by sibling

    def forward(self, sibling: int, x: torch.Tensor) -> torch.Tensor:
        if sibling not in self._waiting or self._waiting[sibling][0] is not x:
            outputs = linear.product(x, self._weight, self._bias).split_with_sizes(self._widths, -1)
            self._waiting = {index: (x, output) for index, output in enumerate(outputs)}
        return self._waiting.pop(sibling)[1].contiguous()


def prepacked(model: nn.Module) -> ExitStack:
    """Until the result is closed there is a second copy of the weights, which must not change."""
    forwards: dict[Any, Any] = {}
    for module in model.modules():  # parents first
        for names in SIBLINGS:
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if (
                all(map(linear.suits, layers))
                and len({(each.in_features, each.bias is None) for each in layers}) == 1
            ):
                fused = _Fused(layers)
                forwards |= {
                    layer: partial(fused.forward, index) for index, layer in enumerate(layers)
                }
        if module not in forwards and linear.suits(module):
            forwards[module] = partial(
                linear.product,
                weight=linear.pack(module.weight),
                bias=module.bias,  # type: ignore[arg-type]
            )
    undo = ExitStack()
    for layer, forward in forwards.items():
        undo.callback(setattr, layer, "forward", layer.forward)
        layer.forward = forward
    return undo
