"""Dense layers. At these sizes a processor spends less time computing than starting operations, so on the CPU the
whole stack is one node of the graph, with its gradient written out.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import layer_norm, linear

THIN = 16  # columns, below which BLAS computes a product's transpose several times faster
_TANH_SLOPE, _RELU_SLOPE = (
    torch.ops.aten.tanh_backward.grad_input,
    torch.ops.aten.threshold_backward.grad_input,
)


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> None:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


class MLP(nn.Module):
    def __init__(
        self,
        widths: Sequence[int],
        *,
        tanh: bool,
        last_gain: float | None = None,
        twins: bool = False,
    ):
        """With ReLUs unless `tanh`. With `last_gain` the weights start orthogonal, as policy gradients like them.
        `twins` are two networks, [2, batch, width], whose products go to a core each.
        """
        super().__init__()
        copies = [[nn.Linear(*pair) for pair in pairwise(widths)] for _ in range(1 + twins)]
        for *hidden, last in copies if last_gain else ():
            for layer in hidden:
                orthogonal(layer)
            orthogonal(last, last_gain or 0)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for layers in zip(*copies, strict=True):
            self.weights.append(
                torch.stack([layer.weight for layer in layers]) if twins else layers[0].weight
            )
            self.biases.append(
                torch.stack([layer.bias[None] for layer in layers]) if twins else layers[0].bias
            )
        self.tanh, self.layers = tanh, list(zip(self.weights, self.biases, strict=True))

    def forward(self, inputs: torch.Tensor, frozen: bool = False) -> torch.Tensor:
        """`frozen` promises that only the inputs' gradient will be asked for."""
        if not inputs.is_cpu or torch.compiler.is_exporting():
            return self.plainly(inputs)
        if not torch.is_grad_enabled():
            return _through(inputs, self.layers, self.tanh)[-1]
        return _Stack.apply(
            inputs, self, frozen, *(tensor for layer in self.layers for tensor in layer)
        )

    def plainly(self, values: torch.Tensor) -> torch.Tensor:
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (
                values if not index else values.tanh() if self.tanh else values.relu()
            ) @ weight.mT + bias
        return values


def _through(
    inputs: torch.Tensor, layers: Sequence[tuple[Any, Any]], tanh: bool
) -> list[torch.Tensor]:
    """Each layer's inputs, and the last one's outputs."""
    values = [inputs]
    for weight, bias in layers:
        if len(values) > 1 and tanh:
            np.tanh(
                array := values[-1].numpy(), out=array
            )  # torch's is eight times slower on AMD's processors
        elif len(values) > 1:
            values[-1].relu_()
        is_single = weight.ndim == 2
        values.append(
            linear(values[-1], weight, bias)
            if is_single
            else _product(values[-1], weight.mT).add_(bias)
        )
    return values


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.shape[-1] == 1:
        return left * right
    multiply = torch.mm if right.ndim == 2 else torch.bmm
    return multiply(right.mT, left.mT).mT if right.shape[-1] < THIN else multiply(left, right)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, network: MLP, frozen: bool, *_: torch.Tensor
    ) -> torch.Tensor:
        *values, outputs = _through(inputs, network.layers, network.tanh)
        context.kept = values, network, frozen
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[torch.Tensor | None, ...]:
        values, network, frozen = context.kept
        found: list[torch.Tensor | None] = []
        for index in reversed(range(len(values))):
            if frozen:
                found += None, None
            else:
                found += (
                    gradient.sum(-2, keepdim=gradient.ndim == 3),
                    _product(gradient.mT, values[index]),
                )
            gradient = (
                _product(gradient, network.layers[index][0])
                if index or context.needs_input_grad[0]
                else None
            )
            if index and network.tanh:
                _TANH_SLOPE(gradient, values[index], grad_input=gradient)
            elif index:
                _RELU_SLOPE(gradient, values[index], 0, grad_input=gradient)
        return gradient, None, None, *reversed(found)


class NormalisedMLP(MLP):
    """With layer normalisation before each activation. It has no gain or shift, so its features stay bounded."""

    def __init__(
        self,
        widths: Sequence[int],
        *,
        activation: Callable[..., Any] = torch.relu,
        twins: bool = False,
    ):
        super().__init__(widths, tanh=False, twins=twins)
        self._activation = activation

    def forward(self, inputs: torch.Tensor, frozen: bool = False) -> torch.Tensor:
        for index, (weight, bias) in enumerate(self.layers):
            inputs = self.activate(inputs) if index else inputs
            inputs = (
                linear(inputs, weight, bias)
                if weight.ndim == 2
                else torch.baddbmm(bias, inputs, weight.mT)
            )
        return inputs

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        return self._activation(layer_norm(values, values.shape[-1:]))
