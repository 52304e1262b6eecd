"""A student acts, and learns what its teacher would have done there (Ross et al., 2011).

Its critic learns as PPO's does, so that PPO can go on from it.
"""

import torch

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.ppo import PPO
from treadle.runtime.groups import Metrics


class Distill(PPO):
    def trained_actions(self, fragment: Fragment) -> torch.Tensor:
        """A person knows better than the teacher, who says nothing where no action counts."""
        return torch.where(
            (fragment.overridden | ~fragment.valid)[..., None], fragment.actions, fragment.advice
        )

    def policy_losses(
        self, logprobs: torch.Tensor, before: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        self._logprobs.append(logprobs.detach())
        return -logprobs

    def learn(self, fragment: Fragment, turn: UpdateContext) -> Metrics:
        self._logprobs: list[torch.Tensor] = []
        return super().learn(fragment, turn) | {
            "imitation_loss": -torch.cat(self._logprobs).mean().item()
        }
