"""Proximal policy optimisation (Schulman et al., 2017). `OnPolicy.learn` has the update's loop."""

import torch

from treadle.algorithms.losses import MAX_LOG_RATIO
from treadle.algorithms.returns import gae
from treadle.control.fragments import Fragment
from treadle.control.learners.on_policy import OnPolicy, RolloutStats, standardised

MAX_IMPORTANCE_WEIGHT = 2.0


class PPO(OnPolicy):
    """PPO, decoupled (Hilton et al., 2022) so that rollouts may come from older weights.

    The clip holds the policy near the learner's weights from before the update. An importance
    weight corrects for the difference between those and the worker's.
    """

    def estimate_advantages(
        self, fragment: Fragment, old: RolloutStats
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return generalised advantage estimates and the critic's targets, each [steps, slots]."""
        gamma = self.settings.gamma
        lam = self.settings.gae_lambda
        # delta[t] = reward[t] + gamma * next_value[t] - value[t]
        # advantage[t] = delta[t] + gamma * lam * advantage[t + 1]
        advantages, returns = gae(
            old.rewards, old.values, old.next_values, fragment.goes_on, gamma, lam
        )
        importance_weights = old.importance_ratios.clamp(max=MAX_IMPORTANCE_WEIGHT)
        return standardised(advantages, fragment.valid) * importance_weights, returns

    def policy_losses(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """Return the clipped surrogate loss, [batch]."""
        clip_range = self.settings.clip_range
        ratios = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
        surrogate = ratios * advantages
        clipped_surrogate = ratios.clamp(1 - clip_range, 1 + clip_range) * advantages
        return -torch.minimum(surrogate, clipped_surrogate)
