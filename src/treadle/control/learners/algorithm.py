"""What every control algorithm offers the learner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from treadle.control.envs.steps import EpisodeOutcome
from treadle.control.fragments import Fragment
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.native.recording import Recorded
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

Result = TypeVar("Result")

# The metrics of one gradient step. They are averaged over the training step.
StepMetrics = dict[str, torch.Tensor]


@dataclass(frozen=True)
class UpdateContext:
    """What an algorithm is told about one training step."""

    lr: float
    env_steps_before: int
    env_steps: int  # this step's included
    generator: torch.Generator  # seeded alike on every rank
    deadline: float = math.inf  # on the monotonic clock. After it, replay starts no gradient step
    episodes: Sequence[EpisodeOutcome] = ()  # those that ended in this step


class Algorithm(nn.Module):
    """Trains one team's actor.

    Every rank holds all the networks and sees all experience, and takes a share of each minibatch.
    `settings` are `UpdateSettings` in which every field that this algorithm uses has a value. The
    names of modules and buffers are the names of the tensors in a checkpoint.
    """

    # Whether the normalisers take in a rollout before it is learned from, and not after.
    standardises_first = False

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__()
        self.team = team
        self.settings = settings
        self.ranks = ranks
        self.device = torch.device(network.device)
        self.actor = self.build_actor(team, network).to(self.device)

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return a new actor. Workers and saved policies load their weights into one too."""
        raise NotImplementedError

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Learn from a training step's experience, and return metrics that include `grad_norm`."""
        raise NotImplementedError

    def recorded(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Return a quicker form of a function, if the networks are standard ones on a CPU.

        `treadle.native.recording` has the rules that the function must keep to.
        """
        if self.ranks.size == 1 and self.actor.is_standard and not self.team.has_images:
            return Recorded(function)
        return function

    def rank_share(self, rows: torch.Tensor) -> torch.Tensor:
        """Return this rank's share of a minibatch, as a view."""
        return rows[self.ranks.rank :: self.ranks.size]

    def critic_tensors(self) -> Tensors:
        """Return views of the critic's weights, which a later run can start from."""
        if not hasattr(self, "critic"):
            return {}
        return self.get_submodule("critic").state_dict()

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Start from an earlier run's networks. Return whether its critic fitted and was taken."""
        self.actor.inherit(actor)
        tensors = self.critic_tensors()
        if _shapes(tensors) != _shapes(critic):
            return False
        for name, tensor in tensors.items():
            tensor.copy_(critic[name])
        return True

    def checkpoint_tensors(self) -> Tensors:
        """Return views of all that a checkpoint holds. Their shapes follow `replay_counts`."""
        return self.state_dict()

    def replay_counts(self) -> list[int]:
        """Return how many transitions each part of the replay buffer has been given, if any."""
        return []

    def restore_replay_counts(self, counts: list[int]) -> None:
        """Take a checkpoint's `replay_counts`, before its tensors are loaded."""


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
