"""Linear layers through oneDNN, which PyTorch by itself uses only in bfloat16. In float32 it is up to twice as fast."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

TYPICAL_ROWS = 32
MIN_WIDTH = 32  # an adapter's thin matrices gain nothing


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`F.linear`, for a plain or a packed weight."""
    if not x.numel():
        return x.new_empty(*x.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def pack(weight: torch.Tensor) -> torch.Tensor:
    """A copy in the order that the product reads it in."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


def suits(module: nn.Module | None) -> bool:
    if type(module) is not nn.Linear or min(module.weight.shape) < MIN_WIDTH:
        return False
    return module.weight.is_cpu and _works(module.weight.dtype)


@cache
def _works(dtype: torch.dtype) -> bool:
    """The operators are private, and missing from some builds and processors."""
    weight = torch.linspace(-1, 1, 64 * 48).view(64, 48).sin().to(dtype)
    x, bias = weight[None, :5], weight[:, 0].contiguous()
    try:
        results = [
            product(x, form, bias) for form in (weight, pack(weight), weight.T.contiguous().T)
        ]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(result, F.linear(x, weight, bias), 0.02, 0.02) for result in results)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = upstream.flatten(0, -2)
        return (
            product(upstream, weight.T) if for_x else None,
            product(rows.T, x.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _forward(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if (
        not x.numel() or x.ndim < 2 or x.dtype != torch.float32
    ):  # FSDP2 may have rounded the layer since
        return F.linear(x, module.weight, module.bias)
    return _Linear.apply(x, module.weight, module.bias)


def use_onednn(model: nn.Module) -> None:
    """In the forward and the backward pass, with no copy of any weight."""
    for module in model.modules():
        if suits(module) and module.weight.dtype == torch.float32:
            module.forward = partial(_forward, module)  # type: ignore[arg-type]
