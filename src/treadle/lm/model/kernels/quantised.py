"""One tensor in 4 or 8 bits: a code for each weight, and a scale for each block of weights.

A weight is `levels[code] * scale`. The 16 levels are NF4 (Dettmers et al., 2023), and the 256 are
evenly spaced. Inputs are never quantised, so a token's result does not depend on its batch.
"""

import importlib
import logging
import math
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from treadle.errors import require

BLOCK_SIZE = 64  # weights that share a scale
SCALE_BYTES = 4


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes, without letting it download code.

    On some processors its import fetches a compiled kernel from the Hub, which Treadle does not
    use. It does without if the package `kernels` seems to be missing, and logs a warning.
    """
    require("bitsandbytes", "A quantised model")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


@cache
def _levels(bits: int, device: torch.device) -> torch.Tensor:
    functional = bitsandbytes().functional
    with torch.inference_mode(False):
        if bits == 4:
            return functional.get_4bit_type("nf4", device=device)
        return functional.create_linear_map(signed=True).to(device)


def quantised_bytes(count: int, bits: int) -> int:
    """Return the size of so many weights, with their scales."""
    return count * bits // 8 + count // BLOCK_SIZE * SCALE_BYTES


def quantise(weights: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the bytes of all codes, followed by those of all scales.

    As one tensor of integers, they are moved and shared like any parameter, and never cast.
    """
    functional = bitsandbytes().functional
    codes = []
    scales = []
    # One matrix at a time bounds the memory.
    for matrix in weights.detach().reshape(-1, *weights.shape[-2:]):
        exact = matrix.float().contiguous()
        if bits == 4:
            part, state = functional.quantize_4bit(exact, blocksize=BLOCK_SIZE, quant_type="nf4")
        else:
            levels = _levels(bits, exact.device)
            part, state = functional.quantize_blockwise(exact, levels, blocksize=BLOCK_SIZE)
        codes.append(part.flatten())
        scales.append(state.absmax.view(torch.uint8))
    return torch.cat([*codes, *scales])


@dataclass(frozen=True)
class QuantisedWeights:
    """A view of what `quantise` returned, for a matrix [outputs, inputs] or a stack of them."""

    codes: torch.Tensor  # uint8, flat
    scales: torch.Tensor  # float32, flat
    shape: tuple[int, ...]
    bits: int

    @classmethod
    def of(cls, data: torch.Tensor, shape: tuple[int, ...], bits: int) -> "QuantisedWeights":
        """Divide the bytes into codes and scales."""
        code_bytes = math.prod(shape) * bits // 8
        return cls(data[:code_bytes], data[code_bytes:].view(torch.float32), shape, bits)

    @property
    def levels(self) -> torch.Tensor:
        """Return the number from -1 to 1 that each code stands for."""
        return _levels(self.bits, self.codes.device)

    def __getitem__(self, index: int) -> "QuantisedWeights":
        """Return one matrix of a stack."""
        count, *shape = self.shape
        codes = self.codes.view(count, -1)[index]
        return QuantisedWeights(codes, self.scales.view(count, -1)[index], tuple(shape), self.bits)

    def dequantised(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the weights as ordinary numbers."""
        operators = torch.ops.bitsandbytes
        if self.bits == 4:
            arguments = (BLOCK_SIZE, "nf4", self.shape, dtype)
            return operators.dequantize_4bit(self.codes[:, None], self.scales, *arguments)
        flat = operators.dequantize_blockwise(
            self.codes, self.scales, self.levels, BLOCK_SIZE, dtype
        )
        return flat.view(self.shape)

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        """Return x [..., inputs] times the transpose of this matrix."""
        return _Linear.apply(x, self)


class _Linear(torch.autograd.Function):
    """A product that dequantises the weights again in the backward pass, and does not keep them."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weights: QuantisedWeights) -> torch.Tensor:
        """Return the product. On a GPU, a few rows are multiplied by the 4-bit codes directly."""
        ctx.weights = weights
        if weights.bits == 8:
            return F.linear(x, weights.dequantised(x.dtype))
        return torch.ops.bitsandbytes.gemm_4bit(
            x.contiguous(), weights.codes[:, None], weights.shape, weights.scales, BLOCK_SIZE, "nf4"
        )

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Return the gradient of the input."""
        return grad_output @ ctx.weights.dequantised(grad_output.dtype), None
