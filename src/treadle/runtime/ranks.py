"""Every rank of a learner runs the same code on the same batch."""

import torch
import torch.distributed as dist


class Ranks:
    """torch.distributed's default group, or a single rank if there is none."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor
