"""Adam with gradient clipping, for small networks."""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim.adam import adam

from treadle.runtime.system.ranks import Ranks


class FlatAdam(nn.Module):
    """Adam on one flat tensor, since small networks spend their time starting operations.

    It is a module, so that its state is saved with the networks'. The parameters must be on their
    device already.
    """

    mean: torch.Tensor  # the running mean of the gradient
    square: torch.Tensor  # the running mean of its square
    steps: torch.Tensor

    def __init__(
        self, parameters: Iterable[nn.Parameter], max_norm: float, ranks: Ranks, eps: float = 1e-8
    ) -> None:
        super().__init__()
        self._max_norm = max_norm
        self._ranks = ranks
        self._eps = eps
        self._step_scales: list[tuple[nn.Parameter, torch.Tensor]] = []

        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        # This makes each parameter a view of the flat tensor.
        nn.utils.vector_to_parameters(self._flat, self._trained)
        self.register_buffer("mean", torch.zeros_like(self._flat))
        self.register_buffer("square", torch.zeros_like(self._flat))
        self.register_buffer("steps", self._flat.new_zeros(()))

    def scale_steps(self, parameter: nn.Parameter, scales: torch.Tensor) -> None:
        """Multiply each step of this parameter by `scales`, which broadcast to its shape."""
        self._step_scales.append((parameter, scales))

    def minimise(self, loss: torch.Tensor, lr: torch.Tensor | float) -> torch.Tensor:
        """Step along the sum of the ranks' gradients, if it is finite, and return its norm.

        No value is read into Python, so a step can be recorded.
        """
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        gradient = self._ranks.all_reduce_sum(gradient)
        norm = gradient.dot(gradient).sqrt()
        self._step(gradient, norm, lr)
        return norm

    def _step(self, gradient: torch.Tensor, norm: torch.Tensor, lr: torch.Tensor | float) -> None:
        old_values = [parameter.detach().clone() for parameter, _ in self._step_scales]
        is_finite = (norm < math.inf).float()
        adam(
            params=[self._flat],
            grads=[gradient],
            exp_avgs=[self.mean],
            exp_avg_sqs=[self.square],
            max_exp_avg_sqs=[],
            state_steps=[self.steps],
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=self._eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
            fused=True,
            # Adam divides the gradient by the first of these, and does nothing if the second is 1.
            grad_scale=(norm / self._max_norm).clamp(min=1),
            found_inf=1 - is_finite,
        )
        for (parameter, scales), old in zip(self._step_scales, old_values, strict=True):
            new = parameter.detach()
            new.copy_(old.lerp(new, scales))
