"""Matrix products by the kernels of `cpp/products.h`. Sums are in float32, whatever the dtype."""

import torch

from treadle.native.program import Launcher, as_rows


def multiply(
    kernels: Launcher,
    left: torch.Tensor,  # [rows, depth]
    right: torch.Tensor,  # [depth, columns], which may be the transpose of a matrix
    result: torch.Tensor,  # [rows, columns], in their dtype or in float32
    *,
    adds: bool = False,
    scale: float = 1.0,
    bias: torch.Tensor | None = None,  # [columns]
) -> torch.Tensor:
    """Write `scale * left @ right + bias` into `result`, or add it to that, and return `result`.

    In bfloat16 the depth must be even, unless `left` comes from one of the functions below.
    """
    depth, columns = right.shape
    assert left.dtype == right.dtype
    assert left.shape[1] == depth > 0
    assert result.shape == (len(left), columns)
    assert result.dtype in (left.dtype, torch.float32)
    assert bias is None or (bias.dtype, len(bias)) == (left.dtype, columns)
    is_transposed = right.stride(1) != 1
    stored = right.T if is_transposed else right
    kernels.call("product", left, stored, is_transposed, result, adds, float(scale), bias)
    return result


def as_left(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's rows as the left operand of a product. It is a view where that can be."""
    matrix = as_rows(tensor)
    rows, depth = matrix.shape
    if matrix.dtype == torch.float32 or depth % 2 == 0:
        return matrix
    return zeros_for_left(rows, depth, matrix.dtype).copy_(matrix)


def transposed(kernels: Launcher, matrix: torch.Tensor) -> torch.Tensor:
    """Return a transposed copy of a matrix, to be the left operand of a product."""
    rows, columns = matrix.shape
    padded = matrix.new_empty(columns, _padded_length(rows))
    kernels.call("transpose", matrix, padded)
    return padded[:, :rows]


def zeros_for_left(rows: int, depth: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a matrix that can be the left operand of a product even if its depth is odd."""
    return torch.zeros(rows, _padded_length(depth), dtype=dtype)[:, :depth]


def _padded_length(length: int) -> int:
    """Round up to an odd multiple of 32, so that rows are aligned, and fall on other cache sets."""
    return ((length + 31) // 32 | 1) * 32
