"""The loop's learner for a control run: an algorithm for each team."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from treadle.algorithms.schedules import lr_factor
from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, Turn
from treadle.control.learners.dqn import DQN
from treadle.control.learners.impala import Impala
from treadle.control.learners.ppo import PPO
from treadle.control.learners.sac import SAC
from treadle.control.learners.td3 import TD3
from treadle.control.networks.inputs import Normaliser
from treadle.control.policy import Policy, actor_tensors
from treadle.control.settings import NetworkSettings, UpdateSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.ranks import Ranks
from treadle.runtime.shards import load_shards, read_facts, save_shards

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "mappo": PPO,
    "impala": Impala,
    "sac": SAC,
    "td3": TD3,
    "dqn": DQN,
}


class ControlLearner:
    annotates = False

    def __init__(
        self,
        teams: Mapping[str, Team],
        network: NetworkSettings,
        settings: UpdateSettings,
        *,
        seed: int,
        total_steps: int,
        clip_rewards: bool = False,
        encoder_name: str | None = None,
    ) -> None:
        """`encoder_name` is how an exported policy finds the user's encoder again."""
        self._settings, self._seed, self._total_steps, self._clip_rewards = settings, seed, total_steps, clip_rewards
        self._device, self._ranks, kind = torch.device(network.device), Ranks(), ALGORITHMS[network.algorithm]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.algorithms = {name: kind(team, network, settings, self._ranks).eval() for name, team in teams.items()}
        policy = Policy(teams, network, {name: algorithm.actor for name, algorithm in self.algorithms.items()})
        self._export, self._published = partial(policy.save, encoder_name=encoder_name), actor_tensors(policy.actors)
        self._early: list[Group] = []
        self._env_steps = 0

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Minibatches mix all cohorts, so the work waits for the last."""
        self._early += groups

    def update(self, groups: list[Group], step: int) -> Metrics:
        groups, self._early = sorted([*self._early, *groups], key=lambda group: group.lease.order), []
        before, self._env_steps = self._env_steps, self._env_steps + sum(group.payload.env_steps for group in groups)
        assert self._settings.lr is not None and self._settings.lr_schedule
        lr = self._settings.lr * lr_factor(self._settings.lr_schedule, step, self._total_steps, warmup_steps=0)
        seed = int(np.random.default_rng([self._seed, 3, step]).integers(2**62))
        turn = Turn(lr, before, self._env_steps, torch.Generator(self._device).manual_seed(seed))
        by_team = {}
        for name, algorithm in self.algorithms.items():
            if (fragment := self._fragment(groups, name, step)).valid.any():
                by_team[name] = algorithm.learn(fragment, turn)
                _update_normalisers(algorithm, fragment)
        return {"env_steps": self._env_steps, "lr": lr, **_merged(by_team, named=len(self.algorithms) > 1)}

    def _fragment(self, groups: list[Group], team: str, step: int) -> Fragment:
        parts = [(group.payload.fragments[team], group.oldest_version == step - 1) for group in groups]
        whole = Fragment.side_by_side([replace(part, is_fresh=part.valid & is_fresh) for part, is_fresh in parts])
        whole = replace(whole, rewards=np.sign(whole.rewards)) if self._clip_rewards else whole
        return whole.map(partial(torch.as_tensor, device=self._device))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The actors'. The ranks are copies of each other, so the first speaks for all."""
        return {} if self._ranks.rank else self._published

    def _saved_tensors(self) -> dict[str, torch.Tensor]:
        return {f"{name}/{key}": t for name, own in self.algorithms.items() for key, t in own.saved_tensors().items()}

    def save(self, checkpoint: Path) -> None:
        if not self._ranks.rank:
            extents = {name: algorithm.extent for name, algorithm in self.algorithms.items()}
            save_shards(checkpoint, 0, self._saved_tensors(), {"env_steps": self._env_steps, "extents": extents})

    def restore(self, checkpoint: Path | None) -> None:
        if checkpoint:
            facts = read_facts(checkpoint)
            self._env_steps = facts["env_steps"]
            for name, algorithm in self.algorithms.items():
                algorithm.extent = facts["extents"].get(name, 0)
            load_shards(checkpoint, self._saved_tensors())

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        return {"model": (lambda _: None) if self._ranks.rank else self._export}


def _update_normalisers(algorithm: Algorithm, fragment: Fragment) -> None:
    for module in algorithm.modules():
        if isinstance(module, Normaliser):
            module.observe(fragment.observations[module.key][:-1][fragment.valid])


def _merged(by_team: Mapping[str, Metrics], *, named: bool) -> Metrics:
    """With several teams each figure is `KEY/TEAM`, and those that a run watches are the worst of them too."""
    if not named:
        return {"grad_norm": 0.0} | {key: value for figures in by_team.values() for key, value in figures.items()}
    merged = {f"{key}/{name}": value for name, figures in by_team.items() for key, value in figures.items()}
    for key in ("grad_norm", "logprob_gap"):
        if values := [figures[key] for figures in by_team.values() if figures.get(key) is not None]:
            merged[key] = float(np.max(values))  # which, unlike Python's, keeps a NaN
    return {"grad_norm": 0.0} | merged
