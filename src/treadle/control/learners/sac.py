"""Soft actor-critic (Haarnoja et al., 2018). `OffPolicy.learn` has the update's loop."""

import math
from typing import Any

import torch
from torch import nn

from treadle.control.learners.algorithm import StepMetrics
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.learners.replay import Transitions
from treadle.control.networks.actor import Actor
from treadle.control.networks.critics import TwinQ
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import SquashedGaussian
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.system.ranks import Ranks


class SAC(OffPolicy):
    """Maximises reward plus entropy, and learns the temperature that weighs the entropy."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = self.build_critic(network).to(self.device)
        self.target = self.target_networks.add(self.critic)
        log_temperature = torch.tensor(math.log(settings.initial_temperature), device=self.device)
        self.log_temperature = nn.Parameter(log_temperature)
        self.critic_optimiser = self.new_optimiser(self.critic.parameters())
        self.actor_optimiser = self.new_optimiser([*self.actor.parameters(), self.log_temperature])
        self._target_entropy = -team.actions.size
        # However often the critic learns, the actor learns about once for each environment step.
        self.period = max(1, round(settings.update_ratio))

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return an actor that gives a mean and a standard deviation for each state."""
        encoder = Encoder(team.observations, network, network.encoder)
        return Actor(encoder, SquashedGaussian(team.actions), network)

    def build_critic(self, network: NetworkSettings) -> TwinQ:
        """Return the two critics."""
        return TwinQ(self.team, network)

    def next_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return the lower of the target critics' values, [batch]."""
        return self.target(observations, actions).amin(0)

    def action_values(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return what the actor maximises, which is the lower of the critics' values, [batch]."""
        return self.critic(observations, actions).amin(0)

    def regularised(
        self, losses: torch.Tensor, params: torch.Tensor, batch: Transitions
    ) -> torch.Tensor:
        """Return the actor's losses, [batch], with whatever a subclass adds to them."""
        return losses

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train the critic, and then the actor and the temperature if it is their step."""
        batch = self.load_batch(rows)
        unit = self.value_unit
        head = self.actor.head
        assert isinstance(head, SquashedGaussian)

        # target = r + discount * (min Q_target(s', a') - temperature * log pi(a' | s'))
        with torch.no_grad():
            temperature = unit * self.log_temperature.exp()
            next_params = self.actor.action_params(batch.next_observations)
            noise = self.normal_noise(batch.actions, generator)
            next_actions, next_logprobs = head.rsample(next_params, noise)
            next_q = self.next_values(batch.next_observations, next_actions)
            targets = batch.rewards + batch.discounts * (next_q - temperature * next_logprobs)

        # Both critics move towards that target.
        critic_loss = self.twin_q_loss(self.critic(batch.observations, batch.actions), targets)
        critic_norm = self.critic_optimiser.minimise(critic_loss, lr)
        self.target_networks.soft_update()
        critic_metrics = self.critic_metrics(targets, critic_loss)
        if not turn.trains_actor:
            return {"grad_norm": critic_norm, **critic_metrics}

        # actor loss = temperature * log pi(a | s) - min Q(s, a)
        params = self.actor.action_params(batch.observations)
        noise = self.normal_noise(batch.actions, generator)
        actions, logprobs = head.rsample(params, noise)
        q = self.action_values(batch.observations, actions)
        actor_losses = self.regularised((temperature * logprobs - q) / unit, params, batch)

        # The temperature falls while the entropy is above its target, and rises while it is below.
        entropies = -logprobs.detach()
        temperature_losses = self.log_temperature * (entropies - self._target_entropy)

        actor_loss = self.batch_mean(actor_losses + temperature_losses)
        actor_norm = self.actor_optimiser.minimise(actor_loss, lr)
        return {
            "grad_norm": torch.hypot(critic_norm, actor_norm),
            **critic_metrics,
            "entropy": entropies.mean(),
            "temperature": temperature,
        }
