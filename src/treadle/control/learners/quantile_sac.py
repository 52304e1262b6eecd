"""SAC for those who care about bad cases: the actor maximises the mean of the worst returns.

The critics estimate quantiles of the return (Dabney et al., 2018), and the mean of the lowest is
the conditional value at risk (CVaR), as in Distributional SAC (Ma et al., 2020).
"""

from typing import Any

import torch

from treadle.control.learners.sac import SAC
from treadle.control.networks.critics import TwinQuantiles
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.system.ranks import Ranks

QUANTILES = 20


class QuantileSAC(SAC):
    """Each of SAC's values becomes `QUANTILES` equally likely returns, from the lowest up."""

    levels: torch.Tensor  # [quantiles]: the share of returns that lies below each
    risk_weights: torch.Tensor  # [quantiles]: they take the mean of the `worst_share`

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        indices = torch.arange(QUANTILES, device=self.device)
        counted = (settings.worst_share * QUANTILES - indices).clamp(0, 1)
        self.register_buffer("levels", (indices + 0.5) / QUANTILES, persistent=False)
        self.register_buffer("risk_weights", counted / counted.sum(), persistent=False)

    def build_critic(self, network: NetworkSettings) -> TwinQuantiles:
        """Return two critics that each give [quantiles, batch]."""
        return TwinQuantiles(self.team, network, QUANTILES)

    def next_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return the quantiles of the target critic with the lower mean, [quantiles, batch]."""
        first, second = self.target(observations, actions)
        return torch.where(first.mean(0) < second.mean(0), first, second)

    def twin_q_loss(self, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the quantile loss of [2, quantiles, batch], against [quantiles, batch]."""
        # Each quantile meets each target: [2, quantiles, targets, batch].
        errors = (targets - values.unsqueeze(2)) / self.value_unit
        # loss = level * error for a target above the quantile, and (level - 1) * error below it
        losses = self.levels.view(-1, 1, 1) * errors + (-errors).relu()
        return self.batch_mean(losses) / (2 * QUANTILES)

    def action_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return the lower of the two critics' means of the worst returns, [batch]."""
        quantiles = self.critic(observations, actions)
        return (quantiles * self.risk_weights.unsqueeze(1)).sum(1).amin(0)
