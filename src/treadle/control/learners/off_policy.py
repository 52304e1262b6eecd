"""The update that SAC, TD3 and DQN share: store a rollout, and learn from replayed minibatches.

A subclass supplies `gradient_step`.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, StepMetrics, UpdateContext
from treadle.control.learners.guide_schedule import GuideSchedule
from treadle.control.learners.optimiser import FlatAdam
from treadle.control.learners.replay import ReplayBuffer, Transitions, successors
from treadle.control.learners.reward_scale import RewardScale
from treadle.control.networks.actor import Actor
from treadle.control.networks.critics import TwinQ
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import Categorical, Deterministic
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

Network = TypeVar("Network", bound=nn.Module)

CRITIC_WARMUP_UPDATES = 1000  # of a new critic, before an inherited actor follows it


class Turn(NamedTuple):
    """Where a gradient step stands in its algorithm's `period`."""

    is_first: bool
    is_last: bool
    trains_actor: bool  # it is the last, and any new critic has warmed up


class TargetNetworks:
    """Slowly moving copies of networks, which keep the critic's targets steady."""

    def __init__(self, tau: float) -> None:
        self._move_towards = get_ema_multi_avg_fn(decay=1 - tau)
        self._pairs: list[tuple[nn.Module, nn.Module]] = []
        # Listing the parameters anew at every update would be too slow.
        self._target_parameters: list[torch.Tensor] = []
        self._online_parameters: list[torch.Tensor] = []

    def add(self, network: Network) -> Network:
        """Return a frozen copy of the network, which follows it from here on."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._pairs.append((target, network))
        self._target_parameters.extend(target.parameters())
        self._online_parameters.extend(network.parameters())
        return target

    def soft_update(self) -> None:
        """Move each copy a little: target = (1 - tau) * target + tau * online."""
        self._move_towards(self._target_parameters, self._online_parameters, None)

    def hard_update(self) -> None:
        """Make each copy equal to its network."""
        for target, network in self._pairs:
            target.load_state_dict(network.state_dict())


class OffPolicy(Algorithm):
    """An algorithm that learns from a replay buffer."""

    updates: torch.Tensor  # the run's gradient steps so far
    actor_starts: torch.Tensor  # the first gradient step that may train the actor
    value_unit: torch.Tensor  # the amount of reward that counts as 1 in the losses
    period = 1  # in gradient steps. What is not done in every step is done once in a period

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.replay = ReplayBuffer(team, settings.replay_size or 0)
        self.target_networks = TargetNetworks(settings.tau or 0)
        self.handover = GuideSchedule()
        self.reward_size = RewardScale() if settings.normalise_rewards else None
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("actor_starts", torch.tensor(0))
        self.register_buffer("value_unit", torch.ones((), device=self.device), persistent=False)
        self._gradient_step = self.recorded(self.gradient_step)

    @classmethod
    def build_actor(cls, team: Team, network: NetworkSettings) -> Actor:
        """Return an actor that is deterministic, unless its actions are choices."""
        encoder = Encoder(team.observations, network, network.encoder)
        head_class = Categorical if team.actions.kind == "choice" else Deterministic
        return Actor(encoder, head_class(team.actions), network)

    def gradient_step(
        self, rows: torch.Tensor, turn: Turn, lr: torch.Tensor, generator: torch.Generator
    ) -> StepMetrics:
        """Take a gradient step on this rank's rows of the replay buffer. It may be `recorded`."""
        raise NotImplementedError

    def set_exploration(self, env_steps: int) -> None:
        """Say how workers are to explore, once the random actions of the start are over."""
        self.actor.head.randomness.zero_()

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Store a rollout, and take `update_ratio` gradient steps for each environment step."""
        self.store(fragment)
        due = self._updates_due(context.env_steps) - self._updates_due(context.env_steps_before)
        metrics = self.take_gradient_steps(due, context)
        if context.env_steps >= self.settings.learning_starts:
            self.set_exploration(context.env_steps)

        metrics["replay_held"] = len(self.replay.latest)
        if self.replay.demonstrations:
            metrics["demonstrations"] = self.replay.demonstrations
        return metrics

    def _updates_due(self, env_steps: int) -> int:
        return int(max(0, env_steps - self.settings.learning_starts) * self.settings.update_ratio)

    def take_gradient_steps(self, count: int, context: UpdateContext) -> Metrics:
        """Take that many gradient steps, or as many as there is time for, and return the means."""
        self.value_unit.fill_(self.measure_value_unit())
        lr = torch.tensor(context.lr, device=self.device)
        history = defaultdict(list)
        for rows in self.sample_rows(count, context.generator):
            metrics = self._gradient_step(
                self.rank_share(rows), self._turn(), lr, context.generator
            )
            self.updates += 1
            for name, value in metrics.items():
                history[name].append(value.item())
            if time.monotonic() > context.deadline:
                break
        means = {name: fmean(values) for name, values in history.items()}
        return {"grad_norm": 0.0, **means, "updates": int(self.updates)}

    def _turn(self) -> Turn:
        number = int(self.updates)
        is_last = (number + 1) % self.period == 0
        trains_actor = is_last and number >= int(self.actor_starts)
        return Turn(is_first=number % self.period == 0, is_last=is_last, trains_actor=trains_actor)

    # Filling the replay buffer, and sampling from it.

    def to_transitions(self, fragment: Fragment) -> Transitions:
        """Return the transitions to store for a fragment."""
        return Transitions.of(fragment, gamma=self.settings.gamma or 0, n=self.settings.n_step or 1)

    def load_log(self, log: Fragment) -> None:
        """Start with a replay buffer that holds the log."""
        self.replay = ReplayBuffer(self.team, self.replay.latest.capacity, log_size=len(log.valid))
        self.replay.add(self.replay.logged, self.to_transitions(log), successors(log))
        if self.reward_size:
            self.reward_size.observe(log.rewards)

    def store(self, fragment: Fragment) -> None:
        """Put a rollout into the replay buffer."""
        transitions = self.to_transitions(fragment)
        self.replay.add(self.replay.latest, transitions, successors(fragment))
        self._update_reward_scale(fragment.rewards[fragment.valid])
        corrected_rows = fragment.overridden[fragment.valid].nonzero()[:, 0]
        if len(corrected_rows):
            self.replay.add(self.replay.corrections, transitions.take(corrected_rows, self.device))

    def _update_reward_scale(self, rewards: torch.Tensor) -> None:
        if not self.reward_size:
            return
        self.reward_size.observe(rewards)
        if not self.reward_size.scales_critics:
            return
        for module in self.modules():
            if isinstance(module, TwinQ):
                module.scale.fill_(self.measure_value_unit())

    def sample_rows(self, batches: int, generator: torch.Generator) -> torch.Tensor:
        """Draw rows of the replay buffer, [batches, minibatch_size].

        Half of each minibatch is demonstrations, if there are any (Ball et al., 2023).
        """
        size = self.settings.minibatch_size
        demonstrations = self.replay.demonstrations
        if not len(self.replay.latest):
            return self.random_integers(demonstrations, (batches, size), generator)
        if not demonstrations:
            return self.sample_latest_rows((batches, size), generator)
        half = size // 2
        demonstration_rows = self.random_integers(demonstrations, (batches, half), generator)
        latest_rows = self.sample_latest_rows((batches, size - half), generator)
        return torch.cat([demonstration_rows, latest_rows], 1)

    def sample_latest_rows(
        self, shape: tuple[int, int], generator: torch.Generator
    ) -> torch.Tensor:
        """Draw rows of the run's own transitions, uniformly."""
        ring = self.replay.latest
        return ring.start + self.random_integers(len(ring), shape, generator)

    def load_batch(self, rows: torch.Tensor) -> Transitions:
        """Return these rows of the replay buffer, on the learner's device."""
        return self.replay.table.take(rows, self.device)

    # Helpers for `gradient_step`. They make its result the same for any number of ranks.

    def measure_value_unit(self) -> float:
        """Return the amount of reward that counts as 1 in the losses."""
        return self.reward_size.mean if self.reward_size else 1.0

    def new_optimiser(self, parameters: Iterable[nn.Parameter]) -> FlatAdam:
        """Return an optimiser that adds up the ranks' gradients."""
        return FlatAdam(parameters, self.settings.max_grad_norm, self.ranks)

    def random_integers(
        self, limit: int, shape: tuple[int, ...], generator: torch.Generator
    ) -> torch.Tensor:
        """Draw integers below `limit`, on the CPU, where the replay buffer is."""
        return torch.randint(limit, shape, generator=generator, device=self.device).cpu()

    def normal_noise(self, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Draw standard normal noise for the whole minibatch, and return this rank's share."""
        shape = (self.settings.minibatch_size, *like.shape[1:])
        return self.rank_share(torch.randn(shape, generator=generator, device=self.device))

    def batch_mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of the minibatch's mean. The ranks' parts add up to it."""
        return losses.sum() / self.settings.minibatch_size

    def global_mean(self, values: torch.Tensor) -> torch.Tensor:
        """Return the minibatch's mean over all ranks, without a gradient."""
        return self.ranks.all_reduce_sum(self.batch_mean(values.detach()))

    def twin_q_loss(self, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the mean squared error of values, [2, batch], against targets, [batch]."""
        errors = (values - targets) / self.value_unit
        return self.batch_mean(errors.square()) / 2

    def critic_metrics(self, targets: torch.Tensor, loss: torch.Tensor) -> StepMetrics:
        """Return the critic's metrics. This rank's share of the minibatch stands for the whole."""
        return {"value": targets.mean(), "value_loss": loss.detach() * self.ranks.size}

    # Warm starts and checkpoints.

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        """Start from an earlier run's networks, in the target networks too."""
        has_critic = super().inherit(actor, critic)
        self.target_networks.hard_update()
        self.after_warm_start(has_critic)
        if self.reward_size:
            self.reward_size.scales_critics.fill_(not has_critic)
        return has_critic

    def after_warm_start(self, has_critic: bool) -> None:
        """Skip the random actions of the start, and keep the actor from following a new critic."""
        self.actor_starts.fill_(0 if has_critic else CRITIC_WARMUP_UPDATES)
        self.set_exploration(self.settings.learning_starts + 1)

    def checkpoint_tensors(self) -> Tensors:
        """Return the networks and the replay buffer, without the log, which is read again."""
        tensors = self.state_dict()
        rings = {"replay": self.replay.latest, "corrections": self.replay.corrections}
        for prefix, ring in rings.items():
            if not len(ring):
                continue
            for name, column in self.replay.columns().items():
                tensors[f"{prefix}/{name}"] = column[ring.filled]
        tensors["top_priority"] = self.replay.top_priority
        return tensors

    def replay_counts(self) -> list[int]:
        """Return how many transitions, and how many corrections, have been added."""
        return [self.replay.latest.added, self.replay.corrections.added]

    def restore_replay_counts(self, counts: list[int]) -> None:
        """Mark the rows as filled that a checkpoint is about to fill."""
        self.replay.latest.added, self.replay.corrections.added = counts
