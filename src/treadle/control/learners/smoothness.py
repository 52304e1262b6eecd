"""Keeps a policy from chattering: its actor pays for each change of its action.

This is the temporal term of CAPS (Mysore et al., 2021). A slow plant averages a chattering action
out, so the reward alone does not mind it, but an actuator does. The term acts on the actions
without exploration, which are the ones that get deployed.
"""

import torch

from treadle.control.fragments import Fragment, flatten_steps
from treadle.control.learners.algorithm import Algorithm
from treadle.control.learners.on_policy import OnPolicy
from treadle.control.learners.replay import Transitions
from treadle.control.learners.sac import SAC
from treadle.control.networks.inputs import Tensors

NEXT = "next/"  # before the key of a part of the next observation


def with_smoothness(algorithm: type[Algorithm]) -> type[Algorithm]:
    """Return a subclass of SAC or of an on-policy algorithm whose actor pays for its moves."""
    smooth = _SmoothSAC if issubclass(algorithm, SAC) else _SmoothOnPolicy
    return type(f"Smooth{algorithm.__name__}", (smooth, algorithm), {})


def _move_losses(algorithm: Algorithm, params: torch.Tensor, following: Tensors) -> torch.Tensor:
    """Return the weighted mean size of the changes from these actions to the next, [batch]."""
    head = algorithm.actor.head
    next_params = algorithm.actor.action_params(following)
    moves = head.mode(next_params).clamp(-1, 1) - head.mode(params).clamp(-1, 1)
    return algorithm.settings.smoothness * moves.abs().mean(1)


class _SmoothOnPolicy(OnPolicy):
    def training_inputs(self, fragment: Fragment) -> Tensors:
        """Return each step's observation, and beside it the one that the step led to."""
        following = flatten_steps(fragment.next_observations())
        extra = {NEXT + key: values for key, values in following.items()}
        return super().training_inputs(fragment) | extra

    def regularised(
        self, losses: torch.Tensor, params: torch.Tensor, observations: Tensors
    ) -> torch.Tensor:
        """Add the price of the actor's moves to its losses."""
        following = {key: observations[NEXT + key] for key in self.team.observations}
        move_losses = _move_losses(self, params, following)
        return super().regularised(losses, params, observations) + move_losses


class _SmoothSAC(SAC):
    def regularised(
        self, losses: torch.Tensor, params: torch.Tensor, batch: Transitions
    ) -> torch.Tensor:
        """Add the price of the actor's moves to its losses."""
        return losses + _move_losses(self, params, batch.next_observations)
