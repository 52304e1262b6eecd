"""What all algorithms share."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from treadle.control.fragments import Fragment
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks


@dataclass(frozen=True)
class UpdateContext:
    """One training step."""

    lr: float
    env_steps_before: int
    env_steps: int  # this step's included
    generator: torch.Generator  # seeded alike on every rank
    deadline: float = math.inf  # on the monotonic clock, after which replay starts no more updates


class Algorithm(nn.Module):
    """Trains one team's actor. Every rank holds all of it and sees all experience, and takes a share of each batch."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        """`settings` are `UpdateSettings`, with none of this algorithm's left open."""
        super().__init__()
        self.settings, self.ranks, self.device = settings, ranks, torch.device(network.device)
        self.actor = Actor(team, network).to(self.device)

    def learn(self, fragment: Fragment, turn: UpdateContext) -> Metrics:
        """With at least `grad_norm`."""
        raise NotImplementedError

    def critic_tensors(self) -> Tensors:
        """Views of what a later run can take over, beside the actor."""
        return self.critic.state_dict() if hasattr(self, "critic") else {}  # type: ignore[union-attr]

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Start from an earlier run's networks. Its critic is left out unless it fits, which is returned."""
        self.actor.inherit(actor)
        own = self.critic_tensors()
        if fits := {key: t.shape for key, t in own.items()} == {
            key: t.shape for key, t in critic.items()
        }:
            for key, tensor in own.items():
                tensor.copy_(critic[key])
        return fits

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        """Views of all that a checkpoint holds. Their shapes follow `extent`."""
        return self.state_dict()

    @property
    def extent(self) -> list[int]:
        return []

    @extent.setter
    def extent(self, extent: list[int]) -> None:
        """Nothing here grows."""

    def _share(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self.ranks.rank :: self.ranks.size]
