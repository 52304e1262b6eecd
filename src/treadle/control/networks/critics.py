"""Networks that judge. They stay with the learner, so they may see the privileged observations."""

import torch
from torch import nn

from treadle.control.networks.encoders import Encoder
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team


class _Critic(nn.Module):
    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__()
        normalise = bool(settings.normalise_observations)
        self.privileged = Encoder(team.privileged, normalise=normalise) if team.privileged else None
        self.privileged_width = self.privileged.width if self.privileged else 0

    def _with_privileged(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        return torch.cat([features, self.privileged(observations)], 1) if self.privileged_width else features  # type: ignore[misc]


class StateValue(_Critic):
    """It shares the actor's encoder and memory."""

    def __init__(self, team: Team, settings: NetworkSettings, width: int) -> None:
        super().__init__(team, settings)
        self.body = MLP([width + self.privileged_width, *(settings.hidden or ()), 1], tanh=True, last_gain=1.0)

    def forward(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        return self.body(self._with_privileged(features, observations)).squeeze(1)


class ActionValues(_Critic):
    """Two estimates, [2, batch]. The lower one curbs the optimism that a maximum feeds on."""

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__(team, settings)
        self.encoder = Encoder(team.observations, normalise=bool(settings.normalise_observations), own=settings.encoder)
        widths = [self.encoder.width + self.privileged_width + team.actions.size, *(settings.hidden or ()), 1]
        self.body = MLP(widths, tanh=False, twins=True)

    def forward(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Actions that need a gradient are the actor's, whose loss does not train the critic."""
        inputs = torch.cat([self._with_privileged(self.encoder.forward(observations), observations), actions], 1)
        return self.body.forward(inputs.expand(2, -1, -1), actions.requires_grad).squeeze(2)
