"""Distillation by DAgger (Ross et al., 2011)."""

import torch

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.ppo import PPO
from treadle.runtime.groups import Metrics


class Distill(PPO):
    """A student acts, and learns what its teacher would have done in the states that it reaches.

    Its critic learns as PPO's does, so that PPO can go on from it.
    """

    _logprobs: list[torch.Tensor]  # of this update's minibatches

    def trained_actions(self, fragment: Fragment) -> torch.Tensor:
        """Return the teacher's actions, except where the one that was taken must stand."""
        # A person knows better than the teacher, who is not asked where the action is ignored.
        keeps_action = fragment.overridden | ~fragment.valid
        return torch.where(keeps_action[..., None], fragment.actions, fragment.advice)

    def policy_losses(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """Return the negative log-likelihood of the teacher's actions, [batch]."""
        self._logprobs.append(logprobs.detach())
        return -logprobs

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Update as PPO does, and add the mean of the actor's losses to the metrics."""
        self._logprobs = []
        metrics = super().learn(fragment, context)
        metrics["imitation_loss"] = -torch.cat(self._logprobs).mean().item()
        return metrics
