"""The update that PPO and IMPALA share: an actor and a critic learn from a rollout, and forget it.

A subclass supplies two formulas, `estimate_advantages` and `policy_losses`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch

from treadle.algorithms.losses import ratio
from treadle.algorithms.returns import discounted_sums
from treadle.control.fragments import Fragment, flatten_steps
from treadle.control.learners.algorithm import Algorithm, StepMetrics, UpdateContext
from treadle.control.learners.optimiser import FlatAdam
from treadle.control.networks.actor import Actor
from treadle.control.networks.critics import ValueHead
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import Categorical, Gaussian
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team, select
from treadle.native.recording import Recorded
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

MAX_NUMBERS_PER_PASS = 2**24  # of observations, when a whole rollout is evaluated


class RolloutStats(NamedTuple):
    """A rollout under the learner's weights from before the update. Each is [steps, slots]."""

    rewards: torch.Tensor  # normalised
    values: torch.Tensor
    next_values: torch.Tensor  # of what each step led to, and 0 after termination
    logprobs: torch.Tensor
    entropies: torch.Tensor
    # The learner's probabilities over the worker's. They differ from 1 if the rollout is stale.
    importance_ratios: torch.Tensor


class _Past(NamedTuple):
    """What a recurrent actor needs in order to go through some slots' rollouts again."""

    memory: torch.Tensor  # [slots, memory_size]: the worker's at the start
    goes_on: torch.Tensor  # [steps * slots]


class _Minibatch(NamedTuple):
    """This rank's share of a minibatch."""

    rows: torch.Tensor  # of the flattened fragment
    weights: torch.Tensor  # of the rows' losses. They add up to 1 over all ranks
    slots: torch.Tensor | None  # whose whole rollouts those rows are, if the actor is recurrent


class _Outputs(NamedTuple):
    """What the networks say about some slots' rollouts. Each is [steps, slots, ...]."""

    values: torch.Tensor
    logprobs: torch.Tensor
    entropies: torch.Tensor
    memories: torch.Tensor  # after each step


class OnPolicy(Algorithm):
    """An actor-critic that takes gradient steps on the latest rollout only."""

    # The running statistics by which rewards are normalised.
    mean_square_return: torch.Tensor
    returns_seen: torch.Tensor
    policy_loss_metric: str | None = None  # the name under which that loss is reported, if it is

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = ValueHead(team, network, self.actor.feature_width).to(self.device)
        self.optimiser = FlatAdam(self.parameters(), settings.max_grad_norm, ranks, eps=1e-5)
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        self.register_buffer("mean_square_return", torch.ones_like(zero))
        self.register_buffer("returns_seen", zero)
        self._gradient_step = self.recorded(self.gradient_step)
        self._network_outputs = self.recorded(self._outputs)

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return a stochastic actor whose outputs start near 0, so that it tries every action."""
        encoder = Encoder(team.observations, network, network.encoder)
        head_class = Categorical if team.actions.kind == "choice" else Gaussian
        build_body = partial(MLP, tanh=True, last_gain=0.01)
        return Actor(encoder, head_class(team.actions), network, build_body)

    def estimate_advantages(
        self, fragment: Fragment, old: RolloutStats
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the advantages and the critic's targets, each [steps, slots]."""
        raise NotImplementedError

    def policy_losses(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """Return the actor's loss for each row of a minibatch, [batch]."""
        raise NotImplementedError

    def training_inputs(self, fragment: Fragment) -> Tensors:
        """Return the observations that `gradient_step` gets rows of."""
        return flatten_steps(fragment.observations)

    def regularised(
        self, losses: torch.Tensor, params: torch.Tensor, observations: Tensors
    ) -> torch.Tensor:
        """Return the losses, [batch], less the bonus for entropy."""
        if not self.settings.entropy_coef:
            return losses
        return losses.sub(self.actor.head.entropy(params), alpha=self.settings.entropy_coef)

    def trained_actions(self, fragment: Fragment) -> torch.Tensor:
        """Return the actions whose log-probabilities `policy_losses` gets."""
        return fragment.actions

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Estimate the rollout's advantages, and take a gradient step on each minibatch."""
        with torch.no_grad():
            old = self._evaluate_rollout(fragment)
            advantages, returns = self.estimate_advantages(fragment, old)
            # What followed a person's action says nothing about the policy's own choice.
            advantages = advantages.masked_fill(fragment.overridden, 0)

        # Flatten [steps, slots] to rows. The targets are stacked so that one gather takes them all.
        all_observations = self.training_inputs(fragment)
        all_actions = self.trained_actions(fragment).flatten(0, 1)
        all_targets = torch.stack([old.logprobs, advantages, returns], dim=2).flatten(0, 1)
        lr = torch.tensor(context.lr, device=self.device)

        history = defaultdict(list)
        for rows, weights, slots in self._minibatches(fragment.valid, context.generator):
            metrics = self._gradient_step(
                {key: values.index_select(0, rows) for key, values in all_observations.items()},
                self._past(fragment, slots),
                all_actions.index_select(0, rows),
                all_targets.index_select(0, rows),
                weights,
                lr,
            )
            for name, value in metrics.items():
                history[name].append(value.item())
        means = {name: fmean(values) for name, values in history.items()}
        return means | _rollout_metrics(fragment, old, returns)

    def gradient_step(
        self,
        observations: Tensors,
        past: _Past | None,
        actions: torch.Tensor,
        targets: torch.Tensor,  # [batch, 3]
        weights: torch.Tensor,  # [batch]
        lr: torch.Tensor,
    ) -> StepMetrics:
        """Take a gradient step on this rank's share of a minibatch. It may be `recorded`."""
        settings = self.settings
        head = self.actor.head
        old_logprobs, advantages, returns = targets.unbind(1)

        # The actor's loss, [batch].
        features, _ = self._features(observations, past)
        params = self.actor.params_from_features(features, observations)
        logprobs = head.log_prob(params, actions)
        policy_losses = self.policy_losses(logprobs, old_logprobs, advantages)

        # The critic's loss, [batch].
        values = self.critic(features, observations)
        value_losses = (values - returns).square()

        # loss = policy loss + value_coef * value loss - entropy_coef * entropy
        losses = policy_losses.add(value_losses, alpha=settings.value_coef)
        losses = self.regularised(losses, params, observations)
        metrics = {"grad_norm": self.optimiser.minimise((losses * weights).sum(), lr)}
        if self.policy_loss_metric:
            mean_loss = (policy_losses.detach() * weights).sum()
            metrics[self.policy_loss_metric] = self.ranks.all_reduce_sum(mean_loss)
        return metrics

    def _minibatches(self, valid: torch.Tensor, generator: torch.Generator) -> Iterator[_Minibatch]:
        """Yield shuffled minibatches for every epoch. A recurrent actor's hold whole rollouts."""
        row_numbers = torch.arange(valid.numel(), device=self.device).view(valid.shape)
        if self.actor.memory_size:
            units = valid.any(0).nonzero()[:, 0]
        else:
            units = row_numbers[valid]
        # An algorithm without these two settings takes one step on the whole rollout.
        size = self.settings.minibatch_size or valid.numel()
        epochs = self.settings.update_epochs or 1
        full_count = math.ceil(valid.numel() / size)
        full_size = math.ceil(valid.numel() / full_count)  # if every row were valid
        count = min(len(units), full_count)

        for _ in range(epochs):
            order = torch.randperm(len(units), generator=generator, device=self.device)
            for part in units[order].tensor_split(count):
                share = self.rank_share(part)
                if self.actor.memory_size:
                    rows = row_numbers[:, share].flatten()
                    weights = valid[:, share].flatten() / valid[:, part].sum()
                    yield _Minibatch(rows, weights, slots=share)
                else:
                    yield self._padded(share, full_size, weight=1 / len(part))

    def _padded(self, rows: torch.Tensor, size: int, weight: float) -> _Minibatch:
        """Return a minibatch of these rows. A recorded step gets one size, by rows of no weight."""
        weights = torch.full(rows.shape, weight, device=self.device)
        padding = size - len(rows)
        if padding and isinstance(self._gradient_step, Recorded):
            rows = torch.cat([rows, rows[:1].expand(padding)])
            weights = torch.cat([weights, weights.new_zeros(padding)])
        return _Minibatch(rows, weights, slots=None)

    def _past(self, fragment: Fragment, slots: torch.Tensor | slice | None) -> _Past | None:
        if not self.actor.memory_size:
            return None
        return _Past(fragment.memory[0, slots], fragment.goes_on[:, slots].flatten())

    def _features(
        self, observations: Tensors, past: _Past | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return features, and the memory after each observation."""
        if past is None:
            features = self.actor.encoder.forward(observations)
            return features, features.new_zeros(len(features), 0)
        return self.actor.features(observations, past.memory, past.goes_on)

    def _evaluate_rollout(self, fragment: Fragment) -> RolloutStats:
        """Pass the whole rollout through the networks, a few slots at a time to bound memory."""
        _, slot_count = fragment.valid.shape
        numbers_per_slot = sum(values[:, 0].numel() for values in fragment.observations.values())
        slots_per_pass = max(1, MAX_NUMBERS_PER_PASS // numbers_per_slot)
        passes = [
            self._evaluate_slots(fragment, slice(first, first + slots_per_pass))
            for first in range(0, slot_count, slots_per_pass)
        ]
        outputs = _Outputs(*(torch.cat(parts, 1) for parts in zip(*passes, strict=True)))
        return RolloutStats(
            rewards=self._normalised_rewards(fragment),
            values=outputs.values,
            next_values=self._next_values(fragment, outputs),
            logprobs=outputs.logprobs,
            entropies=outputs.entropies,
            importance_ratios=ratio(outputs.logprobs - fragment.logprobs),
        )

    def _evaluate_slots(self, fragment: Fragment, slots: slice) -> _Outputs:
        steps = len(fragment.valid)
        observations = flatten_steps(select(fragment.observations, (slice(steps), slots)))
        actions = fragment.actions[:, slots].flatten(0, 1)
        outputs = self._network_outputs(observations, self._past(fragment, slots), actions)
        shape = fragment.valid[:, slots].shape
        # The next call of a recorded function overwrites its results.
        return _Outputs(*(tensor.unflatten(0, shape).clone() for tensor in outputs))

    def _outputs(
        self, observations: Tensors, past: _Past | None, actions: torch.Tensor
    ) -> _Outputs:
        features, memories = self._features(observations, past)
        params = self.actor.params_from_features(features, observations)
        return _Outputs(
            values=self.critic(features, observations),
            logprobs=self.actor.head.log_prob(params, actions),
            entropies=self.actor.head.entropy(params),
            memories=memories,
        )

    def _next_values(self, fragment: Fragment, outputs: _Outputs) -> torch.Tensor:
        """Return the value of the observation that each step led to, [steps, slots]."""
        last_values = self._values(select(fragment.observations, -1), outputs.memories[-1])
        next_values = torch.cat([outputs.values[1:], last_values[None]])
        # Where an episode ended, the next row is another episode's. So a time limit bootstraps from
        # the episode's final observation, and a terminal state is worth nothing.
        if len(fragment.ends):
            ends = tuple(fragment.ends.T)
            next_values[ends] = self._values(fragment.finals, outputs.memories[ends])
        return next_values.masked_fill(fragment.terminated, 0)

    def _values(self, observations: Tensors, memory: torch.Tensor) -> torch.Tensor:
        features, _ = self.actor.features(observations, memory)
        return self.critic(features, observations)

    def _normalised_rewards(self, fragment: Fragment) -> torch.Tensor:
        """Update the running root mean square of the returns, and divide the rewards by it."""
        if self.settings.normalise_rewards:
            discounts = self.settings.gamma * fragment.goes_on
            returns = discounted_sums(fragment.rewards, discounts)[fragment.valid]
            self.returns_seen += len(returns)
            share = len(returns) / self.returns_seen
            self.mean_square_return.lerp_(returns.double().square().mean(), share)
        scale = self.mean_square_return.sqrt().item()
        if scale == 0:
            return fragment.rewards
        return fragment.rewards / scale


def standardised(values: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    """Shift and scale values, so that the valid ones have mean 0 and standard deviation 1."""
    std, mean = torch.std_mean(values[valid], correction=0)
    return (values - mean) / (std + 1e-8)


def _rollout_metrics(fragment: Fragment, old: RolloutStats, returns: torch.Tensor) -> Metrics:
    """Return how well the critic fitted before the update, and how far the worker's policy was."""
    valid = fragment.valid
    errors = (returns - old.values)[valid]
    metrics: Metrics = {
        "entropy": old.entropies[valid].mean().item(),
        "value_loss": errors.square().mean().item(),
        "explained_variance": None,
        "logprob_gap": None,
    }
    return_variance = returns[valid].var(correction=0).item()
    if return_variance:
        metrics["explained_variance"] = 1 - errors.var(correction=0).item() / return_variance

    # With the same weights a difference is a fault. With older ones it measures the staleness.
    differences = (old.logprobs - fragment.logprobs).abs()
    fresh = differences[valid & fragment.is_fresh]
    if len(fresh):
        metrics["logprob_gap"] = fresh.mean().item()
    stale = differences[valid & ~fragment.is_fresh]
    if len(stale):
        metrics["logprob_drift"] = stale.mean().item()
    return metrics
