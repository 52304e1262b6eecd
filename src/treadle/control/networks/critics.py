"""Networks that judge. They stay with the learner, so they may see the privileged observations."""

import torch
from torch import nn

from treadle.control.networks.encoders import Encoder, normalising
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP, NormalisedMLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team


class _Critic(nn.Module):
    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__()
        self.privileged = (
            Encoder(team.privileged, **normalising(settings)) if team.privileged else None
        )
        self.privileged_width = self.privileged.width if self.privileged else 0

    def _with_privileged(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        return (
            torch.cat([features, self.privileged(observations)], 1)  # type: ignore[misc]
            if self.privileged_width
            else features
        )


class StateValue(_Critic):
    """It shares the actor's encoder and memory."""

    def __init__(self, team: Team, settings: NetworkSettings, width: int) -> None:
        super().__init__(team, settings)
        self.body = MLP(
            [width + self.privileged_width, *(settings.hidden or ()), 1], tanh=True, last_gain=1.0
        )

    def forward(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        return self.body(self._with_privileged(features, observations)).squeeze(1)


class _ReplayCritic(_Critic):
    """It has an encoder of its own."""

    # The values' mean and spread where a log tells them, so that the body starts near its goal, in any units.
    offset: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, team: Team, settings: NetworkSettings, more_inputs: int, *, twins: bool
    ) -> None:
        super().__init__(team, settings)
        self.encoder = Encoder(team.observations, **normalising(settings), own=settings.encoder)
        widths = [
            self.encoder.width + self.privileged_width + more_inputs,
            *(settings.hidden or ()),
            1,
        ]
        is_normalised = settings.normalise_critics
        self.body = (
            NormalisedMLP(widths, twins=twins)
            if is_normalised
            else MLP(widths, tanh=False, twins=twins)
        )
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def _features(self, observations: Tensors) -> torch.Tensor:
        return self._with_privileged(self.encoder.forward(observations), observations)


class ActionValues(_ReplayCritic):
    """Two estimates, [2, batch]. The lower one curbs the optimism that a maximum feeds on."""

    # The part of -1 to 1 that it takes actions from. A log tells them again at each start, so they are not saved.
    action_centre: torch.Tensor
    action_radius: torch.Tensor

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__(team, settings, team.actions.size, twins=True)
        self.register_buffer("action_centre", torch.zeros(team.actions.size), persistent=False)
        self.register_buffer("action_radius", torch.ones(team.actions.size), persistent=False)

    def forward(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Actions that need a gradient are the actor's, whose loss does not train the critic."""
        inputs = torch.cat(
            [self._features(observations), (actions - self.action_centre) / self.action_radius], 1
        )
        outputs = self.body.forward(inputs.expand(2, -1, -1), actions.requires_grad)
        return self.offset.addcmul(outputs.squeeze(2), self.scale)


class Baseline(_ReplayCritic):
    """What a state is worth, whatever the action."""

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__(team, settings, 0, twins=False)

    def forward(self, observations: Tensors) -> torch.Tensor:
        return self.offset.addcmul(
            self.body.forward(self._features(observations)).squeeze(1), self.scale
        )
