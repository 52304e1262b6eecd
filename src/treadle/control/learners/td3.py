"""Twin delayed DDPG (Fujimoto et al., 2018)."""

import math
from typing import Any

import torch

from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.replay import Transitions
from treadle.control.networks.critics import ActionValues
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.ranks import Ranks

TARGET_NOISE, TARGET_NOISE_LIMIT = 0.2, 0.5
CRITIC_STEPS = 2  # for each of the actor's


class TD3(OffPolicy):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = ActionValues(team, network).to(self.device)
        self.target, self.target_actor = self._target_of(self.critic), self._target_of(self.actor)
        self.critic_optimiser = self._optimiser(self.critic.parameters())
        self.actor_optimiser = self._optimiser(self.actor.parameters())

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        batch = self._batch(rows)
        with torch.no_grad():
            noise = self.target_noise(batch.actions, turn)
            actions = (self.target_actor.plan(batch.next_observations).tanh() + noise).clamp(-1, 1)
            targets = batch.rewards + batch.discounts * self.next_values(rows, batch, actions)
        value_loss = self._value_loss(self.critic(batch.observations, batch.actions), targets)
        norm, metrics = self.critic_optimiser.minimise(value_loss, turn.lr), dict[str, Any]()
        if self._is_actors_turn(number, every=CRITIC_STEPS):
            losses, metrics = self.actor_losses(batch, self.actor.plan(batch.observations).tanh())
            norm = math.hypot(norm, self.actor_optimiser.minimise(self._mean(losses), turn.lr))
        if (number + 1) % CRITIC_STEPS == 0:
            self._move_targets()
        return {"grad_norm": norm, **metrics, **self._value_figures(targets, value_loss)}

    def target_noise(self, like: torch.Tensor, turn: UpdateContext) -> torch.Tensor:
        return (TARGET_NOISE * self._noise(like, turn)).clamp(
            -TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT
        )

    def next_values(
        self, rows: torch.Tensor, batch: Transitions, actions: torch.Tensor
    ) -> torch.Tensor:
        return self.target(batch.next_observations, actions).amin(0)

    def actor_losses(
        self, batch: Transitions, actions: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """And figures."""
        return -self.critic(batch.observations, actions)[0] / self.value_unit, {}

    def explore(self, env_steps: int) -> None:
        super().explore(env_steps)
        self.actor.head.get_buffer("deviation").fill_(self.settings.exploration)
