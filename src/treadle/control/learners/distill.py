"""Distillation by DAgger (Ross et al., 2011)."""

import torch

from treadle.control.fragments import Fragment
from treadle.control.learners.ppo import PPO


class Distill(PPO):
    """A student acts, and learns what its teacher would have done in the states that it reaches.

    Its critic learns as PPO's does, so that PPO can go on from it.
    """

    policy_loss_metric = "imitation_loss"

    def trained_actions(self, fragment: Fragment) -> torch.Tensor:
        """Return the teacher's actions, except where the one that was taken must stand."""
        # A person knows better than the teacher, who is not asked where the action is ignored.
        keeps_action = fragment.overridden | ~fragment.valid
        return torch.where(keeps_action[..., None], fragment.actions, fragment.advice)

    def policy_losses(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """Return the negative log-likelihood of the teacher's actions, [batch]."""
        return -logprobs
