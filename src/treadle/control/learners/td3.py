"""Twin delayed DDPG (Fujimoto et al., 2018). `OffPolicy.learn` has the update's loop."""

from typing import Any

import torch

from treadle.control.learners.algorithm import StepMetrics
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.networks.critics import TwinQ
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.system.ranks import Ranks

TARGET_NOISE_STD = 0.2
MAX_TARGET_NOISE = 0.5
POLICY_DELAY = 2  # gradient steps of the critic, for each of the actor and the target networks


class TD3(OffPolicy):
    """A deterministic actor climbs the Q-values of a critic."""

    period = POLICY_DELAY

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = TwinQ(team, network).to(self.device)
        self.target = self.target_networks.add(self.critic)
        self.target_actor = self.target_networks.add(self.actor)
        self.critic_optimiser = self.new_optimiser(self.critic.parameters())
        self.actor_optimiser = self.new_optimiser(self.actor.parameters())

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train the critic, and at every second step the actor and the target networks."""
        batch = self.load_batch(rows)

        # target = r + discount * min Q_target(s', actor_target(s') + noise)
        with torch.no_grad():
            noise = self.target_noise(batch.actions, generator)
            next_actions = self.target_actor.action_params(batch.next_observations).tanh()
            next_actions = (next_actions + noise).clamp(-1, 1)
            next_q = self.target(batch.next_observations, next_actions).amin(0)
            targets = batch.rewards + batch.discounts * next_q

        # Both critics move towards that target.
        critic_loss = self.twin_q_loss(self.critic(batch.observations, batch.actions), targets)
        grad_norm = self.critic_optimiser.minimise(critic_loss, lr)

        # actor loss = -Q1(s, actor(s))
        if turn.trains_actor:
            actions = self.actor.action_params(batch.observations).tanh()
            first_q = self.critic(batch.observations, actions)[0]
            actor_loss = self.batch_mean(-first_q / self.value_unit)
            actor_norm = self.actor_optimiser.minimise(actor_loss, lr)
            grad_norm = torch.hypot(grad_norm, actor_norm)

        if turn.is_last:
            self.target_networks.soft_update()
        return {"grad_norm": grad_norm, **self.critic_metrics(targets, critic_loss)}

    def target_noise(self, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Draw noise for the next actions, so that the target ignores narrow peaks of Q."""
        noise = TARGET_NOISE_STD * self.normal_noise(like, generator)
        return noise.clamp(-MAX_TARGET_NOISE, MAX_TARGET_NOISE)

    def set_exploration(self, env_steps: int) -> None:
        """Have workers add noise to the actor's actions."""
        super().set_exploration(env_steps)
        self.actor.head.get_buffer("deviation").fill_(self.settings.exploration)
