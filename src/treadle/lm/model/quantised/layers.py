"""Turns a model's large matrices into quantised ones, and back.

A quantised module keeps its parameters' names. It gains `bits`, and `quantised_shapes` by name.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.quantizers.quantizers_utils import should_convert_module

from treadle.lm.model.experts import STACKS, is_stack_of_experts, use_quantised_experts
from treadle.lm.model.kernels.quantised import BLOCK_SIZE, QuantisedWeights, quantise

# A layer with fewer outputs is a router or a gate. It is small, and its errors weigh much.
LEAST_OUTPUTS = 64
ROUTER_NAMES = {"gate", "router"}


class QuantisedLinear(nn.Linear):
    """A frozen linear layer. It is a `Linear`, so that peft puts adapters on it."""

    bits: int
    quantised_shapes: dict[str, tuple[int, ...]]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the layer's output."""
        weights = QuantisedWeights.of(self.weight, self.quantised_shapes["weight"], self.bits)
        result = weights.linear(x)
        if self.bias is not None:
            return result + self.bias
        return result


def quantisable(model: Any, skipped: Collection[str] = ()) -> list[tuple[nn.Module, str]]:
    """Return the large matrices in the language model's layers, each as a module and a name.

    Embeddings, the head and any vision tower stay as they are, and so do the `skipped` modules.
    """
    in_layers: set[nn.Module] = set()
    for layer in model.get_decoder().modules():
        if isinstance(layer, GradientCheckpointingLayer):
            in_layers.update(layer.modules())

    places: list[tuple[nn.Module, str]] = []
    for name, module in model.named_modules():
        if module not in in_layers or not should_convert_module(name, list(skipped)):
            continue
        if isinstance(module, nn.Linear):
            is_router = not ROUTER_NAMES.isdisjoint(name.split("."))
            is_large = module.out_features >= LEAST_OUTPUTS and not is_router
            if is_large and module.in_features % BLOCK_SIZE == 0:
                places.append((module, "weight"))
        elif is_stack_of_experts(module):
            stacks = [_oriented(module, getattr(module, stack)) for stack in STACKS]
            if all(stack.shape[2] % BLOCK_SIZE == 0 for stack in stacks):
                places += [(module, stack) for stack in STACKS]
    return places


def quantised_parameter(module: Any, name: str, weights: torch.Tensor, bits: int) -> nn.Parameter:
    """Return the parameter that stands for these weights, and prepare its module to use it."""
    weights = _oriented(module, weights)
    module.bits = bits
    module.quantised_shapes = {**getattr(module, "quantised_shapes", {}), name: (*weights.shape,)}
    if isinstance(module, nn.Linear):
        module.__class__ = QuantisedLinear
    else:
        use_quantised_experts(module)
    return nn.Parameter(quantise(weights, bits), requires_grad=False)


def is_quantised(module: nn.Module) -> bool:
    """Return whether this very module holds quantised weights."""
    return "quantised_shapes" in vars(module)


def dequantise_model(model: nn.Module) -> None:
    """Give a model, in place, the float32 weights that its codes stand for."""
    module: Any
    for module in filter(is_quantised, model.modules()):
        for name, shape in module.quantised_shapes.items():
            data = getattr(module, name)
            weights = QuantisedWeights.of(data, shape, module.bits).dequantised(torch.float32)
            setattr(module, name, nn.Parameter(_oriented(module, weights), requires_grad=False))
        del module.bits, module.quantised_shapes
        vars(module).pop("forward", None)
        if isinstance(module, QuantisedLinear):
            module.__class__ = nn.Linear  # type: ignore[assignment]


def _oriented(module: nn.Module, weights: torch.Tensor) -> torch.Tensor:
    """Turn weights from the module's own layout to [..., outputs, inputs], or back."""
    return weights.mT if getattr(module, "is_transposed", False) else weights
