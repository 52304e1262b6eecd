"""The network that acts. It is all that workers get, and all that a run exports."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from treadle.control.networks.encoders import Embedding, Encoder, normalising
from treadle.control.networks.heads import (
    Choices,
    Deterministic,
    Gaussian,
    Greedy,
    Head,
    Relaxed,
    Squashed,
)
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP, NormalisedMLP
from treadle.control.settings import ON_POLICY, NetworkSettings
from treadle.control.spaces import MASK, Space, Team

CHOOSING_HEADS: dict[str, type[Head]] = {"dqn": Greedy, "mrq": Relaxed}
INHERITED_LOG_DEVIATION = -1.5  # of a policy that had none


def _head(algorithm: str, actions: Space) -> Head:
    if actions.kind == "choice":
        return CHOOSING_HEADS.get(algorithm, Choices)(actions)
    return (
        Gaussian if algorithm in ON_POLICY else Squashed if algorithm == "sac" else Deterministic
    )(actions)


class Actor(nn.Module):
    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        super().__init__()
        assert settings.hidden, "the algorithm's defaults are filled in"
        encoder = (
            partial(Embedding, hidden=settings.hidden) if settings.algorithm == "mrq" else Encoder
        )
        self.encoder = encoder(team.observations, **normalising(settings), own=settings.encoder)
        self.memory_size = settings.hidden[0] if settings.recurrent else 0
        self.recurrence = (
            nn.GRUCell(self.encoder.width, self.memory_size) if settings.recurrent else None
        )
        self.width = self.encoder.width + self.memory_size  # of its features
        self.head = _head(settings.algorithm, team.actions)
        widths = [self.width, *settings.hidden, self.head.size]
        if settings.algorithm in ON_POLICY:
            self.body = MLP(widths, tanh=True, last_gain=0.01)
        else:
            self.body = (
                NormalisedMLP(widths) if settings.algorithm == "mrq" else MLP(widths, tanh=False)
            )

    @torch.no_grad()
    def inherit(self, saved: Tensors) -> None:
        """Act as another did, of the same layers. Its head may lack deviations, or have some that this has not."""
        exploring = dict(self.head.named_buffers("head"))
        for name, own in self.state_dict().items():
            if name in exploring:
                continue
            if own.shape == saved[name].shape:
                own.copy_(saved[name])
            else:
                own.fill_(INHERITED_LOG_DEVIATION if own.ndim == 1 else 0)
                own[: self.head.space.size] = saved[name][: self.head.space.size]

    def forward(
        self, observations: Tensors, memory: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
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
            for step, keeps in zip(
                encoded.split(len(memory)), goes_on.unsqueeze(1).split(len(memory)), strict=True
            ):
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
        return {
            name: Actor(team, settings).to(settings.device).eval() for name, team in teams.items()
        }
