"""Describes a tree of tokens as a list of spans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch


class TokenSpan(NamedTuple):
    """New tokens that follow each other, both in the model's flat row and in the tree."""

    path: np.ndarray  # the slots of the keys, from the root to the last new token
    new: int  # how many tokens at the end of the path are in this pass


class AttentionKind(NamedTuple):
    """What a kernel has to support in order to compute one attention layer."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    window: int | None  # tokens
    softcap: float | None
    has_sinks: bool


class DecodingRows(NamedTuple):
    """Spans of one new token each, as a GPU's kernel reads them."""

    table: torch.Tensor  # int32 [rows, depths]: a path of slots in each row
    table_rows: torch.Tensor  # [spans]: which row has each span's path
    lengths: torch.Tensor  # [spans]: of those paths, and 0 for padding


def depths_of(spans: Sequence[TokenSpan]) -> np.ndarray:
    """Return how far from the root each new token is: [tokens]."""
    return np.concatenate([np.arange(len(path) - new, len(path)) for path, new in spans])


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
