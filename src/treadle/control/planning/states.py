"""Turns observations into the latent states of the world model."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import layer_norm

from treadle.control.networks.encoders import Encoder
from treadle.control.networks.inputs import Input, Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import PAST_STEPS, Team

LEARNED_WIDTH = 32


class StateLayout(NamedTuple):
    """A state holds what is seen, and then the last actions, of which the latest comes first.

    Those actions may not have reached the sensors yet, as in a plant with a dead time.
    """

    seen: int  # numbers
    lags: int
    action_size: int

    @property
    def width(self) -> int:
        """Return how many numbers a state has."""
        return self.seen + self.lags * self.action_size

    @property
    def present(self) -> int:
        """Return how many of its first numbers have to be predicted. The others only move along.

        The latest action is among them, since under a rate limit it is not the one that was chosen.
        """
        return self.seen + min(1, self.lags) * self.action_size

    def present_of(self, states: torch.Tensor) -> torch.Tensor:
        """Return those first numbers."""
        return states[:, : self.present]

    def next_past_of(self, states: torch.Tensor) -> torch.Tensor:
        """Return the other numbers as they will be one step later, without the oldest action."""
        return states[:, self.seen : self.seen + self.width - self.present]


class LatentEncoder(Encoder):
    """Gives states, [batch, layout.width].

    Vectors are only standardised, which loses nothing and needs no trials. Images, and the features
    of a user's encoder, are compressed into numbers that are learned with the model.
    """

    # It is 0 until the last actions are seen to matter, since needless inputs cost trials.
    uses_past: torch.Tensor
    # Both are [action size], in the environment's units.
    action_centre: torch.Tensor
    action_radius: torch.Tensor

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        seen = {key: part for key, part in team.observations.items() if key != PAST_STEPS}
        super().__init__(seen, settings, settings.encoder)
        self.compression = None
        if self.is_custom or team.has_images:
            self.compression = nn.Linear(self.width, LEARNED_WIDTH)
            self.width = LEARNED_WIDTH
        self.layout = StateLayout(self.width, team.lags, team.actions.size)
        self.width = self.layout.width

        if team.lags:
            # Whoever runs an actor learns from its parts that it needs the past steps.
            place = list(team.observations).index(PAST_STEPS)
            self.parts.insert(place, Input(PAST_STEPS, team.observations[PAST_STEPS].shape))
        low = torch.tensor(team.actions.low, dtype=torch.float32)
        high = torch.tensor(team.actions.high, dtype=torch.float32)
        radius = torch.where(high > low, (high - low) / 2, 1)
        self.register_buffer("uses_past", torch.zeros(()))
        self.register_buffer("action_centre", (low + high) / 2, persistent=False)
        self.register_buffer("action_radius", radius, persistent=False)

    def forward(self, observations: Tensors) -> torch.Tensor:
        """Return states, [batch, layout.width]."""
        prepared = self.prepare(observations)
        prepared.pop(PAST_STEPS, None)
        seen = self.network.forward(prepared)
        if self.compression is not None:
            seen = layer_norm(self.compression(seen), (LEARNED_WIDTH,))
        if not self.layout.lags:
            return seen
        return torch.cat([seen, self.uses_past * self.past_actions(observations)], 1)

    def past_actions(self, observations: Tensors) -> torch.Tensor:
        """Return the last actions, from -1 to 1, [batch, lags * action size]."""
        # Each past step ends with its action.
        actions = observations[PAST_STEPS][:, :, -self.layout.action_size :]
        return ((actions - self.action_centre) / self.action_radius).flatten(1)
