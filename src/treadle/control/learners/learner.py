"""The loop's learner for a control run. It gives each team an algorithm of its own."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from treadle.algorithms.schedules import lr_factor
from treadle.control import ranges
from treadle.control.description import PolicyDescription
from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.offline import Offline
from treadle.control.learners.registry import find_algorithm, with_add_ons
from treadle.control.learners.trained import (
    TrainedPolicy,
    actor_tensors,
    merge_teams,
    team_tensors,
    write_weights,
)
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.networks.heads import WHOLE_EPISODE
from treadle.control.networks.inputs import Tensors, normalisers_in
from treadle.control.seeds import update_seed
from treadle.control.settings import UpdateSettings
from treadle.runtime.groups import Group, Metrics, Update
from treadle.runtime.storage.shards import load_shards, read_shard_metadata, save_shards
from treadle.runtime.system.ranks import Ranks


@dataclass(frozen=True)
class ControlRunContext:
    """What a learner needs to know of its run."""

    seed: int
    total_steps: int
    clip_rewards: bool = False
    encoder_name: str | None = None  # how an exported policy finds the user's encoder again
    log: Fragment | None = None
    logged_episodes: LoggedEpisodes | None = None
    start: TrainedPolicy | None = None  # the model of a warm start
    is_guided: bool = False
    max_update_seconds: float = math.inf  # that one update may take


class ControlLearner:
    """Turns each training step's rollouts into a new version of the actors.

    All ranks hold the same weights, so only the first publishes, saves and exports them.
    """

    def __init__(
        self,
        description: PolicyDescription,
        settings: UpdateSettings,
        run_context: ControlRunContext,
    ) -> None:
        self._description = description
        self._settings = settings
        self._run_context = run_context
        self._device = torch.device(description.network.device)
        self._ranks = Ranks()
        self._groups: list[Group] = []  # of the coming update
        self._env_steps = 0
        self._ranges = _first_ranges(description, run_context)  # by team

        self.algorithms = self._build_algorithms()
        for name, algorithm in self.algorithms.items():
            self._warm_start(name, algorithm)
        actors = {name: algorithm.actor for name, algorithm in self.algorithms.items()}
        self._actor_tensors = actor_tensors(actors)

    def _build_algorithms(self) -> dict[str, Algorithm]:
        teams, network = self._description
        algorithm_class = with_add_ons(find_algorithm(network.algorithm), self._settings)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._run_context.seed)
            return {
                name: algorithm_class(team, network, self._settings, self._ranks).eval()
                for name, team in teams.items()
            }

    def _warm_start(self, team: str, algorithm: Algorithm) -> None:
        """Give an algorithm the run's log and the model that it starts from, if there are any."""
        if self._run_context.log and isinstance(algorithm, OffPolicy):
            # The log goes into the replay buffer, which is in main memory.
            log = self._as_tensors(self._run_context.log, "cpu")
            _update_normalisers(algorithm, log)
            algorithm.load_log(log)
        start = self._run_context.start
        if start:
            algorithm.inherit(team_tensors(start.actors, team), team_tensors(start.critics, team))

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Keep groups that come early. Minibatches mix all cohorts, so work waits for the last."""
        self._groups.extend(groups)

    def update(self, groups: list[Group], step: int) -> Update:
        """Let each team's algorithm learn from this step's rollouts."""
        groups = sorted([*self._groups, *groups], key=lambda group: group.lease.order)
        self._groups = []
        env_steps_before = self._env_steps
        self._env_steps += sum(group.payload.env_steps for group in groups)
        context = self._update_context(groups, step, env_steps_before)

        metrics_by_team = {}
        for name, algorithm in self.algorithms.items():
            if isinstance(algorithm, Offline):
                metrics_by_team[name] = algorithm.learn_from_log(context)
                continue
            self._widen_ranges(groups, name)
            fragment = self._joined_fragment(groups, name, step)
            if not fragment.valid.any():
                continue
            metrics = _learn(algorithm, fragment, context)
            if fragment.overridden.any():
                metrics["overridden"] = int(fragment.overridden.sum())
            if self._run_context.is_guided and isinstance(algorithm, OffPolicy):
                metrics["guided_steps"] = _update_guide(algorithm, groups, step)
            metrics_by_team[name] = metrics

        metrics = {"env_steps": self._env_steps, "lr": context.lr, "grad_norm": 0.0}
        return Update(metrics | self._merged(metrics_by_team))

    def _update_context(
        self, groups: list[Group], step: int, env_steps_before: int
    ) -> UpdateContext:
        settings = self._settings
        run = self._run_context
        assert settings.lr is not None
        assert settings.lr_schedule
        return UpdateContext(
            lr=settings.lr * lr_factor(settings.lr_schedule, step, run.total_steps, warmup_steps=0),
            env_steps_before=env_steps_before,
            env_steps=self._env_steps,
            generator=torch.Generator(self._device).manual_seed(update_seed(run.seed, step)),
            deadline=time.monotonic() + run.max_update_seconds,
            episodes=[episode for group in groups for episode in group.payload.episodes],
        )

    def _widen_ranges(self, groups: list[Group], team: str) -> None:
        for group in groups:
            fragment = group.payload.fragments[team]
            self._ranges[team] = ranges.widened(
                self._ranges[team], fragment, self._description.teams[team]
            )

    def _joined_fragment(self, groups: list[Group], team: str, step: int) -> Fragment:
        """Return a team's experience from all cohorts, as one fragment on the learner's device."""
        fragments = []
        for group in groups:
            fragment = group.payload.fragments[team]
            is_fresh = group.oldest_version == step - 1
            fragments.append(replace(fragment, is_fresh=fragment.valid & is_fresh))
        return self._as_tensors(Fragment.concat_slots(fragments), self._device)

    def _as_tensors(self, fragment: Fragment, device: torch.device | str) -> Fragment:
        if self._run_context.clip_rewards:
            fragment = replace(fragment, rewards=np.sign(fragment.rewards))
        return fragment.map(partial(torch.as_tensor, device=device))

    def _merged(self, metrics_by_team: Mapping[str, Metrics]) -> Metrics:
        """Return all teams' metrics. If there are several teams, each is named `KEY/TEAM`."""
        if len(self.algorithms) == 1:
            return next(iter(metrics_by_team.values()), {})
        merged = {}
        for team, metrics in metrics_by_team.items():
            for key, value in metrics.items():
                merged[f"{key}/{team}"] = value
        # The run's diagnoses watch these two, so they get the worst team's.
        for key in ("grad_norm", "logprob_gap"):
            values = [metrics.get(key) for metrics in metrics_by_team.values()]
            numbers = [value for value in values if value is not None]
            if numbers:
                # Unlike Python's `max`, numpy's keeps a NaN.
                merged[key] = float(np.max(numbers))
        return merged

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Return the weights to publish, which are the actors'."""
        if self._ranks.rank > 0:
            return {}
        return self._actor_tensors

    def save(self, checkpoint: Path) -> None:
        """Write the networks, the optimisers and the replay buffers into a checkpoint."""
        if self._ranks.rank > 0:
            return
        counts = {name: algorithm.replay_counts() for name, algorithm in self.algorithms.items()}
        metadata = {
            "env_steps": self._env_steps,
            "extents": counts,
            "ranges": ranges.to_json(self._ranges),
        }
        save_shards(checkpoint, 0, self._checkpoint_tensors(), metadata)

    def restore(self, checkpoint: Path | None) -> None:
        """Go on from a checkpoint, if there is one."""
        if not checkpoint:
            return
        metadata = read_shard_metadata(checkpoint)
        self._env_steps = metadata["env_steps"]
        # The checkpoints of Treadle 1.0 have no ranges.
        if "ranges" in metadata:
            self._ranges = ranges.from_json(metadata["ranges"], self._description.teams)
        for name, algorithm in self.algorithms.items():
            if name in metadata["extents"]:
                algorithm.restore_replay_counts(metadata["extents"][name])
        load_shards(checkpoint, self._checkpoint_tensors())

    def _checkpoint_tensors(self) -> Tensors:
        return merge_teams(
            {name: algorithm.checkpoint_tensors() for name, algorithm in self.algorithms.items()}
        )

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return the function that writes each folder that the run delivers."""
        return {"model": self._export}

    def _export(self, folder: Path) -> None:
        if self._ranks.rank > 0:
            return
        self._description.write(folder, self._run_context.encoder_name)
        critics = {name: algorithm.critic_tensors() for name, algorithm in self.algorithms.items()}
        write_weights(folder, self._actor_tensors, merge_teams(critics))
        ranges.write_ranges(folder, self._ranges)
        if self._run_context.logged_episodes:
            self._run_context.logged_episodes.write(folder)


def _first_ranges(
    description: PolicyDescription, run_context: ControlRunContext
) -> dict[str, ranges.Ranges]:
    """Return, by team, the ranges of the inputs in a warm start's training and in the log."""
    by_team = {}
    for name, team in description.teams.items():
        seen = run_context.start.ranges[name] if run_context.start else {}
        if run_context.log:
            seen = ranges.widened(seen, run_context.log, team)
        by_team[name] = seen
    return by_team


def _learn(algorithm: Algorithm, fragment: Fragment, context: UpdateContext) -> Metrics:
    """Let an algorithm and its normalisers learn from a rollout."""
    if algorithm.standardises_first:
        # A world model must be published with the very statistics that it was fitted to.
        _update_normalisers(algorithm, fragment)
        return algorithm.learn(fragment, context)
    metrics = algorithm.learn(fragment, context)
    # This comes after learning, which must standardise observations as the workers did.
    _update_normalisers(algorithm, fragment)
    return metrics


def _update_normalisers(algorithm: Algorithm, fragment: Fragment) -> None:
    for normaliser in normalisers_in(algorithm):
        observations = fragment.observations[normaliser.key][:-1]
        normaliser.observe(observations[fragment.valid].to(algorithm.device))


def _update_guide(algorithm: OffPolicy, groups: list[Group], step: int) -> int | None:
    """Set the steps that the guide plays next, and return them, or None if it plays them all."""
    algorithm.handover.observe(groups, step)
    steps = algorithm.handover.guided_steps
    algorithm.actor.head.guided_steps.fill_(steps)
    if steps == WHOLE_EPISODE:
        return None
    return int(steps)
