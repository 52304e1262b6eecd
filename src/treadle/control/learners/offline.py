"""Learning from a log alone: behaviour cloning, and what IQL and ReBRAC share.

The metric `loss` of these algorithms is how far the actor is from the logged actions.
"""

import copy
import math
from typing import Any

import torch

from treadle.algorithms.returns import discounted_sums, value_bounds
from treadle.control.fragments import Fragment
from treadle.control.learners.action_span import ActionSpan
from treadle.control.learners.algorithm import StepMetrics, UpdateContext
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.learners.optimiser import FlatAdam
from treadle.control.learners.replay import Transitions
from treadle.control.networks.actor import Actor
from treadle.control.networks.critics import TwinQ, ValueNetwork
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

BOUNDS_SLACK = 0.25  # of the width between the value bounds, for a critic that has just started
MIN_BOUNDS_WIDTH = 0.01  # of the upper bound, for rewards that hardly vary
CLONING_STEPS = 20  # training steps' worth of updates, before the first step
CLONING_LR = 3e-3  # for dense layers
RESOLUTION = 1e-4  # of a mean. What varies by less is float32's rounding


class Offline(OffPolicy):
    """An algorithm whose replay buffer holds a log and nothing else."""

    def load_log(self, log: Fragment) -> None:
        """Store the log, and start the actor within the range of its actions."""
        super().load_log(log)
        self.action_span = ActionSpan(self.team.actions, log.actions[log.valid].to(self.device))
        self.action_span.narrow_outputs(self.actor)

    def learn_from_log(self, context: UpdateContext) -> Metrics:
        """Take one training step's gradient steps, and return their metrics."""
        return self.take_gradient_steps(self.settings.updates_per_step, context)

    def after_warm_start(self, has_critic: bool) -> None:
        """Do nothing: it never explores, and the log holds its actor while a new critic learns."""

    def imitation_losses(self, actor: Actor, batch: Transitions) -> torch.Tensor:
        """Return the cross-entropy or the squared distance to each logged action, [batch]."""
        params = actor.action_params(batch.observations)
        if actor.head.space.kind == "choice":
            return -actor.head.log_prob(params, batch.actions)
        errors = (actor.head.mode(params) - batch.actions) / self.action_span.radius
        return errors.square().sum(1)


class BehaviourCloning(Offline):
    """Imitates the logged actions, whatever their rewards."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.optimiser = self.new_optimiser(self.actor.parameters())

    def load_log(self, log: Fragment) -> None:
        """Store the log, and fit the optimiser's steps to the range of its actions."""
        super().load_log(log)
        self.action_span.narrow_steps(self.actor, self.optimiser)

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Move the actor towards the logged actions."""
        losses = self.imitation_losses(self.actor, self.load_batch(rows))
        grad_norm = self.optimiser.minimise(self.batch_mean(losses), lr)
        return {"grad_norm": grad_norm, "loss": self.global_mean(losses)}


class OfflineActorCritic(Offline):
    """Starts as a clone of the log's controller, and improves on it with a critic.

    Nothing ever tries what the critic believes, so its values are checked against the bounds that
    the log's rewards allow.
    """

    critic: TwinQ
    actor_optimiser: FlatAdam
    # While the values are out of bounds, this is the whole state from before they were.
    _last_sound_state: Tensors | None = None

    def measure_value_unit(self) -> float:
        """Return the standard deviation of the log's returns."""
        return self._return_std

    def load_log(self, log: Fragment) -> None:
        """Store the log, scale the critics to its returns and actions, and clone its controller."""
        super().load_log(log)
        self.min_value, self.max_value = _possible_values(log, self.settings.gamma)
        returns = _discounted_returns(log, self.settings.gamma)
        self.mean_return = returns.mean().item()
        self._return_std = positive_std(returns)
        for module in self.modules():
            if isinstance(module, TwinQ | ValueNetwork):
                module.offset.fill_(self.mean_return)
                module.scale.fill_(self._return_std)
            if isinstance(module, TwinQ) and self.action_span.is_narrow:
                module.action_centre.copy_(self.action_span.centre)
                module.action_radius.copy_(self.action_span.radius)
        self.action_span.narrow_steps(self.actor, self.actor_optimiser)
        self._pretrain_by_cloning()

    def _pretrain_by_cloning(self) -> None:
        """Fit the actor to the log.

        A resume and a warm start do this too, since ReBRAC measures the log's spread around it.
        """
        # A second optimiser would take the actor's weights away from the first, so a copy learns.
        clone = copy.deepcopy(self.actor)
        optimiser = self.new_optimiser(clone.parameters())
        self.action_span.narrow_steps(clone, optimiser)
        is_dense = not (self.team.has_images or clone.encoder.is_custom)
        peak_lr = CLONING_LR if is_dense else self.settings.lr
        updates = CLONING_STEPS * self.settings.updates_per_step
        for number, rows in enumerate(self.fixed_rows(updates)):
            losses = self.imitation_losses(clone, self.load_batch(self.rank_share(rows)))
            optimiser.minimise(self.batch_mean(losses), lr=peak_lr * (1 - number / updates))
        self.actor.load_state_dict(clone.state_dict())
        self.target_networks.hard_update()

    def fixed_rows(self, batches: int) -> torch.Tensor:
        """Draw rows of the log, [batches, minibatch_size], alike on every rank and every resume."""
        generator = torch.Generator().manual_seed(batches)
        shape = (batches, self.settings.minibatch_size)
        return torch.randint(len(self.replay.logged), shape, generator=generator)

    def learn_from_log(self, context: UpdateContext) -> Metrics:
        """Learn. If the values diverge, go back to the last step at which they were possible."""
        sound_state = self._last_sound_state
        if sound_state is None:
            sound_state = copy.deepcopy(self.state_dict())
        metrics = super().learn_from_log(context)

        value_sum = self.ranks.all_reduce_sum(torch.tensor(metrics["value"], device=self.device))
        value = value_sum.item() / self.ranks.size
        is_possible = self.min_value <= value <= self.max_value
        self._last_sound_state = None if is_possible else sound_state
        if not self._has_diverged(value):
            return metrics | {"diverged": 0}

        self.load_state_dict(sound_state)
        undone = metrics["updates"] - int(self.updates)
        return metrics | {"diverged": 1, "updates": int(self.updates), "undone_updates": undone}

    def _has_diverged(self, value: float) -> bool:
        width = max(self.max_value - self.min_value, MIN_BOUNDS_WIDTH * abs(self.max_value))
        if width == 0:
            width = math.inf
        slack = BOUNDS_SLACK * width
        return not (self.min_value - slack <= value <= self.max_value + slack)

    def critic_tensors(self) -> Tensors:
        """Return the critic's weights, unless it reads a narrow span, which fits no other run."""
        if self.action_span.is_narrow:
            return {}
        return super().critic_tensors()

    def after_warm_start(self, has_critic: bool) -> None:
        """Widen the bounds to 0, where an inherited critic may have begun, and may still be."""
        if has_critic:
            self.min_value = min(self.min_value, 0)
            self.max_value = max(self.max_value, 0)


def positive_std(values: torch.Tensor) -> float:
    """Return the standard deviation, or a positive number in the values' units if none varies."""
    std, mean = torch.std_mean(values.double(), correction=0)
    spread = max(std.item(), RESOLUTION * abs(mean.item()))
    if spread == 0:
        return 1.0
    return spread


def _discounted_returns(log: Fragment, gamma: float) -> torch.Tensor:
    """Return each row's return. An episode that was cut off goes on with the mean reward."""
    is_cut_off = ~log.goes_on & ~log.terminated
    discounts = gamma**log.durations
    # The share of future rewards that each step loses, to the discount and to termination.
    decay = max(1 - discounts.mean() + log.terminated.float().mean(), 1 / len(is_cut_off))
    remaining_return = log.rewards.mean() / decay
    bootstraps = torch.where(is_cut_off, discounts * remaining_return, 0)
    return discounted_sums(log.rewards + bootstraps, discounts * log.goes_on)


def _possible_values(log: Fragment, gamma: float) -> tuple[float, float]:
    """Return the least and the most that a state can be worth."""
    # Repeated for ever, each step's reward is worth as much as this one in usual steps.
    usual_steps = log.durations
    if gamma < 1:
        usual_steps = (1 - gamma ** log.durations.double()) / (1 - gamma)
    rewards = torch.where(log.terminated, log.rewards, log.rewards / usual_steps).float()
    if log.terminated.any() or gamma == 1:
        return value_bounds(rewards, log.terminated, gamma)
    return rewards.min().item() / (1 - gamma), rewards.max().item() / (1 - gamma)
