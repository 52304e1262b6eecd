"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from torch import nn

from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.networks.critics import ActionValues
from treadle.control.networks.heads import Squashed
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.ranks import Ranks


class SAC(OffPolicy):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = ActionValues(team, network).to(self.device)
        self.target = self._target_of(self.critic)
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(settings.initial_temperature), device=self.device)
        )
        self.critic_optimiser = self._optimiser(self.critic.parameters())
        self.actor_optimiser = self._optimiser([*self.actor.parameters(), self.log_temperature])
        self._target_entropy = -team.actions.size

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        batch, head = self._batch(rows), self.actor.head
        assert isinstance(head, Squashed)
        unit = self.value_unit
        with torch.no_grad():
            temperature = unit * self.log_temperature.exp()
            actions, logprobs = head.draw(
                self.actor.plan(batch.next_observations), self._noise(batch.actions, turn)
            )
            soft_values = (
                self.target(batch.next_observations, actions).amin(0) - temperature * logprobs
            )
            targets = batch.rewards + batch.discounts * soft_values
        value_loss = self._value_loss(self.critic(batch.observations, batch.actions), targets)
        norm = self.critic_optimiser.minimise(value_loss, turn.lr)
        self._move_targets()
        metrics = self._value_figures(targets, value_loss)
        if not self._is_actors_turn(number, every=max(1, round(self.settings.update_ratio))):
            return {"grad_norm": norm, **metrics}

        actions, logprobs = head.draw(
            self.actor.plan(batch.observations), self._noise(batch.actions, turn)
        )
        losses = (temperature * logprobs - self.critic(batch.observations, actions).amin(0)) / unit
        entropies = -logprobs.detach()
        losses = losses + self.log_temperature * (entropies - self._target_entropy)
        norm = math.hypot(norm, self.actor_optimiser.minimise(self._mean(losses), turn.lr))
        return {
            "grad_norm": norm,
            **metrics,
            "entropy": entropies.mean(),
            "temperature": temperature,
        }
