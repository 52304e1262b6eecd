"""Algorithms that learn from a log alone. Their `loss` is how far the actor is from the logged actions."""

import copy
import math
from typing import Any

import torch

from treadle.algorithms.returns import discounted_sums, value_bounds
from treadle.control.fragments import Fragment
from treadle.control.learners.action_span import ActionSpan
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.optimiser import Optimiser
from treadle.control.learners.replay import Transitions
from treadle.control.learners.td3 import TD3
from treadle.control.networks.actor import Actor
from treadle.control.networks.critics import ActionValues, Baseline
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks

BOUNDS_SLACK = 0.25  # of the span between them, for a critic that has only just started
LEAST_SPAN = 0.01  # of the values, for rewards that hardly vary
HEAVIEST_ACTION = 100.0
CLONING_STEPS = 20  # training steps' worth of updates, before the first
CLONING_LR = 3e-3  # for dense layers
SPREAD_BATCHES = 32  # over which the spread of the logged actions is measured
LEAST_SPREAD = 1e-3  # of the span's radius. An action that the log never varies would divide by 0
TARGET_NOISE_UNIT = 2.5  # spreads. It makes TD3's noise half a spread
DOUBT = 0.5  # the share of the gap between values and the log's returns that is added to their unit, at the peak lr
RESOLUTION = 1e-4  # of a mean return: what varies by less is float32's rounding


class Offline(OffPolicy):
    def take_log(self, log: Fragment) -> None:
        super().take_log(log)
        self._span = ActionSpan(self._team.actions, log.actions[log.valid].to(self.device))
        self._span.narrow_outputs(self.actor)

    def study(self, turn: UpdateContext) -> Metrics:
        return self._practise(self.settings.updates_per_step, turn)

    def _begin_from_a_model(self, has_critic: bool) -> None:
        """It never explores, and the log holds its actor in place while a new critic learns."""

    def _imitation_losses(self, actor: Actor, batch: Transitions) -> torch.Tensor:
        parameters = actor.plan(batch.observations)
        if actor.head.space.kind == "choice":
            return -actor.head.assess(parameters, batch.actions)
        return ((actor.head.best(parameters) - batch.actions) / self._span.radius).square().sum(1)


class Cloning(Offline):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.optimiser = self._optimiser(self.actor.parameters())

    def take_log(self, log: Fragment) -> None:
        super().take_log(log)
        self._span.narrow_steps(self.actor, self.optimiser)

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        losses = self._imitation_losses(self.actor, self._batch(rows))
        return {
            "grad_norm": self.optimiser.minimise(self._mean(losses), turn.lr),
            "loss": self._whole_mean(losses),
        }


class _Valuing(Offline):
    """It starts as a clone of the log, and improves on that with a critic.

    Nothing ever tries what the critic believes, so its values are checked against what the rewards allow.
    """

    critic: ActionValues
    actor_optimiser: Optimiser
    _sound: Tensors | None = (
        None  # while the values are impossible: all weights, from before they were
    )

    @property
    def value_unit(self) -> float:
        return self._return_spread

    def take_log(self, log: Fragment) -> None:
        super().take_log(log)
        self._bounds = _possible_values(log, self.settings.gamma)
        returns = _returns(log, self.settings.gamma)
        self._mean_return = returns.mean().item()
        self._return_spread = _spread(returns)
        for critic in self.modules():
            if isinstance(critic, ActionValues | Baseline):
                critic.offset.fill_(self._mean_return)
                critic.scale.fill_(self._return_spread)
            if isinstance(critic, ActionValues):
                critic.action_centre.copy_(self._span.centre)
                critic.action_radius.copy_(self._span.radius)
        self._span.narrow_steps(self.actor, self.actor_optimiser)
        self._clone_the_log()

    def critic_tensors(self) -> Tensors:
        """A critic that reads actions within a narrow span fits no other run."""
        return {} if self._span.is_narrow else super().critic_tensors()

    def _begin_from_a_model(self, has_critic: bool) -> None:
        if has_critic:  # which may have begun at 0, and not yet have arrived
            low, high = self._bounds
            self._bounds = min(low, 0), max(high, 0)

    def _clone_the_log(self) -> None:
        """This is done before a resume or a model too, since ReBRAC measures the log's spread around the clone."""
        clone = copy.deepcopy(
            self.actor
        )  # a new optimiser would take the actor's weights away from its own
        optimiser = self._optimiser(clone.parameters())
        self._span.narrow_steps(clone, optimiser)
        is_dense = not (self._team.has_images or clone.encoder.is_own)
        lr = CLONING_LR if is_dense else self.settings.lr
        updates = CLONING_STEPS * self.settings.updates_per_step
        for number, rows in enumerate(self._fixed_batches(updates)):
            losses = self._imitation_losses(clone, self._batch(self._share(rows)))
            optimiser.minimise(self._mean(losses), lr * (1 - number / updates))
        self.actor.load_state_dict(clone.state_dict())
        self._copy_to_targets()

    def _fixed_batches(self, count: int) -> torch.Tensor:
        """Draw rows of the log, [count, minibatch_size], which are the same on every rank and after a resume."""
        generator = torch.Generator().manual_seed(count)
        return torch.randint(
            len(self.replay.logged), (count, self.settings.minibatch_size), generator=generator
        )

    def study(self, turn: UpdateContext) -> Metrics:
        """If the values diverge, go back to the last step at which they were possible."""
        sound = self._sound or copy.deepcopy(self.state_dict())
        metrics = super().study(turn)
        value = (
            self.ranks.add_up(torch.tensor(metrics["value"], device=self.device)).item()
            / self.ranks.size
        )
        low, high = self._bounds
        slack = BOUNDS_SLACK * (max(high - low, LEAST_SPAN * abs(high)) or math.inf)
        self._sound = None if low <= value <= high else sound
        if low - slack <= value <= high + slack:
            return metrics | {"diverged": 0}
        self.load_state_dict(sound)
        undone = metrics["updates"] - int(self.updates)
        return metrics | {"diverged": 1, "updates": int(self.updates), "undone_updates": undone}


def _returns(log: Fragment, gamma: float) -> torch.Tensor:
    """Return each row's discounted return. An episode that was cut off is taken to go on with the mean reward."""
    is_cut = ~log.goes_on & ~log.terminated
    fading = max(
        1 - gamma + log.terminated.float().mean(), 1 / len(is_cut)
    )  # by discount and by termination
    rest = log.rewards.mean() / fading
    return discounted_sums(log.rewards + gamma * rest * is_cut, gamma * log.goes_on)


def _spread(values: torch.Tensor) -> float:
    """Return their standard deviation, or a positive number in their units if they do not vary."""
    deviation, mean = torch.std_mean(values.double(), correction=0)
    return max(deviation.item(), RESOLUTION * abs(mean.item())) or 1.0


def _possible_values(log: Fragment, gamma: float) -> tuple[float, float]:
    """Return the least and the most that a state can be worth."""
    if log.terminated.any() or gamma == 1:
        return value_bounds(log.rewards, log.terminated, gamma)
    return log.rewards.min().item() / (1 - gamma), log.rewards.max().item() / (1 - gamma)


class ReBRAC(_Valuing, TD3):
    """TD3 whose actor and critic both pay for straying from the log (Tarasov et al., 2023).

    A log tells what an action is worth only as far as its controller varied that action in like states. So distances
    are counted in that spread, and a controller that never explored holds the actor close.

    A critic whose values are far from the log's own returns is often wrong on the way there. So that gap holds the
    actor more firmly too, until the learning rate falls and the critic settles.
    """

    def take_log(self, log: Fragment) -> None:
        super().take_log(log)
        batches = map(self._batch, self._fixed_batches(SPREAD_BATCHES))
        with torch.no_grad():
            errors = torch.cat(
                [self.actor.plan(batch.observations).tanh() - batch.actions for batch in batches]
            )
        # A standard deviation for each number of the action, estimated so that a few odd rows do not inflate it.
        self._action_spread = (math.sqrt(math.pi / 2) * errors.abs().mean(0)).clamp(
            min=LEAST_SPREAD * self._span.radius
        )
        self._reward_spread = _spread(log.rewards)

        low, high = self._bounds
        usual_penalty = self._penalties(errors).mean().item()
        self._bounds = (
            low - usual_penalty / max(1 - self.settings.gamma, 1 / len(log.rewards)),
            high,
        )

    def _distances(self, errors: torch.Tensor) -> torch.Tensor:
        return (errors / self._action_spread).square().sum(1)

    def _penalties(self, errors: torch.Tensor) -> torch.Tensor:
        """Return the reward that the critic's targets lose for these differences from the logged actions."""
        return self.settings.critic_imitation_coef * self._reward_spread * self._distances(errors)

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        self._doubt = DOUBT * turn.lr / (self.settings.lr or 1)
        return super().improve(rows, number, turn)

    def _value_loss(self, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """An impossible target would feed on itself in states that the log hardly has."""
        return super()._value_loss(values, targets.clamp(*self._bounds))

    def target_noise(self, like: torch.Tensor, turn: UpdateContext) -> torch.Tensor:
        return super().target_noise(like, turn) * TARGET_NOISE_UNIT * self._action_spread

    def next_values(
        self, rows: torch.Tensor, batch: Transitions, actions: torch.Tensor
    ) -> torch.Tensor:
        onward = self.replay.onward[rows]
        logged = self.replay.table.actions[rows + onward].to(self.device)
        penalties = self._penalties(actions - logged) * (onward != 0).to(self.device)
        return super().next_values(rows, batch, actions) - penalties

    def actor_losses(
        self, batch: Transitions, actions: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        values = self.critic(batch.observations, actions).amin(0)
        errors = actions - batch.actions
        promised_gain = (self._whole_mean(values) - self._mean_return).abs()
        unit = self.value_unit + self._doubt * promised_gain
        losses = self.settings.imitation_coef * self._distances(errors) - values / unit
        return losses, {"loss": self._whole_mean((errors / self._span.radius).square().sum(1))}


class IQL(_Valuing):
    """Implicit Q-learning (Kostrikov et al., 2022). It values logged actions only, and imitates the better ones."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = ActionValues(team, network).to(self.device)
        self.baseline = Baseline(team, network).to(self.device)
        self.target = self._target_of(self.critic)
        self.critic_optimiser = self._optimiser(
            [*self.critic.parameters(), *self.baseline.parameters()]
        )
        self.actor_optimiser = self._optimiser(self.actor.parameters())

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Its baseline starts anew, and would drag an old critic along."""
        return super().inherit(actor, {})

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        batch = self._batch(rows)
        settings = self.settings
        with torch.no_grad():
            logged_values = self.target(batch.observations, batch.actions).amin(0)
            targets = batch.rewards + batch.discounts * self.baseline(batch.next_observations)
        advantages = (logged_values - self.baseline(batch.observations)) / self.value_unit
        expectile_losses = (
            torch.where(advantages > 0, settings.expectile, 1 - settings.expectile)
            * advantages.square()
        )
        value_loss = self._value_loss(self.critic(batch.observations, batch.actions), targets)
        norm = self.critic_optimiser.minimise(value_loss + self._mean(expectile_losses), turn.lr)
        self._move_targets()

        standardised = advantages.detach() / self._whole_mean(advantages.square()).sqrt().clamp(
            min=1e-12
        )
        weights = (settings.advantage_coef * standardised).exp().clamp(max=HEAVIEST_ACTION)
        losses = self._imitation_losses(self.actor, batch)
        norm = math.hypot(
            norm, self.actor_optimiser.minimise(self._mean(weights * losses), turn.lr)
        )
        return {
            "grad_norm": norm,
            "loss": self._whole_mean(losses),
            **self._value_figures(targets, value_loss),
        }
