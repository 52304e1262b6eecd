"""Adam on one flat tensor. Small networks spend their time starting operations, so this starts few."""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim.adam import adam

from treadle.runtime.ranks import Ranks


class Optimiser(nn.Module):
    """A module, so that its state is saved with the networks'. The parameters must be on their device already."""

    mean: torch.Tensor
    square: torch.Tensor
    steps: torch.Tensor

    def __init__(
        self, parameters: Iterable[nn.Parameter], max_norm: float, ranks: Ranks, eps: float = 1e-8
    ) -> None:
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._max_norm, self._ranks, self._eps = max_norm, ranks, eps
        self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        nn.utils.vector_to_parameters(self._flat, self._trained)  # they become views of it
        self.register_buffer("mean", torch.zeros_like(self._flat))
        self.register_buffer("square", torch.zeros_like(self._flat))
        self.register_buffer("steps", self._flat.new_zeros(()))
        self._step_scales: list[tuple[nn.Parameter, torch.Tensor]] = []

    def scale_steps(self, parameter: nn.Parameter, scales: torch.Tensor) -> None:
        """Multiply each step of this parameter by `scales`, which broadcast to its shape."""
        self._step_scales.append((parameter, scales))

    def minimise(self, loss: torch.Tensor, lr: float) -> float:
        """Step along the sum of the ranks' gradients unless it is not finite, and return its norm."""
        parts = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = self._ranks.add_up(torch.cat([part.reshape(-1) for part in parts]))
        norm = math.sqrt(gradient.dot(gradient).item())
        if math.isfinite(norm):
            if norm > self._max_norm:
                gradient *= self._max_norm / norm
            self._step(gradient, lr)
        return norm

    def _step(self, gradient: torch.Tensor, lr: float) -> None:
        earlier = [parameter.detach().clone() for parameter, _ in self._step_scales]
        options = {"amsgrad": False, "maximize": False, "fused": True}
        rates = {"lr": lr, "beta1": 0.9, "beta2": 0.999, "eps": self._eps, "weight_decay": 0.0}
        adam(
            [self._flat],
            [gradient],
            [self.mean],
            [self.square],
            [],
            [self.steps],
            **options,  # type: ignore[arg-type]
            **rates,  # type: ignore[arg-type]
        )
        for (parameter, scales), before in zip(self._step_scales, earlier, strict=True):
            parameter.detach().copy_(before.lerp(parameter.detach(), scales))
