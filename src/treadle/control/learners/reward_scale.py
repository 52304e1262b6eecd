"""The size of a usual reward. Replay takes it as its unit, to learn alike in any of the user's."""

import torch
from torch import nn


class RewardScale(nn.Module):
    """The mean size of the rewards so far. Zeros are left out, so a rare reward of 1 has size 1."""

    total: torch.Tensor
    count: torch.Tensor
    # It is false for an inherited critic, which has the scale of its values already.
    scales_critics: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("scales_critics", torch.tensor(True))

    def observe(self, rewards: torch.Tensor) -> None:
        """Add rewards to the mean."""
        self.total += rewards.abs().sum(dtype=torch.float64).cpu()
        self.count += rewards.count_nonzero().cpu()

    @property
    def mean(self) -> float:
        """Return the mean size, which is 1 until a reward has come."""
        if not self.count:
            return 1.0
        return self.total.item() / self.count.item()
