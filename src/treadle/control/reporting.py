"""Figures, records and warnings from control groups."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from treadle.control.envs.paced import LATE
from treadle.control.envs.steps import Episode
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.errors import RunFailed
from treadle.runtime.diagnoses import Watch
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.groups import TIMED_OUT, TRAIN, Group, Metrics

GAP_TOLERANCE = 1e-3
ENDLESS_STEPS = 5000  # of each environment
LATE_SHARE = 0.1  # of a rollout's actions
DIVERGED = (
    "The critic's values have diverged at step {step}: they are beyond all that the data's rewards can add up to. "
    "{outcome} Raise imitation_coef or lower expectile, lower gamma, and check the data's terminal flags."
)


def divergence(line: Metrics) -> str:
    """Say what became of the policy, given the metrics of a step whose values have diverged."""
    if "undone_updates" not in line:
        return DIVERGED.format(step=line["step"], outcome="Do not trust this policy.")
    sound = (
        f"that of update {line['updates']:,}" if line["updates"] else "the one that it began with"
    )
    return DIVERGED.format(
        step=line["step"], outcome=f"So the run ends there, on the last sound policy: {sound}."
    )


def is_over(line: Metrics) -> bool:
    return bool(line.get("diverged"))


def _episodes(group: Group) -> list[Episode]:
    return group.payload.episodes if group.payload else []


class Figures:
    """Sums up the groups of a step or an evaluation."""

    def __init__(
        self, logged: LoggedEpisodes | None, control_rate: float | None, *, plays_episodes: bool
    ) -> None:
        self._logged = logged
        self._control_rate = control_rate
        self._shows_data_reward = (
            not plays_episodes
        )  # the latest episodes decide, also for steps in which none ends

    def __call__(self, groups: list[Group]) -> Metrics:
        episodes = [episode for group in groups for episode in _episodes(group)]
        metrics = summarise(episodes)
        gaps = [gap for group in groups if group.payload for gap in group.payload.gaps]
        if self._control_rate and gaps:
            late = sum(gap * self._control_rate > LATE for gap in gaps)
            metrics |= {
                "control_rate": 1 / fmean(gaps),
                "late_actions": late,
                "longest_gap": max(gaps),
            }
        if self._logged and episodes:
            self._shows_data_reward = self._logged.is_comparable_with(episodes)
        if self._logged and self._shows_data_reward:
            metrics["data_reward"] = self._logged.mean_return
        return metrics


def summarise(episodes: list[Episode]) -> Metrics:
    named = defaultdict[str, list[float]](list)
    for episode in episodes:
        own = {
            "reward": episode.reward,
            "episode_length": episode.length,
            "truncated": episode.truncated,
        }
        for key, value in (own | episode.metrics).items():
            named[key] += [value] if math.isfinite(value) else []
    means = {key: fmean(values) for key, values in named.items() if values}
    return {"reward": None, **means, "episodes": len(episodes)}


def records(groups: list[Group], step: int) -> list[EpisodeRecord]:
    return [
        EpisodeRecord(
            step,
            group.lease.work.split,
            group.lease.work.row,
            episode.env,
            episode.reward,
            "truncated" if episode.truncated else "terminated",
            "",
            {"length": episode.length, "logged": episode.metrics},
            length=episode.length,
        )
        for group in groups
        for episode in _episodes(group)
    ]


def clip(group: Group) -> bytes:
    return group.payload.clip if group.payload else b""


class Diagnoses(Watch):
    """The ways in which a run goes wrong without crashing. Each is said once, with its remedy."""

    def __init__(
        self, say: Callable[[str], None], rollout_steps: int, time_limit: int | None = None
    ) -> None:
        """`time_limit` is the length at which the run has asked for episodes to be cut off."""
        super().__init__(say)
        self._time_limit = time_limit
        self._rollout_steps = rollout_steps

    def observe_group(self, group: Group) -> None:
        if group.dropped == TIMED_OUT and group.lease.work.split == TRAIN:
            raise RunFailed(
                "Stopped, because a rollout outlasted group_timeout. Raise it, or lower rollout_steps."
            )
        if group.dropped == TIMED_OUT:
            self._warn(
                "late",
                "Episodes that outlasted group_timeout are missing from an evaluation. Raise it.",
            )
        for episode in _episodes(group):
            if self._time_limit and episode.truncated and episode.length < self._time_limit:
                self._warn(
                    "own_limit",
                    f"max_episode_steps is {self._time_limit:,}, and the environment's own code cut an episode off "
                    f"after {episode.length:,} steps. Only a TimeLimit wrapper can be replaced, so raise the limit "
                    "in the environment.",
                )
        if group.payload and group.payload.strayed:
            self._warn(
                "strayed",
                "The same seed and actions gave other observations than before, so this run is not deterministic. "
                "Unless you changed the environment, make it draw all chance from what reset(seed=...) seeds.",
            )

    def observe_step(self, line: Metrics) -> None:
        if line["reward"] is None and line["step"] * self._rollout_steps > ENDLESS_STEPS:
            self._warn(
                "endless",
                f"No episode has ended in {ENDLESS_STEPS:,} steps, so there is no return to show. "
                "If the environment has no time limit, set max_episode_steps.",
            )
        if line.get("diverged"):
            self._warn("diverged", divergence(line))
        if line.get("late_actions", 0) > max(1, LATE_SHARE * self._rollout_steps):
            self._warn(
                "late_actions",
                f"The actor misses its control_rate: {line['late_actions']} of a step's actions came late, one after "
                f"{line['longest_gap']:.3g} s. Give it a process of its own with --workers 1, make the environment's "
                "step quicker, or lower the rate.",
            )
        if (line.get("logprob_gap") or 0) > GAP_TOLERANCE:
            self._warn(
                "gap",
                f"Worker and learner disagree: with the same weights, their log-probabilities differ by "
                f"{line['logprob_gap']:.2g} on average. An encoder must give the same features for the same "
                "observation, whatever else is in the batch.",
            )
        self._hear_gradient(line["grad_norm"], "Lower lr, and leave the normalise settings on.")
