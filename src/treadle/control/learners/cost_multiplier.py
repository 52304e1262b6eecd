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
# If fewer episodes than this have a cost, the controller slows down, as far as this pace.
RARE = 0.1
SLOWEST_PACE = 0.05
# These are multipliers in usual rewards for a usual cost.
START = 0.1
LOWEST = 1e-3
HIGHEST = 1e3


class CostMultiplier(nn.Module):
    """Decides how much reward a unit of cost takes away."""

    integral: torch.Tensor  # the integral term of the multiplier's logarithm
    recent_cost: torch.Tensor  # a running mean of the episodes' mean costs
    recent_violations: torch.Tensor  # a running share of the episodes that had a cost

    def __init__(self, limit: float) -> None:
        super().__init__()
        self._target = AIM * limit
        self.reward_size = RewardScale()
        self.cost_size = RewardScale()
        self.register_buffer("integral", torch.tensor(math.log(START), dtype=torch.float64))
        self.register_buffer("recent_cost", torch.tensor(self._target, dtype=torch.float64))
        self.register_buffer("recent_violations", torch.ones((), dtype=torch.float64))

    @property
    def value(self) -> float:
        """Return the multiplier, in the environment's rewards for a unit of its cost."""
        proportional = PROPORTIONAL_GAIN * self._relative_error
        unit = self.reward_size.mean / self.cost_size.mean
        return unit * math.exp(self.integral.item() + proportional)

    def observe_steps(self, rewards: torch.Tensor, costs: torch.Tensor) -> None:
        """Note the usual sizes of a reward and of a cost."""
        self.reward_size.observe(rewards)
        self.cost_size.observe(costs)

    def observe_episodes(
        self, mean_costs: Sequence[float], env_count: int, most_rounds: float = 1.0
    ) -> None:
        """Move the multiplier, given the mean cost of each episode that has just ended.

        They count as at most `most_rounds`, so that the multiplier does not outrun a slow learner.
        """
        if not mean_costs:
            return
        rounds = self._pace * min(most_rounds, len(mean_costs) / env_count)
        weight = rounds * SMOOTHING
        violations = fmean(cost > 0 for cost in mean_costs)
        self.recent_cost += weight * (fmean(mean_costs) - self.recent_cost)
        self.recent_violations += weight * (violations - self.recent_violations)

        self.integral += rounds * INTEGRAL_GAIN * self._relative_error
        self.integral.clamp_(math.log(LOWEST), math.log(HIGHEST))

    @property
    def _pace(self) -> float:
        """Return how much a round counts, which is less than 1 where costs are rare.

        It then takes many episodes to tell their mean, and for the policy to answer them.
        """
        share = self.recent_violations.item()
        cost = self.recent_cost.item()
        # If costs at the target would be frequent, their absence is quick to tell.
        if 0 < cost < self._target:
            share *= self._target / cost
        return min(1.0, max(SLOWEST_PACE, share / RARE))

    @property
    def _relative_error(self) -> float:
        """Return about 1 for costs far above the target, 0 at it, and -1 for no cost at all."""
        cost = self.recent_cost.item()
        scale = max(self._target, cost)
        if scale == 0:
            return 0.0
        return max(-1.0, (cost - self._target) / scale)
