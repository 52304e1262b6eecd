"""PPO (Schulman et al., 2017), decoupled (Hilton et al., 2022) so that rollouts may come from older weights."""

import torch

from treadle.algorithms.losses import MAX_LOG_RATIO, clipped_surrogate
from treadle.algorithms.returns import gae
from treadle.control.learners.on_policy import Assessment, OnPolicy, standardised

IMPORTANCE_CAP = 2.0


class PPO(OnPolicy):
    def estimate(
        self, before: Assessment, valid: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        gamma, lam = self.settings.gamma, self.settings.gae_lambda
        advantages, targets = gae(
            before.rewards, before.values, before.next_values, before.goes_on, gamma, lam
        )
        return standardised(advantages, valid) * before.ratios.clamp(max=IMPORTANCE_CAP), targets

    def policy_losses(
        self, logprobs: torch.Tensor, before: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        ratios = (logprobs - before).clamp(max=MAX_LOG_RATIO).exp()
        return clipped_surrogate(
            ratios, advantages, self.settings.clip_range, self.settings.clip_range
        )
