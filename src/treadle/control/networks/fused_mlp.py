"""An `MLP` as one node of the autograd graph, with its gradient written out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

ENABLED = True

# With fewer columns than this, BLAS computes a product's transpose several times faster.
THIN_COLUMNS = 16

_tanh_backward = torch.ops.aten.tanh_backward.grad_input
_relu_backward = torch.ops.aten.threshold_backward.grad_input

Layers = Sequence[tuple[torch.Tensor, torch.Tensor]]


def applies_to(inputs: torch.Tensor) -> bool:
    """Return whether it can run. It goes through numpy, which needs the CPU and is not traced."""
    return ENABLED and inputs.is_cpu and not torch.compiler.is_exporting()


def forward(
    inputs: torch.Tensor, layers: Layers, tanh: bool, input_grad_only: bool
) -> torch.Tensor:
    """Return what `MLP.plain_forward` does."""
    if not torch.is_grad_enabled():
        return _activations(inputs, layers, tanh)[-1]
    # Autograd finds the parameters only if each is an argument of its own.
    parameters = [parameter for layer in layers for parameter in layer]
    return _FusedLayers.apply(inputs, layers, tanh, input_grad_only, *parameters)


def _activations(inputs: torch.Tensor, layers: Layers, tanh: bool) -> list[torch.Tensor]:
    """Return each layer's inputs, followed by the last layer's outputs."""
    activations = [inputs]
    values = inputs
    for index, (weight, bias) in enumerate(layers):
        if index > 0 and tanh:
            # torch's tanh is eight times slower on AMD's processors.
            array = values.numpy()
            np.tanh(array, out=array)
        elif index > 0:
            values.relu_()
        if weight.ndim == 2:
            values = linear(values, weight, bias)
        else:
            values = _matmul(values, weight.mT).add_(bias)
        activations.append(values)
    return activations


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right`, computed in the quickest way for their shapes."""
    if left.shape[-1] == 1:
        return left * right
    multiply = torch.mm if right.ndim == 2 else torch.bmm
    if right.shape[-1] < THIN_COLUMNS:
        return multiply(right.mT, left.mT).mT
    return multiply(left, right)


class _FusedLayers(torch.autograd.Function):
    """All the layers and their activation functions."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        layers: Layers,
        tanh: bool,
        input_grad_only: bool,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        """Return the outputs, and keep each layer's inputs for the backward pass."""
        *layer_inputs, outputs = _activations(inputs, layers, tanh)
        context.layer_inputs = layer_inputs
        context.layers = layers
        context.tanh = tanh
        context.input_grad_only = input_grad_only
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[torch.Tensor | None, ...]:
        """Return a gradient, or None, for each argument of `forward`."""
        parameter_gradients: list[torch.Tensor | None] = [None] * (2 * len(context.layers))
        for index in reversed(range(len(context.layers))):
            inputs = context.layer_inputs[index]
            weight, _ = context.layers[index]
            if not context.input_grad_only:
                parameter_gradients[2 * index] = _matmul(gradient.mT, inputs)
                parameter_gradients[2 * index + 1] = gradient.sum(-2, keepdim=gradient.ndim == 3)
            if index == 0 and not context.needs_input_grad[0]:
                return None, None, None, None, *parameter_gradients

            gradient = _matmul(gradient, weight)
            if index > 0 and context.tanh:
                _tanh_backward(gradient, inputs, grad_input=gradient)
            elif index > 0:
                _relu_backward(gradient, inputs, 0, grad_input=gradient)
        return gradient, None, None, None, *parameter_gradients
