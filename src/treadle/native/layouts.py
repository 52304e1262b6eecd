"""Describes an element-wise operation on tensors of any strides as three nested loops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

LOOPS = 3
MAX_INPUTS = 3
# An innermost loop that is shorter than this costs more to start than a strided one costs to run.
SHORT_LOOP = 16
MIN_SHARED_ELEMENTS = 2**14  # one thread alone takes fewer


class _Loop(NamedTuple):
    """One dimension, or several that follow each other in memory."""

    size: int
    strides: tuple[int, ...]  # of the result and of each input, in bytes


def layout_of(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return the C++ struct `Layout`, or None if three loops are too few.

    The inputs are broadcast to the result's shape. A result that is reduced comes expanded.
    """
    operands = [result, *(tensor.expand(result.shape) for tensor in inputs)]
    loops = _merged_loops(operands)
    if len(loops) > LOOPS:
        return None
    if loops and loops[-1].size < SHORT_LOOP:
        loops.sort(key=lambda loop: loop.size)
    loops = [_Loop(1, (0,) * len(operands))] * (LOOPS - len(loops)) + loops

    words = [loop.size for loop in loops]
    words.append(_shared_loop(loops))
    for number, operand in enumerate(operands):
        words += [operand.data_ptr(), operand.element_size()]
        words += [loop.strides[number] for loop in loops]
    words += [0] * (2 + LOOPS) * (MAX_INPUTS - len(inputs))
    return torch.tensor(words)


def _merged_loops(operands: Sequence[torch.Tensor]) -> list[_Loop]:
    """Return as few loops as will do, with the one of the shortest strides last."""
    dimensions = []
    for dimension, size in enumerate(operands[0].shape):
        if size > 1:
            strides = tuple(each.stride(dimension) * each.element_size() for each in operands)
            dimensions.append(_Loop(size, strides))
    dimensions.sort(key=lambda loop: -sum(loop.strides))

    loops: list[_Loop] = []
    for inner in dimensions:
        whole_strides = tuple(stride * inner.size for stride in inner.strides)
        if loops and loops[-1].strides == whole_strides:
            loops[-1] = _Loop(loops[-1].size * inner.size, inner.strides)
        else:
            loops.append(inner)
    return loops


def _shared_loop(loops: Sequence[_Loop]) -> int:
    """Return the outermost loop along which threads write to different places, or -1."""
    if math.prod(loop.size for loop in loops) >= MIN_SHARED_ELEMENTS:
        for number, loop in enumerate(loops):
            if loop.size > 1 and loop.strides[0] != 0:
                return number
    return -1
