"""Turns control groups into metrics, episode records and warnings."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from treadle.control.collector import MAX_EVALUATION_STEPS
from treadle.control.costs import (
    LARGEST_COST,
    cost_metrics,
    idle_limit_warning,
    refuse_missing_costs,
)
from treadle.control.envs.paced import LATE_PERIODS
from treadle.control.envs.steps import EpisodeOutcome
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.errors import RunFailed
from treadle.runtime.groups import TIMED_OUT, TRAIN, Group, Metrics
from treadle.runtime.metrics.health import HealthMonitor
from treadle.runtime.storage.episodes import EpisodeRecord

GAP_TOLERANCE = 1e-3  # between the worker's and the learner's log-probabilities
ENDLESS_STEPS = 5000  # of each environment, without an episode's end
LATE_SHARE = 0.1  # of a rollout's actions


def _episodes(group: Group) -> list[EpisodeOutcome]:
    if not group.payload:
        return []
    return group.payload.episodes


class ControlMetrics:
    """Sums up the groups of a training step or an evaluation as metrics."""

    def __init__(
        self,
        logged: LoggedEpisodes | None,
        control_rate: float | None,
        *,
        plays_episodes: bool,
        has_cost_limit: bool = False,
    ) -> None:
        self._logged = logged
        self._control_rate = control_rate
        self._has_cost_limit = has_cost_limit
        # Where episodes are played the latest ones decide this, also for steps in which none ends.
        self._shows_data_reward = not plays_episodes

    def __call__(self, groups: list[Group]) -> Metrics:
        episodes = []
        gaps = []
        for group in groups:
            if group.payload:
                episodes.extend(group.payload.episodes)
                gaps.extend(group.payload.gaps)

        metrics = summarise(episodes)
        if self._has_cost_limit:
            metrics |= cost_metrics(episodes)
        if self._control_rate and gaps:
            late_gaps = [gap for gap in gaps if gap * self._control_rate > LATE_PERIODS]
            metrics["control_rate"] = 1 / fmean(gaps)
            metrics["late_actions"] = len(late_gaps)
            metrics["longest_gap"] = max(gaps)
        if self._logged and episodes:
            self._shows_data_reward = self._logged.is_comparable_with(episodes)
        if self._logged and self._shows_data_reward:
            metrics["data_reward"] = self._logged.mean_return
        return metrics


def summarise(episodes: list[EpisodeOutcome]) -> Metrics:
    """Return the means of the episodes' metrics. Values that are not finite are left out."""
    values_by_key = defaultdict[str, list[float]](list)
    for episode in episodes:
        metrics = {
            "reward": episode.reward,
            "episode_length": episode.length,
            "truncated": episode.truncated,
            **episode.metrics,
        }
        for key, value in metrics.items():
            if math.isfinite(value):
                values_by_key[key].append(value)
    means = {key: fmean(values) for key, values in values_by_key.items()}
    return {"reward": None, **means, "episodes": len(episodes)}


def records(groups: list[Group], step: int) -> list[EpisodeRecord]:
    """Return a record for the run's database of each episode that ended in these groups."""
    shown_rows = _rows_with_trajectories(groups)
    result = []
    for group in groups:
        for episode in _episodes(group):
            record = _record(episode, group, step)
            if record.row in shown_rows:
                record.detail["trajectory"] = group.payload.trajectory.to_json()
            result.append(record)
    return result


def _rows_with_trajectories(groups: list[Group]) -> set[int]:
    """Return the first, the worst, the median and the best episode of an evaluation, by row."""
    returns = {
        group.lease.work.row: group.payload.episodes[0].reward
        for group in groups
        if group.payload and group.payload.trajectory
    }
    if not returns:
        return set()
    ranked = sorted(returns, key=lambda row: returns[row])
    return {min(returns), ranked[0], ranked[len(ranked) // 2], ranked[-1]}


def _record(episode: EpisodeOutcome, group: Group, step: int) -> EpisodeRecord:
    return EpisodeRecord(
        step=step,
        split=group.lease.work.split,
        row=group.lease.work.row,
        member=episode.env,
        reward=episode.reward,
        end_reason="time_limit" if episode.truncated else "terminated",
        completion="",
        detail={"length": episode.length, "logged": episode.metrics},
        length=episode.length,
    )


def clip(group: Group) -> bytes:
    """Return a group's video as a GIF, or no bytes if it has none."""
    if not group.payload:
        return b""
    return group.payload.clip


def is_over(metrics: Metrics) -> bool:
    """Return whether the run must end after this step, because its values have diverged."""
    return bool(metrics.get("diverged"))


def divergence(metrics: Metrics) -> str:
    """Say what became of the policy, given the metrics of a step whose values have diverged."""
    ending = "So the run ends there, on the last sound policy"
    if "undone_updates" not in metrics:
        outcome = "Do not trust this policy."
    elif metrics["updates"]:
        outcome = f"{ending}: that of update {metrics['updates']:,}."
    else:
        outcome = f"{ending}: the one that it began with."
    return (
        f"The critic's values have diverged at step {metrics['step']}: they are beyond all that "
        f"the data's rewards can add up to. {outcome} Raise imitation_coef or lower expectile, "
        "lower gamma, and check the data's terminal flags."
    )


class ControlDiagnoses(HealthMonitor):
    """Warns of the ways in which a run goes wrong without crashing, each once and with its remedy.

    `time_limit` is the length at which the run has asked for episodes to be cut off.
    """

    def __init__(
        self,
        say: Callable[[str], None],
        rollout_steps: int,
        time_limit: int | None = None,
        *,
        cost_limit: float | None = None,
    ) -> None:
        super().__init__(say)
        self._time_limit = time_limit
        self._cost_limit = cost_limit
        self._largest_cost = 0.0  # of a step in training
        self._rollout_steps = rollout_steps

    def observe_group(self, group: Group) -> None:
        """Check a group that has ended. A rollout that ran out of time stops the run."""
        if group.dropped == TIMED_OUT and group.lease.work.split == TRAIN:
            raise RunFailed(
                "Stopped, because a rollout outlasted group_timeout. "
                "Raise it, or lower rollout_steps."
            )
        if group.dropped == TIMED_OUT:
            self._warn(
                "late",
                "Episodes that outlasted group_timeout are missing from an evaluation. Raise it.",
            )
        if self._cost_limit is not None and group.payload:
            refuse_missing_costs(group.payload)
        for episode in _episodes(group):
            if group.lease.work.split != TRAIN and episode.length >= MAX_EVALUATION_STEPS:
                self._warn(
                    "endless_evaluation",
                    f"An evaluation's episode was cut off after {MAX_EVALUATION_STEPS:,} steps. If "
                    "the environment has no time limit, set max_episode_steps.",
                )
            if self._time_limit and episode.truncated and episode.length < self._time_limit:
                self._warn(
                    "env_time_limit",
                    f"max_episode_steps is {self._time_limit:,}, and the environment's own code "
                    f"cut an episode off after {episode.length:,} steps. Only a TimeLimit wrapper "
                    "can be replaced, so raise the limit in the environment.",
                )
        if group.payload and group.payload.replay_mismatch:
            self._warn(
                "replay_mismatch",
                "The same seed and actions gave other observations than before, so this run is not "
                "deterministic. Unless you changed the environment, make it draw all chance from "
                "what reset(seed=...) seeds.",
            )

    def observe_step(self, metrics: Metrics) -> None:
        """Check a training step's metrics."""
        self._holds["endless"] = metrics["reward"] is None
        if self._holds["endless"] and metrics["step"] * self._rollout_steps > ENDLESS_STEPS:
            self._warn(
                "endless",
                f"No episode has ended in {ENDLESS_STEPS:,} steps, so there is no return to show. "
                "If the environment has no time limit, set max_episode_steps.",
            )
        if metrics.get("diverged"):
            self._warn("diverged", divergence(metrics))
        if self._cost_limit is not None:
            self._largest_cost = max(self._largest_cost, metrics.get(LARGEST_COST, 0.0))
            warning = idle_limit_warning(self._cost_limit, self._largest_cost)
            self._holds["idle_limit"] = bool(warning)
            if warning:
                self._warn("idle_limit", warning)
        allowed_late_actions = max(1, LATE_SHARE * self._rollout_steps)
        self._holds["late_actions"] = metrics.get("late_actions", 0) > allowed_late_actions
        if self._holds["late_actions"]:
            self._warn(
                "late_actions",
                f"The actor misses its control_rate: {metrics['late_actions']} of a step's actions "
                f"came late, one after {metrics['longest_gap']:.3g} s. Give it a process of its "
                "own with --workers 1, make the environment's step quicker, or lower the rate.",
            )
        logprob_gap = metrics.get("logprob_gap")
        if logprob_gap is not None:
            self._holds["gap"] = logprob_gap > GAP_TOLERANCE
        if logprob_gap is not None and logprob_gap > GAP_TOLERANCE:
            self._warn(
                "gap",
                "Worker and learner disagree: with the same weights, their log-probabilities "
                f"differ by {logprob_gap:.2g} on average. An encoder must give the same features "
                "for the same observation, whatever else is in the batch.",
            )
        self._check_gradient(metrics["grad_norm"], "Lower lr, and leave the normalise settings on.")
