"""The network that acts. It is all that workers get, and all that a run exports."""

from collections.abc import Mapping

import torch
from torch import nn

from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import Choices, Deterministic, Gaussian, Greedy, Head, Squashed
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK, Team

REPLAY_HEADS: dict[str, type[Head]] = {"sac": Squashed, "td3": Deterministic, "dqn": Greedy}


class Actor(nn.Module):
    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__()
        assert settings.hidden, "the algorithm's defaults are filled in"
        self.encoder = Encoder(team.observations, normalise=bool(settings.normalise_observations), own=settings.encoder)
        self.memory_size = settings.hidden[0] if settings.recurrent else 0
        self.recurrence = nn.GRUCell(self.encoder.width, self.memory_size) if settings.recurrent else None
        self.width = self.encoder.width + self.memory_size  # of its features
        replay_head = REPLAY_HEADS.get(settings.algorithm)
        self.head = (replay_head or (Choices if team.actions.kind == "choice" else Gaussian))(team.actions)
        widths = [self.width, *settings.hidden, self.head.size]
        self.body = MLP(widths, tanh=False) if replay_head else MLP(widths, tanh=True, last_gain=0.01)

    def forward(self, observations: Tensors, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One step: the head's parameters, and the next memory [batch, memory_size]."""
        features, memory = self.features(observations, memory)
        return self.decide(features, observations), memory

    def features(
        self, observations: Tensors, memory: torch.Tensor, goes_on: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """And the memory after each observation. With `goes_on` they are several steps of `memory`'s lanes, time
        first, and a lane forgets all after a step where that is false.
        """
        encoded = self.encoder.forward(observations)
        if not self.memory_size:
            return encoded, memory
        assert self.recurrence
        if goes_on is None:
            memories = self.recurrence(encoded, memory)
        else:
            each = []
            for step, keeps in zip(encoded.split(len(memory)), goes_on.unsqueeze(1).split(len(memory)), strict=True):
                each.append(self.recurrence(step, memory))
                memory = each[-1] * keeps
            memories = torch.cat(each)
        return torch.cat([encoded, memories], 1), memories

    def decide(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        return self.head.forward(self.body.forward(features), observations.get(MASK))

    def plan(self, observations: Tensors) -> torch.Tensor:
        """The head's parameters, for an actor without a memory."""
        return self.decide(self.encoder.forward(observations), observations)


def build_actors(teams: Mapping[str, Team], settings: NetworkSettings) -> dict[str, Actor]:
    """To load weights into."""
    with torch.random.fork_rng([]):  # the caller's random numbers are not ours to use up
        return {name: Actor(team, settings).to(settings.device).eval() for name, team in teams.items()}
