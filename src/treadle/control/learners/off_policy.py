"""Algorithms that learn from a replay buffer."""

import copy
from collections import defaultdict
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import nn

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, Turn
from treadle.control.learners.optimiser import Optimiser
from treadle.control.learners.replay import Replay, Transitions
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks

M = TypeVar("M", bound=nn.Module)


class OffPolicy(Algorithm):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.replay = Replay(team, settings.replay_size)
        self._followers: list[torch.Tensor] = []
        self._leaders: list[torch.Tensor] = []

    def improve(self, batch: Transitions, number: int, turn: Turn) -> dict[str, Any]:
        """The run's gradient step of that number, on this rank's share of a batch. Figures may be tensors."""
        raise NotImplementedError

    def explore(self, env_steps: int) -> None:
        """Say how workers are to act, now that the random actions of the start are over."""
        self.actor.head.randomness.zero_()

    def learn(self, fragment: Fragment, turn: Turn) -> Metrics:
        settings, figures = self.settings, defaultdict(list)
        self.replay.add(Transitions.of(fragment, settings.gamma, settings.n_step))
        first, stop = (
            int(max(0, env_steps - settings.learning_starts) * settings.update_ratio)
            for env_steps in (turn.env_steps_before, turn.env_steps)
        )
        shape = (stop - first, settings.minibatch_size)
        draws = torch.randint(len(self.replay), shape, generator=turn.generator, device=self.device).cpu()
        for number, rows in enumerate(draws, first):
            for name, value in self.improve(
                self.replay.ring.rows(self._share(rows), self.device), number, turn
            ).items():
                figures[name].append(value)
        if turn.env_steps >= settings.learning_starts:
            self.explore(turn.env_steps)
        means = {name: fmean(map(float, values)) for name, values in figures.items()}
        return {"grad_norm": 0.0, **means, "updates": stop, "replay_size": len(self.replay)}

    def _optimiser(self, parameters: Any) -> Optimiser:
        return Optimiser(parameters, self.settings.max_grad_norm, self.ranks)

    def _mean(self, losses: torch.Tensor) -> torch.Tensor:
        """This rank's part of it."""
        return losses.sum() / self.settings.minibatch_size

    def _noise(self, like: torch.Tensor, turn: Turn) -> torch.Tensor:
        shape = (self.settings.minibatch_size, *like.shape[1:])
        return self._share(torch.randn(shape, generator=turn.generator, device=self.device))

    def _target_of(self, network: M) -> M:
        """A copy that `_move_targets` draws after it."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._followers += target.parameters()
        self._leaders += network.parameters()
        return target

    @torch.no_grad()
    def _move_targets(self) -> None:
        torch._foreach_lerp_(self._followers, self._leaders, self.settings.tau)

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        columns = self.replay.ring.columns()
        return self.state_dict() | {f"replay/{name}": column[: len(self.replay)] for name, column in columns.items()}

    @property
    def extent(self) -> int:
        return self.replay.added

    @extent.setter
    def extent(self, extent: int) -> None:
        self.replay.added = extent
