"""The processes that a learner is spread over. Each rank runs the same code on the same batch."""

import torch
import torch.distributed as dist


class Ranks:
    """This process's place in torch.distributed's default group, or a single rank without one."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()

    @classmethod
    def alone(cls) -> "Ranks":
        """Return a single rank, for work in which the group's other processes take no part."""
        ranks = cls()
        ranks.rank = 0
        ranks.size = 1
        return ranks

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks in place, and return it. Every rank must call this."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor
