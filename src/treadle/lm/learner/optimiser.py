"""AdamW for weights that may be sharded, with moments that may rest in main memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from treadle.errors import RunFailed
from treadle.runtime.storage.shards import local_values

MOMENTS = ("exp_avg", "exp_avg_sq")
SECOND_BETA = 0.999
# Moments are fetched to the device, and temporary results are made, for so many weights at a time.
PIECE_WEIGHTS = 2**25


class Optimiser(torch.optim.AdamW):
    """PyTorch's fused AdamW, whose last step can be changed afterwards."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        *,
        momentum: float,
        weight_decay: float,
        moments_on_host: bool,
    ) -> None:
        """With `moments_on_host` a step is slower, and gives the same weights in less memory."""
        matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters.values() if parameter.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        super().__init__(groups, betas=(momentum, SECOND_BETA), fused=True)
        self._parameters = parameters
        self._moments_on_host = moments_on_host
        self.steps = 0

    def start_at(self, steps: int) -> None:
        """Be as after so many steps, with moments of zero that a checkpoint can be loaded into."""
        self.state.clear()
        self.steps = steps
        if steps:
            self._make_moments()

    def moments(self) -> dict[str, torch.Tensor]:
        """Return the moments by the names that a checkpoint has them under."""
        if not self.state:
            return {}
        return {
            f"{moment}/{name}": self.state[parameter][moment]
            for name, parameter in self._parameters.items()
            for moment in MOMENTS
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:  # type: ignore[override]
        """Apply the gradients, which every parameter must have."""
        if not self.state:
            self._make_moments()
        for group in self.param_groups:
            if not self._moments_on_host:
                tensors = [self._tensors_of(parameter) for parameter in group["params"]]
                self._apply(group, lr, tensors)
                continue
            for parameter in group["params"]:
                for weights, gradient, *resting in _pieces(self._tensors_of(parameter)):
                    moments = [moment.to(weights.device, copy=True) for moment in resting]
                    self._apply(group, lr, [[weights, gradient, *moments]])
                    for home, moment in zip(resting, moments, strict=True):
                        home.copy_(moment)
        self.steps += 1

    @torch.no_grad()
    def redo_step(self, taken_lr: float, lr: float) -> None:
        """Make the weights what they would be if the last step had had `lr` and not `taken_lr`.

        AdamW's direction follows from its moments, which it still has. So no copy of the old
        weights is needed.
        """
        for group in self.param_groups:
            first_beta, second_beta = group["betas"]
            decay = (1 - lr * group["weight_decay"]) / (1 - taken_lr * group["weight_decay"])
            taken_back = (decay * taken_lr - lr) / (1 - first_beta**self.steps)
            for parameter in group["params"]:
                tensors = [parameter, *(self.state[parameter][name] for name in MOMENTS)]
                for weights, *moments in _pieces([local_values(tensor) for tensor in tensors]):
                    mean, mean_square = (moment.to(weights.device) for moment in moments)
                    denominator = (mean_square / (1 - second_beta**self.steps)).sqrt_()
                    denominator.add_(group["eps"])
                    weights.mul_(decay).addcdiv_(mean, denominator, value=taken_back)

    def _make_moments(self) -> None:
        device = "cpu" if self._moments_on_host else None
        try:
            for parameter in self._parameters.values():
                for moment in MOMENTS:
                    self.state[parameter][moment] = torch.zeros_like(parameter, device=device)
        except torch.OutOfMemoryError:
            self.state.clear()
            raise RunFailed(
                "Out of memory for the optimiser's state. Pass --optimiser-state host, "
                "or with several learners add more."
            ) from None

    def _tensors_of(self, parameter: nn.Parameter) -> list[torch.Tensor]:
        """Return this rank's part of a parameter, of its gradient and of its two moments, flat."""
        moments = [self.state[parameter][name] for name in MOMENTS]
        return [local_values(tensor) for tensor in (parameter, parameter.grad, *moments)]

    def _apply(self, group: dict[str, Any], lr: float, tensors: list[list[torch.Tensor]]) -> None:
        """Step in one kernel. Each entry of `tensors` is as `_tensors_of` returns it."""
        if not tensors:
            return
        weights, gradients, means, mean_squares = (
            list(kind) for kind in zip(*tensors, strict=True)
        )
        # The kernel counts each of these up by one.
        steps = list(weights[0].new_full((len(weights),), self.steps))
        first_beta, second_beta = group["betas"]
        adamw(
            weights,
            gradients,
            means,
            mean_squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=first_beta,
            beta2=second_beta,
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _pieces(tensors: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield the same stretch of each of some flat tensors."""
    return zip(*(tensor.split(PIECE_WEIGHTS) for tensor in tensors), strict=True)
