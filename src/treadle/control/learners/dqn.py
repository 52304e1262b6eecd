"""Double DQN (van Hasselt et al., 2016). The replay buffer supplies its n-step returns."""

from typing import Any

import torch
from torch import nn

from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.ranks import Ranks


class DQN(OffPolicy):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.target = self._target_of(self.actor)
        self.optimiser = self._optimiser(self.actor.parameters())

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        batch = self._batch(rows)
        unit = self.value_unit  # of the network's outputs
        with torch.no_grad():
            best = self.actor.head.best(self.actor.plan(batch.next_observations))
            next_values = _chosen(self.target.plan(batch.next_observations), best)
            targets = batch.rewards / unit + batch.discounts * next_values
        values = _chosen(self.actor.plan(batch.observations), batch.actions)
        value_loss = self._mean(nn.functional.huber_loss(values, targets, reduction="none"))
        norm = self.optimiser.minimise(value_loss, turn.lr)
        self._move_targets()
        return {"grad_norm": norm, **self._value_figures(unit * targets, value_loss)}

    def explore(self, env_steps: int) -> None:
        progress = min(1, env_steps / self.settings.exploration_steps)
        self.actor.head.randomness.fill_(1 + progress * (self.settings.exploration - 1))


def _chosen(values: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """From [batch, 1, choices] and [batch, 1]."""
    return values.squeeze(1).gather(1, actions).squeeze(1)
