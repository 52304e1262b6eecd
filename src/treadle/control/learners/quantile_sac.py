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
    """Each of SAC's values becomes `QUANTILES` possible returns, from the lowest up.

    The low ones stand for smaller shares of the outcomes, so that a rare disaster still shows.
    """

    shares: torch.Tensor  # [quantiles, 1]: the share of returns that each stands for
    levels: torch.Tensor  # [quantiles, 1]: the share of returns that lies below each
    risk_weights: torch.Tensor  # [quantiles, 1]: they take the mean of the `worst_share`

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        edges = torch.linspace(0, 1, QUANTILES + 1, device=self.device).square().unsqueeze(1)
        risk_weights = edges.clamp(max=settings.worst_share).diff(dim=0) / settings.worst_share
        self.register_buffer("shares", edges.diff(dim=0), persistent=False)
        self.register_buffer("levels", (edges[:-1] + edges[1:]) / 2, persistent=False)
        self.register_buffer("risk_weights", risk_weights, persistent=False)

    def build_critic(self, network: NetworkSettings) -> TwinQuantiles:
        """Return two critics that each give [quantiles, batch]."""
        return TwinQuantiles(self.team, network, QUANTILES)

    def next_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return the quantiles of the target critic with the lower mean, [quantiles, batch]."""
        first, second = self.target(observations, actions)
        is_first_lower = (self.shares * (first - second)).sum(0) < 0
        return torch.where(is_first_lower, first, second)

    def twin_q_loss(self, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the quantile loss of [2, quantiles, batch], against [quantiles, batch]."""
        # Each quantile meets each target: [2, quantiles, targets, batch].
        errors = (targets - values.unsqueeze(2)) / self.value_unit
        # loss = level * error for a target above the quantile, and (level - 1) * error below it
        losses = self.levels.unsqueeze(1) * errors + (-errors).relu()
        return self.batch_mean(self.shares * losses) / 2

    def action_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return the lower of the two critics' means of the worst returns, [batch]."""
        quantiles = self.critic(observations, actions)
        return (quantiles * self.risk_weights).sum(1).amin(0)
