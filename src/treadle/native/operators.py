"""Writes PyTorch's operators as calls of the kernels in `cpp/operators.cpp`.

A rule takes an `Emitter`, the tensor for the result, and the operator's own arguments. Operators
without a rule, and cases that a rule declines, stay PyTorch's.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from treadle.native.compiler import SHARED_HEADERS, CannotCompile
from treadle.native.layouts import layout_of
from treadle.native.program import Argument, Library, library_of

SOURCE: Path = SHARED_HEADERS / "operators.cpp"
# By the result's dtype. Kernels compute in float32, where large integers would compare wrongly.
INPUT_DTYPES = {
    torch.float32: (torch.float32, torch.bool, torch.int64),
    torch.bool: (torch.float32, torch.bool),
}
THIN_COLUMNS = 8

Operand = torch.Tensor | float
Rule = Callable[..., object]


class Declined(Exception):
    """The kernels cannot compute this case of an operator."""


@cache
def why_no_kernels() -> str | None:
    """Return why the kernels cannot be used on this machine, or None if they can."""
    try:
        library_of(SOURCE, torch.float32)
    except CannotCompile as error:
        return str(error)
    return None


def operator_kernels() -> Library | None:
    """Return the kernels, or None on a machine that they are not for."""
    if why_no_kernels():
        return None
    return library_of(SOURCE, torch.float32)


class Emitter:
    """Collects the calls for one operator."""

    def __init__(self, new_tensor: Callable[[Sequence[int]], torch.Tensor]) -> None:
        """`new_tensor` gives float32 memory for intermediate results."""
        self.new_tensor = new_tensor
        self.calls: list[tuple[str, tuple[Argument, ...]]] = []
        self.operands: list[torch.Tensor] = []  # those that the calls know only by address

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Add a call."""
        self.calls.append((kernel, arguments))

    def map(self, kernel: str, result: torch.Tensor, *inputs: Operand) -> torch.Tensor:
        """Add an element-wise operation, and return its result."""
        tensors = [_as_tensor(value) for value in inputs]
        if any(tensor.dtype not in INPUT_DTYPES.get(result.dtype, ()) for tensor in tensors):
            raise Declined
        layout = layout_of(result, tensors)
        if layout is None:
            raise Declined
        self.operands += [result, *tensors]
        self.call(f"{kernel}_op", layout)
        return result

    def temporary(self, kernel: str, *inputs: Operand) -> torch.Tensor:
        """Add an element-wise operation into a new tensor that is shaped like its first input."""
        return self.map(kernel, self.new_tensor(_as_tensor(inputs[0]).shape), *inputs)

    def reduce(
        self, kernel: str, result: torch.Tensor, x: torch.Tensor, dims: Sequence[int] | None
    ) -> torch.Tensor:
        """Add a reduction over some dimensions, or over all. Return the result with them kept."""
        if result.dtype != torch.float32 or x.ndim == 0:
            raise Declined
        reduced = {dim % x.ndim for dim in dims or range(x.ndim)}
        kept_shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
        kept = result.view(kept_shape)
        self.map("copy", kept, {"sum": 0.0, "amin": math.inf, "amax": -math.inf}[kernel])
        # Each element of `x` is folded into its place in `kept`, which is input and result.
        self.map(kernel, kept.expand(x.shape), x, kept)
        return kept

    def temporary_reduction(self, kernel: str, x: torch.Tensor, dim: int) -> torch.Tensor:
        """Add a reduction over one dimension into a new tensor, which keeps that dimension."""
        return self.reduce(kernel, self.new_tensor(x.narrow(dim, 0, 1).shape), x, [dim])


def _as_tensor(value: Operand) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(float(value))


def _pointwise(kernel: str, inputs_of: Callable[..., Sequence[Operand]]) -> Rule:
    """Return the rule that calls one kernel, on the inputs that a function picks."""

    def rule(emit: Emitter, result: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        emit.map(kernel, result, *inputs_of(*args, **kwargs))

    return rule


def _filled_with(value: float) -> Rule:
    return _pointwise("copy", lambda *args, **options: [value])


def _reduction(kernel: str) -> Rule:
    def rule(emit: Emitter, result: Any, x: Any, dims: Any = None, *_: Any, **options: Any) -> None:
        emit.reduce(kernel, result, x, dims)

    return rule


def _mean(emit: Emitter, result: Any, x: Any, dims: Any = None, *_: Any, **options: Any) -> None:
    emit.reduce("sum", result, x, dims)
    emit.map("div", result, result, x.numel() / result.numel())


def _power(emit: Emitter, result: torch.Tensor, x: Operand, exponent: Operand) -> None:
    if isinstance(exponent, torch.Tensor) or exponent not in (1, 2):
        raise Declined
    emit.map("mul", result, x, x if exponent == 2 else 1)


def _add(emit: Emitter, result: torch.Tensor, a: Operand, b: Operand, alpha: float = 1) -> None:
    emit.map("add_product", result, a, b, alpha)


def _addcmul(emit: Emitter, result: Any, a: Any, b: Any, c: Any, value: float = 1) -> None:
    if value != 1:
        raise Declined
    emit.map("add_product", result, a, b, c)


def _divide(emit: Emitter, result: Any, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode:
        raise Declined
    emit.map("div", result, a, b)


def _clamp(emit: Emitter, result: Any, x: Any, low: Any = None, high: Any = None) -> None:
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    emit.map("clamp", result, x, low, high)


def _concatenate(emit: Emitter, result: torch.Tensor, parts: Any, dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    places = result.split([part.shape[dim] for part in parts], dim)
    for place, part in zip(places, parts, strict=True):
        emit.map("copy", place, part)


def _stack(emit: Emitter, result: torch.Tensor, parts: Any, dim: int = 0) -> None:
    for place, part in zip(result.unbind(dim), parts, strict=True):
        emit.map("copy", place, part)


def _lerp_each(emit: Emitter, _: None, starts: Any, ends: Any, weight: float) -> None:
    for start, end in zip(starts, ends, strict=True):
        emit.map("lerp", start, start, end, weight)


def _log_softmax(emit: Emitter, result: Any, x: torch.Tensor, dim: int, _: bool) -> None:
    shifted = emit.temporary("add_product", x, emit.temporary_reduction("amax", x, dim), -1)
    sums = emit.temporary_reduction("sum", emit.temporary("exp", shifted), dim)
    emit.map("add_product", result, shifted, emit.temporary("log", sums), -1)


def _log_softmax_backward(emit: Emitter, result: Any, grad: Any, y: Any, dim: int, _: Any) -> None:
    minus_sums = emit.temporary("mul", emit.temporary_reduction("sum", grad, dim), -1)
    emit.map("add_product", result, grad, emit.temporary("exp", y), minus_sums)


def _product(
    emit: Emitter,
    result: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> None:
    """Add `left @ right + bias`, for matrices or for batches of them."""
    if result.dtype != torch.float32 or not result.is_contiguous():
        raise Declined
    if result.ndim == 2:
        _product(emit, result[None], left[None], right[None], bias)
        return

    matrices, rows, columns = result.shape
    if columns <= THIN_COLUMNS < rows:
        # Most of a tile's columns would be wasted, and none of the transposed product's are.
        transposed = emit.new_tensor((matrices, columns, rows))
        _product(emit, transposed, right.mT, left.mT)
        emit.map("add_product", result, transposed.mT, 0 if bias is None else bias, 1)
        return

    bias_arguments: tuple[Argument, int] = (None, 0)
    if bias is not None:
        bias = bias.expand(result.shape)
        if (rows > 1 and bias.stride(1) != 0) or not bias[0, 0].is_contiguous():
            raise Declined
        bias_arguments = (bias[0, 0], bias.stride(0))
    left = _with_contiguous_rows(emit, left)
    is_transposed = right.stride(2) != 1 and right.stride(1) == 1
    stored = right.mT if is_transposed else _with_contiguous_rows(emit, right)
    operands = (left[0], left.stride(0), stored[0], stored.stride(0), is_transposed)
    emit.call("batched_product", matrices, *operands, *bias_arguments, result[0])


def _with_contiguous_rows(emit: Emitter, batch: torch.Tensor) -> torch.Tensor:
    """Return a batch of matrices as the kernels read them, copied if need be."""
    if batch.stride(2) == 1 or batch.shape[2] == 1:
        return batch
    copy = emit.new_tensor(batch.shape)
    if batch.stride(1) == 1 and batch.shape[1] > THIN_COLUMNS:
        emit.call("batched_transpose", len(batch), batch[0].T, batch.stride(0), copy[0])
        return copy
    return emit.map("copy", copy, batch)


def _product_with_bias(
    emit: Emitter, result: Any, bias: Any, a: Any, b: Any, **scales: Any
) -> None:
    if any(scale != 1 for scale in scales.values()):
        raise Declined
    _product(emit, result, a, b, bias)


# By the operator's name. An in-place form has the same rule, unless it is listed.
RULES: dict[str, Rule] = {
    "_foreach_lerp_": _lerp_each,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_to_copy": _pointwise("copy", lambda x, **options: [x]),
    "add": _add,
    "addcmul": _addcmul,
    "addmm": _product_with_bias,
    "amax": _reduction("amax"),
    "amin": _reduction("amin"),
    "baddbmm": _product_with_bias,
    "bmm": _product,
    "cat": _concatenate,
    "clamp": _clamp,
    "clone": _pointwise("copy", lambda x, **options: [x]),
    "copy_": _pointwise("copy", lambda target, source, *options: [source]),
    "div": _divide,
    "eq": _pointwise("eq", lambda a, b: [a, b]),
    "exp": _pointwise("exp", lambda x: [x]),
    "ge": _pointwise("le", lambda a, b: [b, a]),
    "gt": _pointwise("lt", lambda a, b: [b, a]),
    "le": _pointwise("le", lambda a, b: [a, b]),
    "lerp": _pointwise("lerp", lambda start, end, weight: [start, end, weight]),
    "log": _pointwise("log", lambda x: [x]),
    "logical_and": _pointwise("where", lambda a, b: [a, b, 0]),
    "lt": _pointwise("lt", lambda a, b: [a, b]),
    "masked_fill": _pointwise("where", lambda x, mask, value: [mask, value, x]),
    "maximum": _pointwise("maximum", lambda a, b: [a, b]),
    "mean": _mean,
    "minimum": _pointwise("minimum", lambda a, b: [a, b]),
    "mm": _product,
    "mul": _pointwise("mul", lambda a, b: [a, b]),
    "neg": _pointwise("mul", lambda x: [x, -1]),
    "new_zeros": _filled_with(0),
    "ones_like": _filled_with(1),
    "pow": _power,
    "reciprocal": _pointwise("div", lambda x: [1, x]),
    "relu": _pointwise("maximum", lambda x: [x, 0]),
    "rsub": _pointwise("add_product", lambda a, b, alpha=1: [b, a, -alpha]),
    "scalar_tensor": _pointwise("copy", lambda value, **options: [value]),
    "silu": _pointwise("silu", lambda x: [x]),
    "silu_backward": _pointwise("silu_backward", lambda grad, x: [grad, x]),
    "sqrt": _pointwise("sqrt", lambda x: [x]),
    "stack": _stack,
    "sub": _pointwise("add_product", lambda a, b, alpha=1: [a, b, -alpha]),
    "sum": _reduction("sum"),
    "tanh": _pointwise("tanh", lambda x: [x]),
    "tanh_backward": _pointwise("tanh_backward", lambda grad, y: [grad, y]),
    "threshold_backward": _pointwise("threshold_backward", lambda grad, x, edge: [grad, x, edge]),
    "where": _pointwise("where", lambda condition, a, b: [condition, a, b]),
    "zeros": _filled_with(0),
    "zeros_like": _filled_with(0),
}
