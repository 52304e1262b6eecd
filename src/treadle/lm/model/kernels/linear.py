"""Float32 linear layers through oneDNN, which is up to twice as fast as PyTorch's default.

PyTorch by itself uses oneDNN only in bfloat16.
"""

from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn

from treadle.lm.model.kernels.onednn import product, works

MIN_WIDTH = 32  # an adapter's thin matrices gain nothing


def use_onednn(model: nn.Module) -> None:
    """Send the model's float32 products through oneDNN, forward and backward, copying no weight."""
    for module in model.modules():
        if suits(module) and module.weight.dtype == torch.float32:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def suits(module: nn.Module | None) -> TypeGuard[nn.Linear]:
    """Return whether a module is a plain linear layer that oneDNN can speed up."""
    if type(module) is not nn.Linear or min(module.weight.shape) < MIN_WIDTH:
        return False
    return module.weight.is_cpu and works(module.weight.dtype)


def _forward(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    # FSDP2 may have rounded the layer to bfloat16 since its forward was replaced.
    if not x.numel() or x.ndim < 2 or x.dtype != torch.float32:
        return F.linear(x, module.weight, module.bias)
    return _Linear.apply(x, module.weight, module.bias)


class _Linear(torch.autograd.Function):
    """`F.linear`, with all three of its matrix products in oneDNN."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the layer's output. Only a trainable weight needs the input to be kept."""
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the input, the weight and the bias."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_rows = grad_output.flatten(0, -2)  # [tokens, outputs]
        grad_x = grad_weight = grad_bias = None
        if needs_x:
            grad_x = product(grad_output, weight.T)
        if needs_weight:
            grad_weight = product(grad_rows.T, x.flatten(0, -2).T)
        if needs_bias:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias
