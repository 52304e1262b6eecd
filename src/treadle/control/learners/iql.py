"""Implicit Q-learning (Kostrikov et al., 2022), which learns from a log alone."""

from dataclasses import replace
from typing import Any

import torch

from treadle.control.learners.algorithm import StepMetrics
from treadle.control.learners.off_policy import Turn
from treadle.control.learners.offline import OfflineActorCritic
from treadle.control.networks.critics import TwinQ, ValueNetwork
from treadle.control.networks.inputs import OneHot, Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.system.ranks import Ranks

MAX_IMITATION_WEIGHT = 100.0


class _ChoiceQ(TwinQ):
    """Q(s, a) for choices. It reads them as one-hot vectors, since their order means nothing."""

    def __init__(self, team: Team, network: NetworkSettings) -> None:
        choices = team.actions.choices
        super().__init__(
            replace(team, actions=replace(team.actions, shape=(sum(choices),))), network
        )
        # A head counts each dimension's choices from 0.
        highest = tuple(count - 1 for count in choices)
        indices = replace(team.actions, low=(0,) * len(choices), high=highest)
        self.one_hot = OneHot("action", indices)

    def forward(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Return values, [2, batch]."""
        return super().forward(observations, self.one_hot.forward(actions))


class IQL(OfflineActorCritic):
    """Values logged actions only, and imitates the better ones, be they quantities or choices."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        critic_class = _ChoiceQ if team.actions.kind == "choice" else TwinQ
        self.critic = critic_class(team, network).to(self.device)
        self.baseline = ValueNetwork(team, network).to(self.device)
        self.target = self.target_networks.add(self.critic)
        critic_parameters = [*self.critic.parameters(), *self.baseline.parameters()]
        self.critic_optimiser = self.new_optimiser(critic_parameters)
        self.actor_optimiser = self.new_optimiser(self.actor.parameters())

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Take only the actor. The baseline starts anew, and would drag an old critic along."""
        return super().inherit(actor, critic={})

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train V, Q and the actor on one minibatch."""
        batch = self.load_batch(rows)
        settings = self.settings
        with torch.no_grad():
            logged_q = self.target(batch.observations, batch.actions).amin(0)
            targets = batch.rewards + batch.discounts * self.baseline(batch.next_observations)

        # V(s) moves towards an upper expectile of Q(s, a), which stands in for a maximum.
        advantages = (logged_q - self.baseline(batch.observations)) / self.value_unit
        error_weights = torch.where(advantages > 0, settings.expectile, 1 - settings.expectile)
        baseline_loss = self.batch_mean(error_weights * advantages.square())

        # Q(s, a) moves towards r + discount * V(s').
        critic_loss = self.twin_q_loss(self.critic(batch.observations, batch.actions), targets)
        critic_norm = self.critic_optimiser.minimise(critic_loss + baseline_loss, lr)
        self.target_networks.soft_update()

        # The actor imitates each logged action with the weight exp(advantage_coef * advantage).
        advantage_scale = self.global_mean(advantages.square()).sqrt().clamp(min=1e-12)
        scaled_advantages = advantages.detach() / advantage_scale
        weights = (settings.advantage_coef * scaled_advantages).exp()
        weights = weights.clamp(max=MAX_IMITATION_WEIGHT)
        imitation_losses = self.imitation_losses(self.actor, batch)
        actor_loss = self.batch_mean(weights * imitation_losses)
        actor_norm = self.actor_optimiser.minimise(actor_loss, lr)
        return {
            "grad_norm": torch.hypot(critic_norm, actor_norm),
            "loss": self.global_mean(imitation_losses),
            **self.critic_metrics(targets, critic_loss),
        }
