"""RMSNorm in few passes over memory.

transformers spells it out in eight operations, and autograd in twenty.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def has_plain_norms(model: nn.Module) -> bool:
    """Return whether `use_fused_norms` would replace any of the model's layers."""
    return any(is_plain_norm(module) for module in model.modules())


def use_fused_norms(model: nn.Module) -> None:
    """Replace the forward of every layer that behaves as a plain RMSNorm."""
    for module in model.modules():
        if is_plain_norm(module):
            module.forward = partial(_forward, module)


def is_plain_norm(module: Any) -> bool:
    """Probe a layer. Some norms add one to the weight, work in groups or need a gate."""
    eps = getattr(module, "variance_epsilon", None)
    if not isinstance(eps, float):
        return False
    dimensions = {name: parameter.ndim for name, parameter in module.named_parameters()}
    if dimensions != {"weight": 1}:
        return False

    weight = torch.linspace(0.5, 2, len(module.weight))
    # The second row is small enough for the epsilon to matter.
    x = torch.stack([weight.sin(), weight * eps**0.5])
    try:
        stock = torch.func.functional_call(module, {"weight": weight}, x)
        return torch.allclose(stock, F.rms_norm(x, weight.shape, weight, eps))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def _forward(module: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    weight = module.weight
    eps = module.variance_epsilon
    # The probe says nothing about further arguments, such as an optional gate, or mixed dtypes.
    if args or kwargs or x.dtype != weight.dtype:
        return type(module).forward(module, x, *args, **kwargs)
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, eps)
    output, _ = _normalise(x, weight, eps)
    return output


def _normalise(
    x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm's output, and the float32 factor [..., 1] that each row was scaled by."""
    exact = x.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    mean_square = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1])
    scale = mean_square.rsqrt_()
    return exact.mul_(scale).to(x.dtype).mul_(weight), scale


class _RmsNorm(torch.autograd.Function):
    """RMSNorm for the CPU, which has no fused kernel for it.

    Its gradient is that of LayerNorm at a mean of zero, without the centring term. LayerNorm does
    have a kernel.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        """Return the norm's output."""
        output, scale = _normalise(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return output

    @staticmethod
    def backward(
        ctx: Any, grad_output: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        """Return the gradients of the input and the weight."""
        x, weight, scale = ctx.saved_tensors
        mean = torch.zeros_like(scale)
        only_for_x = [True, False, False]
        grad_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, x, weight.shape, mean, scale, weight.float(), None, only_for_x
        )
        centring = (grad_output * weight).sum(-1, keepdim=True) * scale / len(weight)
        grad_x.add_(centring.to(x.dtype))

        grad_weight = None
        if ctx.needs_input_grad[1]:
            # That kernel could give this too, but it would add its rows up in bfloat16.
            grad_weight = (grad_output * x).mul_(scale.to(x.dtype)).sum_to_size(weight.shape)
        return grad_x, grad_weight, None
