"""Algorithms that learn from a replay buffer."""

import copy
import time
from collections import defaultdict
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import nn

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, UpdateContext
from treadle.control.learners.handover import Handover
from treadle.control.learners.optimiser import Optimiser
from treadle.control.learners.replay import Replay, Transitions, successors
from treadle.control.learners.reward_size import RewardSize
from treadle.control.networks.critics import ActionValues
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks

M = TypeVar("M", bound=nn.Module)

NEW_CRITICS_UPDATES = 1000  # before an inherited actor follows it


class _Target:
    """A copy of a network, which follows it."""

    def __init__(self, follower: nn.Module, network: nn.Module) -> None:
        self._follower, self._network = follower, network
        self._own: list[torch.Tensor] = list(
            follower.parameters()
        )  # too slow to list at every update
        self._followed: list[torch.Tensor] = list(network.parameters())

    def move(self, share: float) -> None:
        torch._foreach_lerp_(self._own, self._followed, share)

    def catch_up(self) -> None:
        self._follower.load_state_dict(self._network.state_dict())


class OffPolicy(Algorithm):
    updates: torch.Tensor
    actor_starts: torch.Tensor  # at this update

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.replay, self.handover = Replay(team, settings.replay_size or 0), Handover()
        self._team, self._followers = team, list[_Target]()
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("actor_starts", torch.tensor(0))
        self.reward_size = RewardSize() if settings.normalise_rewards else None

    @property
    def value_unit(self) -> float:
        """The amount of reward that counts as 1 in the losses."""
        return self.reward_size.mean if self.reward_size else 1.0

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        """The run's gradient step of that number, on this rank's share of a batch. Figures may be tensors."""
        raise NotImplementedError

    def explore(self, env_steps: int) -> None:
        """Say how workers are to act, now that the random actions of the start are over."""
        self.actor.head.randomness.zero_()

    def inherit(self, actor: Tensors, critic: Tensors) -> bool:
        has_critic = super().inherit(actor, critic)
        self._copy_to_targets()
        self._begin_from_a_model(has_critic)
        if self.reward_size:
            self.reward_size.scales_critics.fill_(not has_critic)
        return has_critic

    def _begin_from_a_model(self, has_critic: bool) -> None:
        self.actor_starts.fill_(0 if has_critic else NEW_CRITICS_UPDATES)
        self.explore(self.settings.learning_starts + 1)  # no random actions

    def take_log(self, log: Fragment) -> None:
        self.replay = Replay(self._team, self.settings.replay_size or 0, len(log.valid))
        self.replay.add(self.replay.logged, self._transitions(log), successors(log))
        if self.reward_size:
            self.reward_size.observe(log.rewards)

    def learn(self, fragment: Fragment, turn: UpdateContext) -> Metrics:
        settings, replay, transitions = self.settings, self.replay, self._transitions(fragment)
        replay.add(replay.latest, transitions, successors(fragment))
        self._follow_rewards(fragment.rewards[fragment.valid])
        if len(corrected := fragment.overridden[fragment.valid].nonzero()[:, 0]):
            replay.add(replay.corrections, transitions.rows(corrected, self.device))
        first, stop = (
            int(max(0, env_steps - settings.learning_starts) * settings.update_ratio)
            for env_steps in (turn.env_steps_before, turn.env_steps)
        )
        metrics = self._practise(stop - first, turn) | {"replay_held": len(replay.latest)}
        if turn.env_steps >= settings.learning_starts:
            self.explore(turn.env_steps)
        return metrics | (
            {"demonstrations": replay.demonstrations} if replay.demonstrations else {}
        )

    def _follow_rewards(self, rewards: torch.Tensor) -> None:
        if not self.reward_size:
            return
        self.reward_size.observe(rewards)
        for critic in self.modules():
            if isinstance(critic, ActionValues) and self.reward_size.scales_critics:
                critic.scale.fill_(self.value_unit)

    def _transitions(self, fragment: Fragment) -> Transitions:
        return Transitions.of(fragment, self.settings.gamma or 0, self.settings.n_step or 1)

    def _practise(self, updates: int, turn: UpdateContext) -> Metrics:
        metrics = defaultdict(list)
        for number, rows in enumerate(self._draw(updates, turn), int(self.updates)):
            for name, value in self.improve(self._share(rows), number, turn).items():
                metrics[name].append(value)
            self.updates += 1
            if time.monotonic() > turn.deadline:
                break
        means = {name: fmean(map(float, values)) for name, values in metrics.items()}
        return {"grad_norm": 0.0, **means, "updates": int(self.updates)}

    def _draw(self, batches: int, turn: UpdateContext) -> torch.Tensor:
        """Rows, [batches, minibatch_size]. Half are demonstrations if there are any (Ball et al., 2023)."""
        replay, size = self.replay, self.settings.minibatch_size
        shown = size if not len(replay.latest) else size // 2 if replay.demonstrations else 0
        parts = [self._below(replay.demonstrations, (batches, shown), turn)] if shown else []
        parts += (
            [replay.latest.start + self._draw_latest((batches, size - shown), turn)]
            if shown < size
            else []
        )
        return torch.cat(parts, 1)

    def _draw_latest(self, shape: tuple[int, int], turn: UpdateContext) -> torch.Tensor:
        return self._below(len(self.replay.latest), shape, turn)

    def _below(self, limit: int, shape: tuple[int, ...], turn: UpdateContext) -> torch.Tensor:
        return torch.randint(limit, shape, generator=turn.generator, device=self.device).cpu()

    def _batch(self, rows: torch.Tensor) -> Transitions:
        return self.replay.table.rows(rows, self.device)

    def _is_actors_turn(self, number: int, *, every: int) -> bool:
        return (number + 1) % every == 0 and number >= int(self.actor_starts)

    def _optimiser(self, parameters: Any) -> Optimiser:
        return Optimiser(parameters, self.settings.max_grad_norm, self.ranks)

    def _mean(self, losses: torch.Tensor) -> torch.Tensor:
        """This rank's part of it."""
        return losses.sum() / self.settings.minibatch_size

    def _whole_mean(self, values: torch.Tensor) -> torch.Tensor:
        """Over all ranks, without a gradient."""
        return self.ranks.add_up(self._mean(values.detach()))

    def _value_loss(self, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._mean(((values - targets) / self.value_unit).square()) / 2

    def _value_figures(self, targets: torch.Tensor, loss: torch.Tensor) -> dict[str, Any]:
        """This rank's share of the batch stands for the whole."""
        return {"value": targets.mean(), "value_loss": loss.detach() * self.ranks.size}

    def _noise(self, like: torch.Tensor, turn: UpdateContext) -> torch.Tensor:
        shape = (self.settings.minibatch_size, *like.shape[1:])
        return self._share(torch.randn(shape, generator=turn.generator, device=self.device))

    def _target_of(self, network: M) -> M:
        """A copy that `_move_targets` draws after it."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._followers.append(_Target(target, network))
        return target

    @torch.no_grad()
    def _move_targets(self) -> None:
        for target in self._followers:
            target.move(self.settings.tau)

    def _copy_to_targets(self) -> None:
        for target in self._followers:
            target.catch_up()

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        """Without the log, which is read again."""
        rings = {"replay": self.replay.latest, "corrections": self.replay.corrections}
        columns = self.replay.columns().items()
        rows = {
            f"{kind}/{name}": own[ring.filled]
            for kind, ring in rings.items()
            if ring
            for name, own in columns
        }
        return self.state_dict() | rows | {"top_priority": self.replay.top_priority}

    @property
    def extent(self) -> list[int]:
        return [self.replay.latest.added, self.replay.corrections.added]

    @extent.setter
    def extent(self, extent: list[int]) -> None:
        self.replay.latest.added, self.replay.corrections.added = extent
