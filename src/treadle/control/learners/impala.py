"""IMPALA (Espeholt et al., 2018). `OnPolicy.learn` has the update's loop."""

import torch

from treadle.algorithms.returns import vtrace
from treadle.control.fragments import Fragment
from treadle.control.learners.on_policy import OnPolicy, RolloutStats, standardised


class Impala(OnPolicy):
    """One policy-gradient step for each batch, with V-trace to correct for the workers' lag."""

    def estimate_advantages(
        self, fragment: Fragment, old: RolloutStats
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return V-trace's advantages and the critic's targets, each [steps, slots]."""
        gamma = self.settings.gamma
        lam = self.settings.gae_lambda
        ratios = old.importance_ratios
        # weight[t] = min(1, ratio[t])
        # delta[t] = reward[t] + gamma * next_value[t] - value[t]
        # advantage[t] = weight[t] * (delta[t] + gamma * lam * advantage[t + 1])
        advantages, returns = vtrace(
            old.rewards, old.values, old.next_values, fragment.goes_on, ratios, gamma, lam
        )
        # The weights are taken out and put back, or subtracting the mean would bias the gradient.
        weights = ratios.clamp(1e-6, 1)
        return standardised(advantages / weights, fragment.valid) * weights, returns

    def policy_losses(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """Return the plain policy-gradient loss, [batch]."""
        return -advantages * logprobs
