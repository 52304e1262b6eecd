"""Trains the world model on real steps, and the actor and the critic on real and imagined ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Result, StepMetrics, UpdateContext
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.learners.offline import Offline
from treadle.control.planning.actor import PlanningActor
from treadle.control.planning.dead_time import TELLING_SHARE, share_explained_by_past
from treadle.control.planning.world_model import VALUE_SCALE, Outcome
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.errors import UserError
from treadle.native.recording import Recorded
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

MODEL_LR_FACTOR = 2.0
IMAGINED_NOISE_STD = 0.5  # on actions from -1 to 1
TARGET_NOISE_STD = 0.1
RESTART_THRESHOLD = 0.84  # normal noise is above it one time in five
OUTPUT_PENALTY = 1e-3  # keeps the actor's tanh where it has a gradient
MEASURED_BATCHES = 16  # that show the usual change of a state, and any dead time


class _Steps(NamedTuple):
    """Steps between the model's states. Each tensor is [batch, ...]."""

    states: torch.Tensor
    actions: torch.Tensor  # a choice is one-hot
    next_states: torch.Tensor
    rewards: torch.Tensor  # in units of a usual reward
    discounts: torch.Tensor


class MPC(OffPolicy):
    """Learns all that a `PlanningActor` needs.

    The critic sees as many imagined steps as real ones, so it also learns about actions and states
    that nobody has tried (Janner et al., 2019).
    """

    actor: PlanningActor
    standardises_first = True
    _log_has_rewards = False
    first_rewarded_row: torch.Tensor  # of the replay buffer. It follows a log without rewards
    # Where each of the imagined episodes stands, [this rank's batch, state width], and whether it
    # goes on, [this rank's batch, 1]. They take one step in each gradient step.
    imagined_states: torch.Tensor
    imagined_goes_on: torch.Tensor

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        actor = self.actor
        self.target = self.target_networks.add(actor.critic)
        model_parameters = [*actor.encoder.parameters(), *actor.model.parameters()]
        self.model_optimiser = self.new_optimiser(model_parameters)
        self.critic_optimiser = self.new_optimiser(actor.critic.parameters())
        self.actor_optimiser = self.new_optimiser(actor.body.parameters())

        batch = len(self.rank_share(torch.arange(settings.minibatch_size)))
        temporaries = {
            "first_rewarded_row": torch.zeros(()),
            "imagined_states": torch.zeros(batch, actor.encoder.width),
            "imagined_goes_on": torch.zeros(batch, 1),
        }
        for name, tensor in temporaries.items():
            self.register_buffer(name, tensor.to(self.device), persistent=False)

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> PlanningActor:
        """Return an actor that plans."""
        if team.masked:
            raise UserError(
                f"{network.algorithm} cannot foresee which actions a mask will allow. "
                "Use dqn or ppo."
            )
        return PlanningActor(team, network)

    def recorded(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Return a quicker form of a function. The actor's memory plays no part in learning."""
        is_dense = not (self.actor.encoder.is_custom or self.team.has_images)
        if self.ranks.size == 1 and self.device.type == "cpu" and is_dense:
            return Recorded(function)
        return function

    def load_log(self, log: Fragment) -> None:
        """Store the log. If it has no rewards, only the dynamics learn from it."""
        super().load_log(log)
        self._log_has_rewards = bool(log.rewards.any())
        if not self._log_has_rewards:
            self.first_rewarded_row.fill_(len(self.replay.logged))

    @property
    def _has_rewards(self) -> bool:
        return len(self.replay.latest) > 0 or self._log_has_rewards

    def after_warm_start(self, has_critic: bool) -> None:
        """Skip the random actions of the start, unless the model has only learned the dynamics."""
        if self.actor.knows_rewards:
            super().after_warm_start(has_critic)

    def set_exploration(self, env_steps: int) -> None:
        """Have workers add noise to the planned actions, or make some choices at random."""
        head = self.actor.head
        if self.actor.is_discrete:
            head.randomness.fill_(self.settings.exploration)
            return
        super().set_exploration(env_steps)
        head.get_buffer("deviation").fill_(self.settings.exploration)

    def take_gradient_steps(self, count: int, context: UpdateContext) -> Metrics:
        """Bring the model's units up to date, and take that many gradient steps."""
        if count:
            rows = self.sample_rows(MEASURED_BATCHES, context.generator).unique()
            self._look_for_dead_time(rows)
            self._measure_units(rows)
            self.actor.discount.fill_(self.settings.gamma)
            self.actor.knows_rewards.fill_(self._has_rewards)
            # Imagined episodes start anew, so that a checkpoint need not hold them.
            self.imagined_goes_on.zero_()
        metrics = super().take_gradient_steps(count, context)
        return metrics | {"uses_lags": int(self.actor.encoder.uses_past)}

    @torch.no_grad()
    def _look_for_dead_time(self, rows: torch.Tensor) -> None:
        """Put the last actions into the states for good, once these rows show that they matter."""
        encoder = self.actor.encoder
        if encoder.uses_past or not encoder.layout.lags:
            return
        steps = self._real_steps(rows)
        seen = steps.states[:, : encoder.layout.seen]
        share = share_explained_by_past(
            present=torch.cat([seen, steps.actions], 1),
            past_actions=encoder.past_actions(self.load_batch(rows).observations),
            changes=steps.next_states[:, : encoder.layout.seen] - seen,
        )
        encoder.uses_past.fill_(share > TELLING_SHARE)

    @torch.no_grad()
    def _measure_units(self, rows: torch.Tensor) -> None:
        model = self.actor.model
        steps = self._real_steps(rows)
        model.measure_changes(steps.states, steps.next_states)
        rings = (self.replay.logged, self.replay.latest)
        rewards = torch.cat([self.replay.table.rewards[ring.filled] for ring in rings])
        rewards = rewards[rewards != 0] / self.measure_value_unit()
        if len(rewards):
            model.reward_spread.copy_(rewards.square().mean().sqrt())

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train the model, then the critic, and then the actor."""
        real = self._real_steps(rows)
        has_reward = rows.to(self.device).float() >= self.first_rewarded_row
        model_metrics = self._train_model(rows, real, has_reward, lr)

        with torch.no_grad():
            steps = self._with_imagined_steps(real, has_reward, generator)
            targets = self._targets(steps, generator)
        q = self.actor.critic(steps.states, steps.actions)
        critic_loss = self.batch_mean(((q - targets) / VALUE_SCALE).square()) / 2
        critic_norm = self.critic_optimiser.minimise(critic_loss, lr)
        self.target_networks.soft_update()

        actor_loss = self.batch_mean(self._actor_losses(steps.states))
        actor_norm = self.actor_optimiser.minimise(actor_loss, lr)
        return {
            **model_metrics,
            **self.critic_metrics(targets * self.value_unit, critic_loss),
            "grad_norm": model_metrics["grad_norm"].hypot(critic_norm).hypot(actor_norm),
        }

    def _real_steps(self, rows: torch.Tensor) -> _Steps:
        batch = self.load_batch(rows)
        actions = batch.actions
        if self.actor.is_discrete:
            actions = (actions == torch.arange(self.actor.head.size, device=self.device)).float()
        return _Steps(
            states=self.actor.encoder.forward(batch.observations),
            actions=actions,
            next_states=self.actor.encoder.forward(batch.next_observations),
            rewards=batch.rewards / self.value_unit,
            discounts=batch.discounts,
        )

    def _train_model(
        self, rows: torch.Tensor, real: _Steps, has_reward: torch.Tensor, lr: torch.Tensor
    ) -> StepMetrics:
        outcome = Outcome(real.rewards, goes_on=(real.discounts > 0).float())
        # A table need not say what a termination led to, and then repeats the observation before.
        is_own_step = rows.to(self.device).float() >= len(self.replay.logged)
        is_next_known = outcome.goes_on.masked_fill(is_own_step, 1) > 0
        errors = self.actor.model.errors(
            real.states, real.actions, real.next_states, outcome, is_next_known
        )
        losses = errors.states + has_reward * (errors.rewards + errors.terminations)
        norm = self.model_optimiser.minimise(self.batch_mean(losses), MODEL_LR_FACTOR * lr)
        return {
            "grad_norm": norm,
            "model_loss": self.global_mean(errors.states),
            "reward_loss": self.global_mean(has_reward * errors.rewards),
        }

    def _with_imagined_steps(
        self, real: _Steps, has_reward: torch.Tensor, generator: torch.Generator
    ) -> _Steps:
        """Return the steps with half of them, and all that have no reward, replaced by imagined."""
        actor = self.actor
        # An imagined episode starts from a real state, and is short, since errors add up.
        is_cut = self.normal_noise(self.imagined_goes_on, generator) > RESTART_THRESHOLD
        goes_on = self.imagined_goes_on.masked_fill(is_cut, 0) > 0
        states = torch.where(goes_on, self.imagined_states, real.states)
        noise = IMAGINED_NOISE_STD * self.normal_noise(real.actions, generator)
        actions = actor.model_inputs((actor.propose(states) + noise).clamp(-1, 1))
        next_states = actor.model.next_states(states, actions)
        outcome = actor.model.outcome(states, actions, next_states)
        self.imagined_states.copy_(next_states)
        self.imagined_goes_on.copy_(outcome.goes_on[:, None])

        discounts = actor.discount * outcome.goes_on
        imagined = _Steps(states, actions, next_states, outcome.rewards, discounts)
        is_real = has_reward.logical_and(self.normal_noise(real.rewards, generator) > 0)
        mixed = []
        for real_values, imagined_values in zip(real, imagined, strict=True):
            condition = is_real if real_values.ndim == 1 else is_real[:, None]
            mixed.append(torch.where(condition, real_values, imagined_values))
        return _Steps(*mixed)

    def _targets(self, steps: _Steps, generator: torch.Generator) -> torch.Tensor:
        """Return reward + discount * min Q_target(s', a'), [batch]."""
        noise = TARGET_NOISE_STD * self.normal_noise(steps.actions, generator)
        actions = (self.actor.propose(steps.next_states) + noise).clamp(-1, 1)
        next_q = self.target(steps.next_states, self.actor.model_inputs(actions)).amin(0)
        return steps.rewards + steps.discounts * next_q

    def _actor_losses(self, states: torch.Tensor) -> torch.Tensor:
        """Return losses, [batch], that lead the actor to the actions that the critic prefers."""
        critic = self.actor.critic
        outputs = self.actor.body.forward(states)
        if not self.actor.is_discrete:
            penalty = OUTPUT_PENALTY * outputs.square().mean(1)
            return penalty - critic(states, outputs.tanh()).mean(0)

        with torch.no_grad():
            choices = torch.eye(outputs.shape[1], device=self.device)
            values = [critic(states, choice.expand_as(outputs)).mean(0) for choice in choices]
            best = self.actor.model_inputs(torch.stack(values, 1))
        return -(best * outputs.log_softmax(1)).sum(1)


class ModelPretraining(MPC, Offline):
    """Trains the same networks on a log alone, for `mpc` to start from."""

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train all the networks, or the dynamics alone if the log has no rewards."""
        if self._has_rewards:
            metrics = super().gradient_step(rows, turn, lr, generator)
        else:
            no_rewards = torch.zeros(len(rows), dtype=torch.bool, device=self.device)
            metrics = self._train_model(rows, self._real_steps(rows), no_rewards, lr)
        return metrics | {"loss": metrics["model_loss"]}
