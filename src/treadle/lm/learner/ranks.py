"""Every rank of a learner runs the same code on the same batch, and computes its own share of the packs."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """torch.distributed's default group, or a single rank if there is none."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def add_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place. A sum, not a mean: each token's loss is already its share of the whole batch's."""
        if self.size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)
