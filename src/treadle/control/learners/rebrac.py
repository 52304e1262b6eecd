"""ReBRAC (Tarasov et al., 2023), which learns from a log alone."""

import math

import torch

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import StepMetrics
from treadle.control.learners.off_policy import Turn
from treadle.control.learners.offline import OfflineActorCritic, positive_std
from treadle.control.learners.replay import Transitions
from treadle.control.learners.td3 import TD3

SPREAD_BATCHES = 32  # over which the spread of the logged actions is measured
MIN_SPREAD = 1e-3  # of the span's radius. An action that the log never varies would divide by 0
TARGET_NOISE_UNIT = 2.5  # spreads. It makes TD3's noise half a spread
# At the peak learning rate, this share of the gap between the critic's values and the log's returns
# is added to the unit of the values.
VALUE_GAP_SHARE = 0.5


class ReBRAC(OfflineActorCritic, TD3):
    """TD3 whose actor and critic both pay for moving away from the logged actions.

    A log tells what an action is worth only as far as its controller varied that action in like
    states. So distances are counted in that spread, and a controller that never explored holds the
    actor close.

    A critic whose values are far from the log's own returns is often wrong on the way there. So
    that gap holds the actor more firmly too, until the learning rate falls and the critic settles.
    """

    def load_log(self, log: Fragment) -> None:
        """Store the log, and measure how far its actions spread around their clone."""
        super().load_log(log)
        errors = self._cloning_errors()
        # This estimates each dimension's standard deviation so that a few odd rows do not raise it.
        spread = math.sqrt(math.pi / 2) * errors.abs().mean(0)
        self._action_spread = spread.clamp(min=MIN_SPREAD * self.action_span.radius)
        self._reward_std = positive_std(log.rewards)

        # The critic's penalties lower every value, and so the least possible one too.
        mean_penalty = self._critic_penalties(errors).mean().item()
        self.min_value -= mean_penalty / max(1 - self.settings.gamma, 1 / len(log.rewards))

    @torch.no_grad()
    def _cloning_errors(self) -> torch.Tensor:
        """Return the actor's actions less the logged ones, [rows, dimensions], for some rows."""
        errors = []
        for rows in self.fixed_rows(SPREAD_BATCHES):
            batch = self.load_batch(rows)
            errors.append(self.actor.action_params(batch.observations).tanh() - batch.actions)
        return torch.cat(errors)

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Take TD3's step, with a penalty in the critic's targets and one in the actor's loss."""
        batch = self.load_batch(rows)
        targets = self._targets(rows, batch, generator)
        # An impossible target would feed on itself in states that the log hardly has.
        possible_targets = targets.clamp(self.min_value, self.max_value)
        q = self.critic(batch.observations, batch.actions)
        critic_loss = self.twin_q_loss(q, possible_targets)
        grad_norm = self.critic_optimiser.minimise(critic_loss, lr)

        metrics: StepMetrics = {}
        if turn.trains_actor:
            actor_norm, metrics["loss"] = self._actor_step(batch, lr)
            grad_norm = torch.hypot(grad_norm, actor_norm)

        if turn.is_last:
            self.target_networks.soft_update()
        return {"grad_norm": grad_norm, **metrics, **self.critic_metrics(targets, critic_loss)}

    @torch.no_grad()
    def _targets(
        self, rows: torch.Tensor, batch: Transitions, generator: torch.Generator
    ) -> torch.Tensor:
        """Return r + discount * (min Q_target(s', a') - the penalty for a'), [batch]."""
        noise = (
            self.target_noise(batch.actions, generator) * TARGET_NOISE_UNIT * self._action_spread
        )
        next_actions = self.target_actor.action_params(batch.next_observations).tanh()
        next_actions = (next_actions + noise).clamp(-1, 1)
        next_q = self.target(batch.next_observations, next_actions).amin(0)

        offsets = self.replay.next_offsets[rows]
        logged_next_actions = self.replay.table.actions[rows + offsets].to(self.device)
        has_next_action = (offsets != 0).to(self.device)
        penalties = self._critic_penalties(next_actions - logged_next_actions) * has_next_action
        return batch.rewards + batch.discounts * (next_q - penalties)

    def _actor_step(
        self, batch: Transitions, lr: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Train the actor, and return its gradient's norm and its distance from the log."""
        actions = self.actor.action_params(batch.observations).tanh()
        q = self.critic(batch.observations, actions).amin(0)
        errors = actions - batch.actions

        value_gap = (self.global_mean(q) - self.mean_return).abs()
        unit = self.value_unit
        if self.settings.lr:
            unit = unit + VALUE_GAP_SHARE * lr / self.settings.lr * value_gap

        losses = self.settings.imitation_coef * self._squared_distances(errors) - q / unit
        imitation_loss = self.global_mean((errors / self.action_span.radius).square().sum(1))
        return self.actor_optimiser.minimise(self.batch_mean(losses), lr), imitation_loss

    def _squared_distances(self, errors: torch.Tensor) -> torch.Tensor:
        return (errors / self._action_spread).square().sum(1)

    def _critic_penalties(self, errors: torch.Tensor) -> torch.Tensor:
        """Return the reward that targets lose for these differences from the logged actions."""
        weight = self.settings.critic_imitation_coef * self._reward_std
        return weight * self._squared_distances(errors)
