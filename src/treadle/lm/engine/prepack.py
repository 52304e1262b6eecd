"""oneDNN's prepacked weights make the thin matrix products of decoding faster on the CPU."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

TYPICAL_ROWS = 32
MAX_FLOAT32_ROWS = 256  # above this the plain product is as fast or faster
MIN_WIDTH = 32  # an adapter's thin matrices gain nothing


def prepack(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is not nn.Linear or min(module.weight.shape) < MIN_WIDTH:
            continue
        if module.weight.is_cpu and _works(module.weight.dtype):
            module.forward = partial(_linear, module.weight, _pack(module.weight), module.bias)  # type: ignore[method-assign]


def unpack(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module).pop("forward", None)


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


def _linear(weight: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    rows = x.numel() // x.shape[-1]
    if rows == 0 or (rows > MAX_FLOAT32_ROWS and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


@cache
def _works(dtype: torch.dtype) -> bool:
    """The operators are private, and missing from some builds and processors."""
    weight = torch.linspace(-1, 1, 64 * 48).view(64, 48).sin().to(dtype)
    x, bias = weight[None, :5], weight[:, 0].contiguous()
    try:
        return torch.allclose(_linear(weight, _pack(weight), bias, x), F.linear(x, weight, bias), 0.02, 0.02)
    except (AttributeError, RuntimeError):
        return False
