"""Networks that estimate values. They stay with the learner, so they may see privileged parts."""

import torch
from torch import nn

from treadle.control.networks.encoders import Encoder
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP, NormalisedMLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team


class _Critic(nn.Module):
    """Encodes the parts of an observation that the actor does not see."""

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__()
        self.privileged = None
        self.privileged_width = 0
        if team.privileged:
            self.privileged = Encoder(team.privileged, settings)
            self.privileged_width = self.privileged.width

    def _with_privileged(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        if self.privileged is None:
            return features
        return torch.cat([features, self.privileged(observations)], 1)


class ValueHead(_Critic):
    """V(s) from the actor's features, so that it shares the actor's encoder and memory."""

    def __init__(self, team: Team, settings: NetworkSettings, feature_width: int) -> None:
        super().__init__(team, settings)
        assert settings.hidden
        widths = [feature_width + self.privileged_width, *settings.hidden, 1]
        self.body = MLP(widths, tanh=True, last_gain=1.0)

    def forward(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        """Return values, [batch]."""
        return self.body(self._with_privileged(features, observations)).squeeze(1)


class _OffPolicyCritic(_Critic):
    """A critic with an encoder of its own, whose values are `offset + scale * outputs`."""

    # The values' mean and spread where those are known, so that the body's outputs start near their
    # targets in any units.
    offset: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        team: Team,
        settings: NetworkSettings,
        *,
        action_width: int,
        twins: bool,
        outputs: int = 1,
    ) -> None:
        super().__init__(team, settings)
        assert settings.hidden
        self.encoder = Encoder(team.observations, settings, settings.encoder)
        input_width = self.encoder.width + self.privileged_width + action_width
        widths = [input_width, *settings.hidden, outputs]
        body_class = NormalisedMLP if settings.normalise_critics else MLP
        self.body = body_class(widths, twins=twins)
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def _features(self, observations: Tensors) -> torch.Tensor:
        return self._with_privileged(self.encoder.forward(observations), observations)


class TwinQ(_OffPolicyCritic):
    """Two estimates of Q(s, a). The lower one curbs the optimism that maximising feeds on."""

    # The part of -1 to 1 that actions come from. A log gives it at each start, so it is not saved.
    action_centre: torch.Tensor
    action_radius: torch.Tensor

    def __init__(self, team: Team, settings: NetworkSettings, outputs: int = 1) -> None:
        action_width = team.actions.size
        super().__init__(team, settings, action_width=action_width, twins=True, outputs=outputs)
        self.register_buffer("action_centre", torch.zeros(team.actions.size), persistent=False)
        self.register_buffer("action_radius", torch.ones(team.actions.size), persistent=False)

    def forward(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return values, [2, batch]."""
        return self._values(observations, actions).squeeze(2)

    def _values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return values, [2, batch, outputs]."""
        features = self._features(observations)
        scaled_actions = (actions - self.action_centre) / self.action_radius
        inputs = torch.cat([features, scaled_actions], 1).expand(2, -1, -1)
        return self.offset.addcmul(self.body.forward(inputs), self.scale)


class TwinQuantiles(TwinQ):
    """Two estimates of the return's distribution, with one output for each quantile."""

    def forward(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return quantiles, [2, quantiles, batch]."""
        return self._values(observations, actions).mT.contiguous()


class ValueNetwork(_OffPolicyCritic):
    """V(s), what a state is worth whatever the action."""

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__(team, settings, action_width=0, twins=False)

    def forward(self, observations: Tensors) -> torch.Tensor:
        """Return values, [batch]."""
        outputs = self.body.forward(self._features(observations))
        return self.offset.addcmul(outputs.squeeze(1), self.scale)
