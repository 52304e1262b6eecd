"""How a tree is described."""

from typing import NamedTuple

import numpy as np


class TokenSpan(NamedTuple):
    """New tokens that follow each other in the row, and in the tree."""

    path: np.ndarray  # where the keys are, from the root to the last new token
    new: int


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def round_up(size: int, steps: int) -> int:
    """To one of `steps` sizes between two powers of two. Kernels and graphs are built for each new shape."""
    unit = max(1, (1 << size.bit_length() - 1) // steps)
    return -(-size // unit) * unit
