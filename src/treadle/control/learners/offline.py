"""Algorithms that learn from a log alone. Their `loss` is how far the actor is from the logged actions."""

import math
from typing import Any

import torch

from treadle.algorithms.returns import discounted_sums, value_bounds
from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Turn
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.replay import Transitions
from treadle.control.learners.td3 import TD3
from treadle.control.networks.critics import ActionValues, Baseline
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks

BOUNDS_SLACK = 0.25  # of the span between them, for a critic that has only just started
HEAVIEST_ACTION = 100.0


class Offline(OffPolicy):
    def study(self, turn: Turn) -> Metrics:
        return self._practise(self.settings.updates_per_step, turn)

    def _begin_from_a_model(self, has_critic: bool) -> None:
        """It never explores, and the log holds its actor in place while a new critic learns."""

    def _imitation_losses(self, batch: Transitions) -> torch.Tensor:
        head, parameters = self.actor.head, self.actor.plan(batch.observations)
        if head.space.kind == "choice":
            return -head.assess(parameters, batch.actions)
        return (head.best(parameters) - batch.actions).square().sum(1)


class Cloning(Offline):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.optimiser = self._optimiser(self.actor.parameters())

    def improve(self, rows: torch.Tensor, number: int, turn: Turn) -> dict[str, Any]:
        losses = self._imitation_losses(self._batch(rows))
        return {"grad_norm": self.optimiser.minimise(self._mean(losses), turn.lr), "loss": self._whole_mean(losses)}


class _Valuing(Offline):
    """Nothing ever tries what its critic believes, so the values are checked against what the rewards allow."""

    critic: ActionValues

    def take_log(self, log: Fragment) -> None:
        super().take_log(log)
        gamma, is_cut = self.settings.gamma, ~log.goes_on & ~log.terminated
        self._bounds = value_bounds(log.rewards, log.terminated, gamma)
        fading = max(1 - gamma + log.terminated.float().mean(), 1 / len(is_cut))  # by discount and by termination
        rest = log.rewards.mean() / fading  # of an episode that was cut off
        returns = discounted_sums(log.rewards + gamma * rest * is_cut, gamma * log.goes_on)
        for critic in self.modules():
            if isinstance(critic, ActionValues | Baseline):
                critic.offset.fill_(returns.mean())
                critic.scale.fill_(max(returns.std(correction=0), log.rewards.abs().mean()) or 1)

    def study(self, turn: Turn) -> Metrics:
        figures, (low, high) = super().study(turn), self._bounds
        slack = BOUNDS_SLACK * ((high - low) or math.inf)
        return figures | {"diverged": int(not low - slack <= figures["value"] <= high + slack)}


class ReBRAC(_Valuing, TD3):
    """TD3 whose actor and critic both pay for straying from the log (Tarasov et al., 2023)."""

    def next_values(self, rows: torch.Tensor, batch: Transitions, actions: torch.Tensor) -> torch.Tensor:
        onward = self.replay.onward[rows]
        logged = self.replay.table.actions[rows + onward].to(self.device)
        distances = (actions - logged).square().sum(1) * (onward != 0).to(self.device)
        return super().next_values(rows, batch, actions) - self.settings.critic_imitation_coef * distances

    def actor_losses(self, batch: Transitions, actions: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
        values, distances = self.critic(batch.observations, actions).amin(0), (actions - batch.actions).square().sum(1)
        losses = self.settings.imitation_coef * distances - values / self._whole_mean(values.abs())
        return losses, {"loss": self._whole_mean(distances)}


class IQL(_Valuing):
    """Implicit Q-learning (Kostrikov et al., 2022). It values logged actions only, and imitates the better ones."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = ActionValues(team, network).to(self.device)
        self.baseline = Baseline(team, network).to(self.device)
        self.target = self._target_of(self.critic)
        self.critic_optimiser = self._optimiser([*self.critic.parameters(), *self.baseline.parameters()])
        self.actor_optimiser = self._optimiser(self.actor.parameters())

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Its baseline starts anew, and would drag an old critic along."""
        return super().inherit(actor, {})

    def improve(self, rows: torch.Tensor, number: int, turn: Turn) -> dict[str, Any]:
        batch, settings = self._batch(rows), self.settings
        with torch.no_grad():
            logged_values = self.target(batch.observations, batch.actions).amin(0)
            targets = batch.rewards + batch.discounts * self.baseline(batch.next_observations)
        advantages = logged_values - self.baseline(batch.observations)
        expectile_losses = torch.where(advantages > 0, settings.expectile, 1 - settings.expectile) * advantages.square()
        value_loss = self._mean((self.critic(batch.observations, batch.actions) - targets).square()) / 2
        norm = self.critic_optimiser.minimise(value_loss + self._mean(expectile_losses), turn.lr)
        self._move_targets()

        standardised = advantages.detach() / self._whole_mean(advantages.square()).sqrt().clamp(min=1e-12)
        weights = (settings.advantage_coef * standardised).exp().clamp(max=HEAVIEST_ACTION)
        losses = self._imitation_losses(batch)
        norm = math.hypot(norm, self.actor_optimiser.minimise(self._mean(weights * losses), turn.lr))
        return {"grad_norm": norm, "loss": self._whole_mean(losses), **self._value_figures(targets, value_loss)}
