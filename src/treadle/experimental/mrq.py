"""MR.Q (Fujimoto et al., 2025): TD3 on features that are trained to predict what follows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import one_hot, smooth_l1_loss

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Result, StepMetrics
from treadle.control.learners.off_policy import OffPolicy, Turn
from treadle.control.learners.replay import Transitions
from treadle.control.networks.actor import Actor
from treadle.control.networks.heads import MASKED_LOGIT, Deterministic
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import NormalisedMLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK, Team
from treadle.experimental.mrq_networks import (
    GumbelSoftmax,
    ModelCritic,
    Prediction,
    StateEncoder,
    gumbel_softmax,
)
from treadle.runtime.system.ranks import Ranks

MODEL_HORIZON = 5  # steps
MODEL_LR_SHARE = 1 / 3
REWARD_WEIGHT = 0.1
TERMINATION_WEIGHT = 0.1
TARGET_NOISE_STD = 0.2
MAX_TARGET_NOISE = 0.3
PRIORITY_EXPONENT = 0.4
OUTPUT_PENALTY = 1e-5
MAX_SHIFT = 4  # pixels


class _Sequences(NamedTuple):
    """Consecutive transitions of the replay buffer. Each tensor is [length, batch]."""

    rows: torch.Tensor  # the last is repeated where an episode or its rollout ends
    valid: torch.Tensor  # false for those repeats
    rewards: torch.Tensor
    discounts: torch.Tensor


class MRQ(OffPolicy):
    """Alternates between training a world model, and an actor and a critic on its features."""

    # The gradient steps with the same targets and features. In between, the model takes as many.
    period = 250

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        assert network.hidden
        self._is_discrete = team.actions.kind == "choice"
        # A choice's shares span 0 to 1, which is half of what continuous actions span.
        self._noise_scale = 0.5 if self._is_discrete else 1
        self.critic = ModelCritic(self.actor.head.size, network.hidden).to(self.device)
        self.target = self.target_networks.add(self.critic)
        self.target_actor = self.target_networks.add(self.actor)
        model_parameters = [*self.actor.encoder.parameters(), *self.critic.model.parameters()]
        self.model_optimiser = self.new_optimiser(model_parameters)
        self.critic_optimiser = self.new_optimiser(self.critic.values.parameters())
        self.actor_optimiser = self.new_optimiser(self.actor.body.parameters())

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return an actor whose encoder gives the world model's states."""
        encoder = StateEncoder(team.observations, network)
        head_class = GumbelSoftmax if team.actions.kind == "choice" else Deterministic
        return Actor(encoder, head_class(team.actions), network, build_body=NormalisedMLP)

    def recorded(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Leave the step as it is, because priorities make it depend on its tensors' values."""
        return function

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Train the critic and the actor, and before that the model if a period begins."""
        metrics: StepMetrics = {}
        if turn.is_first:
            metrics["model_loss"] = torch.tensor(self._begin_period(lr, generator))
        batch = self.load_batch(rows)
        critic = self.critic

        # Both critics move towards the n-step target, on features that stay as they are.
        with torch.no_grad():
            targets = self._targets(rows, generator) / critic.scale
            states = self._encode(self.actor, batch.observations, generator)
            features = critic.model(states, self._model_inputs(batch.actions))
        q = critic(features)
        critic_losses = smooth_l1_loss(q, targets.expand(2, -1), reduction="none")
        critic_loss = self.batch_mean(critic_losses) / 2
        critic_norm = self.critic_optimiser.minimise(critic_loss, lr)
        self._update_priorities(rows, errors=(q.detach() - targets).abs().amax(0))

        # The actor climbs the mean of the two values, and pays a little for large outputs.
        outputs = self.actor.body.forward(states)
        params = self.actor.head.forward(outputs, batch.observations.get(MASK))
        actions = self._differentiable_actions(params, generator)
        penalties = OUTPUT_PENALTY * outputs.square().mean(1)
        actor_q = critic(critic.model(states, actions)).mean(0)
        actor_norm = self.actor_optimiser.minimise(self.batch_mean(penalties - actor_q), lr)
        return {
            "grad_norm": torch.hypot(critic_norm, actor_norm),
            **metrics,
            **self.critic_metrics(targets * critic.scale, critic_loss),
        }

    def _targets(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Return n-step targets in the rewards' units, [batch]."""
        sequences = self._sequences(rows, self.settings.n_step)
        observations = self._gather(self.replay.table.next_observations, sequences.rows[-1])
        states = self._encode(self.target_actor, observations, generator)
        params = self.target_actor.params_from_features(states, observations)

        actions = self._differentiable_actions(params, generator)
        noise = TARGET_NOISE_STD * self.normal_noise(actions, generator)
        actions = actions + self._noise_scale * noise.clamp(-MAX_TARGET_NOISE, MAX_TARGET_NOISE)
        if self._is_discrete:
            is_masked = params[:, 0] <= MASKED_LOGIT
            choices = actions.masked_fill(is_masked, -1).argmax(1, keepdim=True)
            actions = self._model_inputs(choices)

        features = self.target.model(states, actions.clamp(-1, 1))
        returns = self.target(features).amin(0) * self.target.scale
        for step in reversed(range(len(sequences.rows))):
            earlier_returns = sequences.rewards[step] + sequences.discounts[step] * returns
            returns = torch.where(sequences.valid[step], earlier_returns, returns)
        return returns

    def _begin_period(self, lr: torch.Tensor, generator: torch.Generator) -> float:
        """Renew the targets and the values' unit, train the model, and return its mean loss."""
        self.target_networks.hard_update()
        rings = (self.replay.logged, self.replay.latest)
        rewards = torch.cat([self.replay.table.rewards[ring.filled] for ring in rings])
        reward_size = rewards.abs().mean().item()
        self.critic.scale.fill_(1 if reward_size == 0 else reward_size)

        total_loss = 0.0
        for rows in self.sample_rows(self.period, generator):
            total_loss += self._model_step(self.rank_share(rows), lr, generator)
        return total_loss / self.period

    def _model_step(
        self, rows: torch.Tensor, lr: torch.Tensor, generator: torch.Generator
    ) -> float:
        """Train the encoder and the model to predict the next few steps, and return the loss."""
        table = self.replay.table
        model = self.critic.model
        sequences = self._sequences(rows, MODEL_HORIZON)
        with torch.no_grad():
            observations = self._gather(table.next_observations, sequences.rows.flatten())
            target_states = self._encode(self.target_actor, observations, generator, MODEL_HORIZON)
            target_states = target_states.unflatten(0, sequences.rows.shape)

        # The model is unrolled from the first state, along the actions that were taken.
        states = self._encode(self.actor, self._gather(table.observations, rows), generator)
        steps = []
        for actions in table.actions[sequences.rows].to(self.device):
            prediction = model.predict(states, self._model_inputs(actions))
            steps.append(prediction)
            states = prediction.states
        predicted = Prediction(*map(torch.stack, zip(*steps, strict=True)))

        # Each of these is [MODEL_HORIZON, batch].
        rewards = sequences.rewards / self.value_unit
        terminated = (sequences.discounts == 0).float()
        reward_losses = model.reward_losses(predicted.reward_logits, rewards)
        state_losses = (predicted.states - target_states).square().mean(2)
        termination_losses = (predicted.terminations[..., 0] - terminated).square()
        losses = state_losses + REWARD_WEIGHT * reward_losses
        losses = losses + TERMINATION_WEIGHT * termination_losses

        loss = self.batch_mean(losses * sequences.valid)
        self.model_optimiser.minimise(loss, MODEL_LR_SHARE * lr)
        return loss.item() * self.ranks.size

    def to_transitions(self, fragment: Fragment) -> Transitions:
        """Return single steps, since the model predicts each."""
        return Transitions.of(fragment, self.settings.gamma, n=1)

    def _sequences(self, first_rows: torch.Tensor, length: int) -> _Sequences:
        steps = [first_rows]
        for _ in range(length - 1):
            steps.append(steps[-1] + self.replay.next_offsets[steps[-1]])
        rows = torch.stack(steps)
        valid = torch.ones_like(rows, dtype=torch.bool)
        valid[1:] = rows[1:] != rows[:-1]
        return _Sequences(
            rows=rows,
            valid=valid.to(self.device),
            rewards=self.replay.table.rewards[rows].to(self.device),
            discounts=self.replay.table.discounts[rows].to(self.device),
        )

    def _gather(self, observations: Tensors, rows: torch.Tensor) -> Tensors:
        return {key: values[rows].to(self.device) for key, values in observations.items()}

    def _encode(
        self, actor: Actor, observations: Tensors, generator: torch.Generator, length: int = 1
    ) -> torch.Tensor:
        """Return states, [length * batch, width], with large images shifted at random."""
        assert isinstance(actor.encoder, StateEncoder)
        if not actor.encoder.large_images:
            return actor.encoder.forward(observations)
        shape = (self.settings.minibatch_size, length, 2)
        shifts = self.random_integers(2 * MAX_SHIFT + 1, shape, generator) - MAX_SHIFT
        shifts = self.rank_share(shifts).transpose(0, 1).flatten(0, 1)
        return actor.encoder.forward(observations, shifts.to(self.device))

    def _model_inputs(self, actions: torch.Tensor) -> torch.Tensor:
        if self._is_discrete:
            return one_hot(actions[:, 0], self.actor.head.size).float()
        return actions

    def _differentiable_actions(
        self, params: torch.Tensor, generator: torch.Generator
    ) -> torch.Tensor:
        """Return the actor's actions, as inputs of the model that have a gradient."""
        if not self._is_discrete:
            return params.tanh()
        logits = params[:, 0]
        # Gumbel noise is -log(-log(u)) for a uniform u, which is the normal noise's quantile.
        log_uniform = torch.special.log_ndtr(self.normal_noise(logits, generator))
        gumbel_noise = -(-log_uniform).clamp(min=1e-20).log()
        return gumbel_softmax(logits, gumbel_noise)

    def sample_latest_rows(
        self, shape: tuple[int, int], generator: torch.Generator
    ) -> torch.Tensor:
        """Draw rows by their priority (Fujimoto et al., 2020) at the start of the training step."""
        ring = self.replay.latest
        cumulative = self.replay.priorities[ring.filled].cumsum(0, dtype=torch.float64)
        uniform = torch.rand(shape, generator=generator, device=self.device, dtype=torch.float64)
        return ring.start + torch.searchsorted(cumulative, uniform.cpu() * cumulative[-1])

    def _update_priorities(self, rows: torch.Tensor, errors: torch.Tensor) -> None:
        """Set the priorities of the whole minibatch, so that every rank's buffer stays the same."""
        pairs = errors.new_zeros(self.settings.minibatch_size, 2, dtype=torch.float64)
        self.rank_share(pairs).copy_(torch.stack([rows.to(pairs), errors.to(pairs)], 1))
        all_rows, all_errors = self.ranks.all_reduce_sum(pairs).cpu().T
        all_errors = all_errors.nan_to_num(nan=1, posinf=1)
        priorities = all_errors.clamp(min=1).pow(PRIORITY_EXPONENT).float()
        self.replay.priorities[all_rows.long()] = priorities
        self.replay.top_priority.clamp_(min=priorities.max())

    def set_exploration(self, env_steps: int) -> None:
        """Have workers add noise to the actor's actions."""
        super().set_exploration(env_steps)
        noise_std = self._noise_scale * self.settings.exploration
        self.actor.head.get_buffer("deviation").fill_(noise_std)
