"""PyTorch's private operators for oneDNN. No other module calls them.

There is no public way to multiply ordinary float32 tensors in oneDNN, or to pack a weight once for
many products: `torch.utils.mkldnn` converts every input and output to another layout, and
`torch.compile` needs a compiler. So `works` probes these operators before they are used.
"""

from functools import cache

import torch
import torch.nn.functional as F

TYPICAL_ROWS = 32  # of the inputs that a packed weight is laid out for


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute `F.linear` with a plain or a packed weight."""
    if not x.numel():
        return x.new_empty(*x.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def pack(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of a weight, in the order in which `product` reads it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


def has_bfloat16_kernels() -> bool:
    """Return whether oneDNN may use bfloat16 here. `ONEDNN_MAX_CPU_ISA` can forbid that."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def works(dtype: torch.dtype) -> bool:
    """Return whether the operators give right results. Some builds and processors lack them."""
    weight = torch.linspace(-1, 1, 64 * 48).view(64, 48).sin().to(dtype)
    x = weight[None, :5]
    bias = weight[:, 0].contiguous()
    try:
        layouts = [weight, pack(weight), weight.T.contiguous().T]
        results = [product(x, layout, bias) for layout in layouts]
    except (AttributeError, RuntimeError):
        return False
    expected = F.linear(x, weight, bias)
    return all(torch.allclose(result, expected, rtol=0.02, atol=0.02) for result in results)
