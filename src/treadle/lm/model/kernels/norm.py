"""RMSNorm in few passes over memory. transformers spells it out in eight operations, and autograd in twenty."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def _normalise(
    x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """And the float32 factor of each row."""
    exact = x.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
    return exact.mul_(scale).to(x.dtype).mul_(weight), scale


class _RmsNorm(torch.autograd.Function):
    """The CPU has no fused RMSNorm. But its gradient is LayerNorm's at a mean of zero, without the centring term."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        output, scale = _normalise(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return output

    @staticmethod
    def backward(
        ctx: Any, upstream: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        for_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            upstream,
            x,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight.float(),
            None,
            [True, False, False],
        )
        centring = (upstream * weight).sum(-1, keepdim=True) * scale / len(weight)
        for_weight = None
        if ctx.needs_input_grad[1]:  # not that kernel's, which adds its rows up in bfloat16
            for_weight = (upstream * x).mul_(scale.to(x.dtype)).sum_to_size(weight.shape)
        return for_x.add_(centring.to(x.dtype)), for_weight, None


def _forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    weight, eps = module.weight, module.variance_epsilon
    if x.dtype != weight.dtype:
        return type(module).forward(module, x)
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight, eps)
    return (
        _RmsNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalise(x, weight, eps)[0]
    )


def _is_plain(module: nn.Module) -> bool:
    """Some models add one to the weight, normalise in groups or take a gate."""
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    if shapes != {"weight": 1} or not isinstance(
        eps := getattr(module, "variance_epsilon", None), float
    ):
        return False
    weight = torch.linspace(0.5, 2, len(module.weight))  # type: ignore[arg-type]
    x = torch.stack([weight.sin(), weight * eps**0.5])
    try:
        stock = torch.func.functional_call(module, {"weight": weight}, x)
        return torch.allclose(stock, F.rms_norm(x, weight.shape, weight, eps))
    except (AttributeError, RuntimeError, TypeError):
        return False


def use_fused_norms(model: nn.Module) -> None:
    for module in model.modules():
        takes_only_x = (
            getattr(getattr(type(module).forward, "__code__", None), "co_argcount", 0) == 2
        )
        if type(module).__name__.endswith("RMSNorm") and takes_only_x and _is_plain(module):
            module.forward = partial(_forward, module)
