"""MR.Q's critic: features of a state and an action from which what follows is linear, and values on top of them."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import elu

from treadle.control.networks.mlp import NormalisedMLP

REWARD_BINS, LOG_OF_LARGEST_REWARD = 65, 10


class WorldModel(nn.Module):
    bins: torch.Tensor  # rewards, ever further apart

    def __init__(self, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self._width = width = hidden[0]
        self.actions = nn.Linear(action_width, -(-width // 2))
        self.joint = NormalisedMLP(
            [width + self.actions.out_features, *hidden, width], activation=elu
        )
        self.outcome = nn.Linear(width, width + REWARD_BINS + 1)
        logs = torch.linspace(-LOG_OF_LARGEST_REWARD, LOG_OF_LARGEST_REWARD, REWARD_BINS)
        self.register_buffer("bins", logs.sign() * logs.abs().expm1(), persistent=False)

    def forward(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.joint.forward(torch.cat([states, elu(self.actions(actions))], 1))

    def predict(self, states: torch.Tensor, actions: torch.Tensor) -> Sequence[torch.Tensor]:
        """The next state, the logits of the reward's bins, and whether the episode terminates."""
        return self.outcome(self.forward(states, actions)).split([self._width, REWARD_BINS, 1], 1)

    def reward_losses(self, logits: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
        """The cross-entropy to the two neighbouring bins, in the shares whose mean is the reward."""
        upper = torch.searchsorted(self.bins, rewards).clamp(1, REWARD_BINS - 1)
        share = (
            (rewards - self.bins[upper - 1]) / (self.bins[upper] - self.bins[upper - 1])
        ).clamp(0, 1)
        below, above = (
            logits.log_softmax(-1).gather(-1, torch.stack([upper - 1, upper], -1)).unbind(-1)
        )
        return -below.lerp(above, share)


class ModelledValues(nn.Module):
    scale: torch.Tensor  # the mean size of a reward, which is the unit of the values

    def __init__(self, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.model = WorldModel(action_width, hidden)
        self.values = NormalisedMLP([hidden[0], *hidden, hidden[-1], 1], activation=elu, twins=True)
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Two estimates, [2, batch], from the model's features."""
        return self.values.forward(features.expand(2, -1, -1)).squeeze(2)
