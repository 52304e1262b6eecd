"""The loop's learner for a control run: an algorithm for each team."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from treadle.algorithms.schedules import lr_factor
from treadle.control.description import Description
from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, UpdateContext
from treadle.control.learners.distill import Distill
from treadle.control.learners.dqn import DQN
from treadle.control.learners.impala import Impala
from treadle.control.learners.mrq import MRQ
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.offline import IQL, Cloning, Offline, ReBRAC
from treadle.control.learners.ppo import PPO
from treadle.control.learners.sac import SAC
from treadle.control.learners.td3 import TD3
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.networks.heads import ALL_THE_WAY
from treadle.control.networks.inputs import Normaliser
from treadle.control.settings import UpdateSettings
from treadle.control.trained import Trained, actor_tensors, of_all_teams, of_team, write_weights
from treadle.runtime.groups import Group, Metrics, Update
from treadle.runtime.ranks import Ranks
from treadle.runtime.shards import load_shards, read_facts, save_shards

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "mappo": PPO,
    "impala": Impala,
    "distill": Distill,
    "sac": SAC,
    "td3": TD3,
    "dqn": DQN,
    "mrq": MRQ,
    "bc": Cloning,
    "rebrac": ReBRAC,
    "iql": IQL,
}


@dataclass(frozen=True)
class Course:
    """What a learner needs to know of its run."""

    seed: int
    total_steps: int
    clip_rewards: bool = False
    encoder_name: str | None = None  # how an exported policy finds the user's encoder again
    log: Fragment | None = None
    logged_episodes: LoggedEpisodes | None = None
    start: Trained | None = None
    is_guided: bool = False
    seconds_a_step: float = math.inf  # that updates may take


class ControlLearner:
    def __init__(
        self, description: Description, settings: UpdateSettings, run_context: Course
    ) -> None:
        (teams, network), self._settings, self._run_context = description, settings, run_context
        self._device, self._ranks, kind = (
            torch.device(network.device),
            Ranks(),
            ALGORITHMS[network.algorithm],
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(run_context.seed)
            self.algorithms = {
                name: kind(team, network, settings, self._ranks).eval()
                for name, team in teams.items()
            }
        for name, algorithm in self.algorithms.items():
            if run_context.log and isinstance(algorithm, OffPolicy):
                log = self._as_tensors(run_context.log, "cpu")  # where replay is
                _update_normalisers(algorithm, log)
                algorithm.take_log(log)
            if start := run_context.start:
                algorithm.inherit(of_team(start.actors, name), of_team(start.critics, name))
        self._description = description
        self._published = actor_tensors(
            {name: algorithm.actor for name, algorithm in self.algorithms.items()}
        )
        self._early: list[Group] = []
        self._env_steps = 0

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Minibatches mix all cohorts, so the work waits for the last."""
        self._early += groups

    def update(self, groups: list[Group], step: int) -> Update:
        groups, self._early = (
            sorted([*self._early, *groups], key=lambda group: group.lease.order),
            [],
        )
        before, self._env_steps = (
            self._env_steps,
            self._env_steps + sum(group.payload.env_steps for group in groups),
        )
        turn, by_team = self._turn(step, before), {}
        for name, algorithm in self.algorithms.items():
            if isinstance(algorithm, Offline):
                by_team[name] = algorithm.study(turn)
            elif (fragment := self._fragment(groups, name, step)).valid.any():
                by_team[name] = algorithm.learn(fragment, turn) | self._help_figures(
                    algorithm, fragment, groups, step
                )
                _update_normalisers(algorithm, fragment)
        metrics = {
            "env_steps": self._env_steps,
            "lr": turn.lr,
            **_merged(by_team, named=len(self.algorithms) > 1),
        }
        return Update(metrics)

    def _turn(self, step: int, env_steps_before: int) -> UpdateContext:
        settings, run_context = self._settings, self._run_context
        assert settings.lr is not None and settings.lr_schedule
        lr = settings.lr * lr_factor(
            settings.lr_schedule, step, run_context.total_steps, warmup_steps=0
        )
        seed = int(np.random.default_rng([run_context.seed, 3, step]).integers(2**62))
        generator, deadline = (
            torch.Generator(self._device).manual_seed(seed),
            time.monotonic() + run_context.seconds_a_step,
        )
        return UpdateContext(lr, env_steps_before, self._env_steps, generator, deadline)

    def _help_figures(
        self, algorithm: Algorithm, fragment: Fragment, groups: list[Group], step: int
    ) -> Metrics:
        """How much people and the guide did. The guide hears how it went."""
        metrics = (
            {"overridden": int(fragment.overridden.sum())} if fragment.overridden.any() else {}
        )
        if self._run_context.is_guided and isinstance(algorithm, OffPolicy):
            steps = algorithm.handover.observe(groups, step)
            algorithm.actor.head.guided_steps.fill_(steps)
            return metrics | {"guided_steps": None if steps == ALL_THE_WAY else int(steps)}
        return metrics

    def _fragment(self, groups: list[Group], team: str, step: int) -> Fragment:
        parts = [
            (group.payload.fragments[team], group.oldest_version == step - 1) for group in groups
        ]
        whole = Fragment.side_by_side(
            [replace(part, is_fresh=part.valid & is_fresh) for part, is_fresh in parts]
        )
        return self._as_tensors(whole, self._device)

    def _as_tensors(self, fragment: Fragment, device: torch.device | str) -> Fragment:
        fragment = (
            replace(fragment, rewards=np.sign(fragment.rewards))
            if self._run_context.clip_rewards
            else fragment
        )
        return fragment.map(partial(torch.as_tensor, device=device))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The actors'. The ranks are copies of each other, so the first speaks for all."""
        return {} if self._ranks.rank else self._published

    def _saved_tensors(self) -> dict[str, torch.Tensor]:
        return of_all_teams({name: own.saved_tensors() for name, own in self.algorithms.items()})

    def save(self, checkpoint: Path) -> None:
        if not self._ranks.rank:
            extents = {name: algorithm.extent for name, algorithm in self.algorithms.items()}
            save_shards(
                checkpoint,
                0,
                self._saved_tensors(),
                {"env_steps": self._env_steps, "extents": extents},
            )

    def restore(self, checkpoint: Path | None) -> None:
        if checkpoint:
            facts = read_facts(checkpoint)
            self._env_steps = facts["env_steps"]
            for name, algorithm in self.algorithms.items():
                algorithm.extent = facts["extents"].get(name, algorithm.extent)
            load_shards(checkpoint, self._saved_tensors())

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        return {"model": (lambda _: None) if self._ranks.rank else self._export}

    def _export(self, folder: Path) -> None:
        self._description.write(folder, self._run_context.encoder_name)
        critics = of_all_teams(
            {name: own.critic_tensors() for name, own in self.algorithms.items()}
        )
        write_weights(folder, self._published, critics)
        if self._run_context.logged_episodes:
            self._run_context.logged_episodes.write(folder)


def _update_normalisers(algorithm: Algorithm, fragment: Fragment) -> None:
    for module in algorithm.modules():
        if isinstance(module, Normaliser):
            module.observe(
                fragment.observations[module.key][:-1][fragment.valid].to(algorithm.device)
            )


def _merged(by_team: Mapping[str, Metrics], *, named: bool) -> Metrics:
    """With several teams each figure is `KEY/TEAM`, and those that a run watches are the worst of them too."""
    if not named:
        return {"grad_norm": 0.0} | {
            key: value for metrics in by_team.values() for key, value in metrics.items()
        }
    merged = {
        f"{key}/{name}": value
        for name, metrics in by_team.items()
        for key, value in metrics.items()
    }
    for key in ("grad_norm", "logprob_gap"):
        if values := [metrics[key] for metrics in by_team.values() if metrics.get(key) is not None]:
            merged[key] = float(np.max(values))  # which, unlike Python's, keeps a NaN
    return {"grad_norm": 0.0} | merged
