"""The Lagrange multiplier that holds a policy's mean cost to a limit.

Plain gradient ascent on a multiplier is an integral controller. The policy follows with a lag, so
the two swing around the limit. A proportional term damps that (Stooke et al., 2020).

This controller sets the multiplier's logarithm from the cost's relative error. So the same gains
suit any limit, and any units of reward and cost.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import nn

from treadle.control.learners.reward_scale import RewardScale

# The share of the limit that training aims at, so that noise does not put half its policies over.
AIM = 0.9
# These are for a round, in which each environment ends one episode.
INTEGRAL_GAIN = 0.05
SMOOTHING = 0.2  # the weight of the newest round in the running mean of the cost
PROPORTIONAL_GAIN = 1.0
# These are multipliers in usual rewards for a usual cost.
START = 0.1
LOWEST = 1e-3
HIGHEST = 1e3


class CostMultiplier(nn.Module):
    """Decides how much reward a unit of cost takes away."""

    integral: torch.Tensor  # the integral term of the multiplier's logarithm
    recent_cost: torch.Tensor  # a running mean of the episodes' mean costs

    def __init__(self, limit: float) -> None:
        super().__init__()
        self._target = AIM * limit
        self.reward_size = RewardScale()
        self.cost_size = RewardScale()
        self.register_buffer("integral", torch.tensor(math.log(START), dtype=torch.float64))
        self.register_buffer("recent_cost", torch.tensor(self._target, dtype=torch.float64))

    @property
    def value(self) -> float:
        """Return the multiplier, in the environment's rewards for a unit of its cost."""
        proportional = PROPORTIONAL_GAIN * self._relative_error(self.recent_cost.item())
        unit = self.reward_size.mean / self.cost_size.mean
        return unit * math.exp(self.integral.item() + proportional)

    def observe_steps(self, rewards: torch.Tensor, costs: torch.Tensor) -> None:
        """Note the usual sizes of a reward and of a cost."""
        self.reward_size.observe(rewards)
        self.cost_size.observe(costs)

    def observe_episodes(self, mean_costs: Sequence[float], env_count: int) -> None:
        """Move the multiplier, given the mean cost of each episode that has just ended."""
        if not mean_costs:
            return
        rounds = min(1.0, len(mean_costs) / env_count)
        cost = fmean(mean_costs)
        self.recent_cost += rounds * SMOOTHING * (cost - self.recent_cost)
        # The error is of this round's own cost. That of a running mean would add to the lag.
        self.integral += rounds * INTEGRAL_GAIN * self._relative_error(cost)
        self.integral.clamp_(math.log(LOWEST), math.log(HIGHEST))

    def _relative_error(self, cost: float) -> float:
        """Return about 1 for costs far above the target, 0 at it, and -1 for no cost at all."""
        scale = max(self._target, self.recent_cost.item())
        if scale == 0:
            return 0.0
        return max(-1.0, (cost - self._target) / scale)
