"""Double DQN (van Hasselt et al., 2016). `OffPolicy.learn` has the update's loop."""

from typing import Any

import torch
from torch.nn.functional import huber_loss

from treadle.control.learners.algorithm import StepMetrics
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.networks.actor import Actor
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import EpsilonGreedy
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.system.ranks import Ranks


class DQN(OffPolicy):
    """Q-learning on n-step returns. The actor is the Q-network, in units of `value_unit`."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.target = self.target_networks.add(self.actor)
        self.optimiser = self.new_optimiser(self.actor.parameters())

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return a network with one Q-value for each choice."""
        encoder = Encoder(team.observations, network, network.encoder)
        return Actor(encoder, EpsilonGreedy(team.actions), network)

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Move Q(s, a) towards r + discount * Q_target(s', argmax Q(s', ·))."""
        batch = self.load_batch(rows)
        unit = self.value_unit

        # One network picks the next action and the other values it, which curbs overestimates.
        with torch.no_grad():
            next_actions = self.actor.head.mode(self.actor.action_params(batch.next_observations))
            next_q = _q_of(self.target.action_params(batch.next_observations), next_actions)
            targets = batch.rewards / unit + batch.discounts * next_q

        q = _q_of(self.actor.action_params(batch.observations), batch.actions)
        loss = self.batch_mean(huber_loss(q, targets, reduction="none"))
        grad_norm = self.optimiser.minimise(loss, lr)
        self.target_networks.soft_update()
        return {"grad_norm": grad_norm, **self.critic_metrics(unit * targets, loss)}

    def set_exploration(self, env_steps: int) -> None:
        """Lower the share of random actions in a straight line, from 1 to `exploration`."""
        progress = min(1, env_steps / self.settings.exploration_steps)
        epsilon = 1 + progress * (self.settings.exploration - 1)
        self.actor.head.randomness.fill_(epsilon)


def _q_of(q_values: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """Pick the values, [batch], of actions, [batch, 1], from all values, [batch, 1, choices]."""
    return q_values.squeeze(1).gather(1, actions).squeeze(1)
