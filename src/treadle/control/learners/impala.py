"""IMPALA (Espeholt et al., 2018): one gradient step for each batch, with V-trace for the workers' lag."""

import torch

from treadle.algorithms.returns import vtrace
from treadle.control.learners.on_policy import Assessment, OnPolicy, standardised


class Impala(OnPolicy):
    def estimate(
        self, before: Assessment, valid: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rewards, values, next_values, goes_on, _, ratios = before
        gamma, lam = self.settings.gamma, self.settings.gae_lambda
        advantages, targets = vtrace(rewards, values, next_values, goes_on, ratios, gamma, lam)
        weights = ratios.clamp(
            1e-6, 1
        )  # taken out and put back, or subtracting the mean would bias the gradient
        return standardised(advantages / weights, valid) * weights, targets

    def policy_losses(
        self, logprobs: torch.Tensor, before: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        return -advantages * logprobs
