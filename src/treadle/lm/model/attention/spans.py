"""Describes a tree of tokens as a list of spans."""

from typing import NamedTuple

import numpy as np


class TokenSpan(NamedTuple):
    """New tokens that follow each other, both in the model's flat row and in the tree."""

    path: np.ndarray  # the slots of the keys, from the root to the last new token
    new: int  # how many tokens at the end of the path are in this pass


class AttentionKind(NamedTuple):
    """What a kernel has to support in order to compute one attention layer."""

    key_dim: int
    value_dim: int
    window: int | None  # tokens
    softcap: float | None


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the prefix that two arrays have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences):
        return int(differences[0])
    return length


def round_up(size: int, steps: int) -> int:
    """Round up to one of `steps` sizes between two powers of two.

    Kernels and graphs are built for each new shape, so few shapes should occur.
    """
    power_below = 1 << (size.bit_length() - 1)
    unit = max(1, power_below // steps)
    return (size + unit - 1) // unit * unit
