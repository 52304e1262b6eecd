"""Stacks of dense layers."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import layer_norm, linear


def init_orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> None:
    """Give a layer orthogonal weights and no bias, from which policy gradients learn best."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def _new_layers(widths: Sequence[int], last_gain: float | None) -> list[nn.Linear]:
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
    if last_gain:
        for layer in layers[:-1]:
            init_orthogonal(layer)
        init_orthogonal(layers[-1], last_gain)
    return layers


class MLP(nn.Module):
    """Dense layers with tanh or ReLU between them, from [batch, width] to [batch, width].

    With `last_gain` the weights start orthogonal, and the last layer's have that gain. With `twins`
    it is two networks, from [2, batch, width] to [2, batch, width].
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        tanh: bool = False,
        last_gain: float | None = None,
        twins: bool = False,
    ) -> None:
        super().__init__()
        self.tanh = tanh
        self.activation_name = "tanh" if tanh else "relu"
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        layers = _new_layers(widths, last_gain)
        if twins:
            for first, second in zip(layers, _new_layers(widths, last_gain), strict=True):
                self.weights.append(torch.stack([first.weight, second.weight]))
                self.biases.append(torch.stack([first.bias[None], second.bias[None]]))
        else:
            for layer in layers:
                self.weights.append(layer.weight)
                self.biases.append(layer.bias)
        # The same parameters in a plain list, which is much quicker to go through.
        self.layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the outputs."""
        for index, (weight, bias) in enumerate(self.layers):
            if index > 0:
                values = self.activate(values)
            if weight.ndim == 2:
                values = linear(values, weight, bias)
            else:
                values = torch.baddbmm(bias, values, weight.mT)
        return values

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        """Apply the function that stands between two layers."""
        return values.tanh() if self.tanh else values.relu()


class NormalisedMLP(MLP):
    """An MLP with layer normalisation before each activation.

    The normalisation has no gain or shift, so the features stay bounded.
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        activation: Callable[[torch.Tensor], torch.Tensor] = torch.relu,
        twins: bool = False,
    ) -> None:
        super().__init__(widths, twins=twins)
        self._activation = activation
        self.activation_name = activation.__name__

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        """Normalise each row, and apply the activation function."""
        return self._activation(layer_norm(values, values.shape[-1:]))
