"""The size of a usual reward, which replay takes as its unit so that it learns alike in any of the user's."""

import torch
from torch import nn


class RewardSize(nn.Module):
    """The mean size of the rewards so far. Zeros are left out, so a rare reward of 1 has the size 1."""

    total: torch.Tensor
    count: torch.Tensor
    scales_critics: (
        torch.Tensor
    )  # false for a model's critic, which has the scale of its values already

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("scales_critics", torch.tensor(True))

    def observe(self, rewards: torch.Tensor) -> None:
        self.total += rewards.abs().sum(dtype=torch.float64).cpu()
        self.count += rewards.count_nonzero().cpu()

    @property
    def mean(self) -> float:
        """It is 1 until a reward has come."""
        return self.total.item() / self.count.item() if self.count else 1.0
