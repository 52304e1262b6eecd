# mypy: allow-untyped-defs
"""The products of all of a layer's experts in one launch, for the few rows of a decoding pass.

The host need not know how many rows each expert got, so a CUDA graph can hold it. An expert's
weights are read once for every 16 of its rows, also where they are quantised.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from treadle.lm.model.kernels.quantised import BLOCK_SIZE, QuantisedWeights

BLOCKS = {"BLOCK_ROWS": 16, "BLOCK_OUTPUTS": 64, "BLOCK_INPUTS": BLOCK_SIZE}


def grouped_product(
    x: torch.Tensor,  # [rows, inputs], sorted by expert
    weights: torch.Tensor | QuantisedWeights,  # [experts, outputs, inputs]
    starts: torch.Tensor,  # [experts + 1]: each expert's first row, and the number of rows
) -> torch.Tensor:
    """Return each row times the transpose of its expert's weights: [rows, outputs]."""
    experts, outputs, inputs = weights.shape
    operands: tuple[Any, ...]
    if isinstance(weights, QuantisedWeights):
        bits = weights.bits
        operands = (weights.codes, weights.scales, weights.levels, outputs * inputs, inputs, 1)
    else:
        bits = 0
        operands = (weights, None, None, *weights.stride())
    result = x.new_empty(len(x), outputs)
    grid = (experts, triton.cdiv(outputs, BLOCKS["BLOCK_OUTPUTS"]))
    with torch.cuda.device_of(x):
        product_kernel[grid](
            x.contiguous(), starts, result, *operands, outputs, inputs, bits, **BLOCKS, num_stages=2
        )
    return result


@triton.jit
def product_kernel(
    x,
    starts,
    result,
    weights,
    scales,
    levels,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,  # 0 for weights that are not quantised
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,  # as many as share a scale
):
    """Compute one block of outputs for all rows of one expert."""
    expert = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_output = (outputs < OUTPUTS)[:, None]
    start = tl.load(starts + expert).to(tl.int32)
    stop = tl.load(starts + expert + 1).to(tl.int32)

    for first_row in range(start, stop, BLOCK_ROWS):
        rows = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
        total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
        for first_input in range(0, INPUTS, BLOCK_INPUTS):
            inputs = (first_input + tl.arange(0, BLOCK_INPUTS))[None, :]
            block = tl.load(
                x + rows * INPUTS + inputs, (rows < stop) & (inputs < INPUTS), other=0.0
            )
            # For each output, the place of its first weight.
            firsts = expert * EXPERT_STRIDE + outputs[:, None] * OUTPUT_STRIDE
            if BITS == 0:
                is_weight = is_output & (inputs < INPUTS)
                weight = tl.load(weights + firsts + inputs * INPUT_STRIDE, is_weight, other=0.0)
            else:
                if BITS == 8:
                    codes = tl.load(weights + firsts + inputs, is_output, other=0)
                else:
                    # A byte holds two codes, with the first in its high half.
                    pairs = first_input // 2 + tl.arange(0, BLOCK_INPUTS // 2)[None, :]
                    packed = tl.load(weights + firsts // 2 + pairs, is_output, other=0)
                    codes = tl.interleave(packed >> 4, packed & 15)
                scale = tl.load(scales + (firsts + first_input) // BLOCK_INPUTS, is_output, other=0)
                weight = (tl.load(levels + codes.to(tl.int32)) * scale).to(block.dtype)
            total += tl.dot(block, tl.trans(weight), input_precision="ieee")
        is_result = (rows < stop) & (outputs < OUTPUTS)[None, :]
        tl.store(result + rows * OUTPUTS + outputs[None, :], total, is_result)
