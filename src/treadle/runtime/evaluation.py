"""Scores the policy on held-out sets during a run. That is a rollout like any other."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from treadle.runtime.groups import VALIDATION, Group
from treadle.runtime.loop import Loop
from treadle.runtime.metrics.held_out import (
    LOWEST_REWARD,
    Rewards,
    evaluation_metrics,
    fill_missing_rewards,
    include_excluded_episodes,
    key_prefix,
)
from treadle.runtime.metrics.stopping import RowScores
from treadle.runtime.metrics.timeline import EVALUATE, LEARNER
from treadle.runtime.reporting import Display, Reporter, RunLog
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder

VALIDATION_PREFIX = "validation_"  # of the keys of the validation rows' metrics

# In a line of row scores, this key lists the rows for which the lowest reward stands in.
EXCLUDED_ROWS = "excluded"


class HeldOutEvaluator:
    """Rolls out each held-out row with the loop's workers, and reports the scores."""

    def __init__(
        self,
        eval_sets: Mapping[str, int],
        loop: Loop,
        folder: RunFolder,
        log: RunLog,
        reporter: Reporter,
        display: Display,
        *,
        timeout: float,
    ) -> None:
        """Take the number of rows in each set. A row may take `timeout` seconds."""
        self.eval_sets = eval_sets
        self._loop = loop
        self._folder = folder
        self._log = log
        self._reporter = reporter
        self._display = display
        self._timeout = timeout

    def evaluate(self) -> None:
        """Score the loop's present version."""
        self.evaluate_step(self._loop.version, self._loop.version)

    def evaluate_step(self, step: int, version: int) -> None:
        """Score the weights of a step, which the workers have been given as that version."""
        started_at = time.perf_counter()
        groups_by_set = self._roll_out(self.eval_sets, version)
        all_groups = [group for groups in groups_by_set.values() for group in groups]
        records = self._log.add_episodes(all_groups, step)

        results = {
            name: (self._reporter.metrics(groups), _rewards_by_row(groups, records))
            for name, groups in groups_by_set.items()
        }
        metrics = evaluation_metrics(results, self._log.last_evaluation)
        metrics["eval_seconds"] = time.perf_counter() - started_at
        if metrics["eval_reward"] is not None:
            for name, (_, rewards) in results.items():
                lowest = metrics.get(key_prefix(name, len(results)) + LOWEST_REWARD, 0.0)
                excluded = [
                    row for row, values in enumerate(rewards) if None in values or not values
                ]
                notes = {EXCLUDED_ROWS: excluded} if excluded else {}
                self._folder.add_scores_by_row(step, name, _row_means(rewards, lowest), notes)
        self._log.add_evaluation(metrics, step)
        for group in all_groups:
            clip = self._reporter.clip(group)
            if clip:
                self._folder.keep_clip(step, clip)
        self._display.show_evaluation(step, metrics)

    def validate(self, rows: int, earlier: Sequence[RowScores]) -> list[float]:
        """Score the loop's present version on the validation rows, and return each row's reward."""
        started_at = time.perf_counter()
        step = self._loop.version
        groups = self._roll_out({VALIDATION: rows}, step)[VALIDATION]
        rewards = _rewards_by_row(groups, self._log.add_episodes(groups))

        lowest_before = min([0.0, *(min(scores.rewards) for scores in earlier)])
        counted = include_excluded_episodes(self._reporter.metrics(groups), rewards, lowest_before)
        counted["seconds"] = time.perf_counter() - started_at
        metrics = {VALIDATION_PREFIX + key: value for key, value in counted.items()}
        self._log.add_evaluation(metrics, step)
        row_rewards = _row_means(rewards, counted.get(LOWEST_REWARD, 0.0))
        text = f"validation, step {step}: reward {fmean(row_rewards):.3f}"
        if "cost_bound" in counted:
            text += f"  mean cost at most {counted['cost_bound']:.3g}"
        self._display.say(text)
        return row_rewards

    def _roll_out(self, sets: Mapping[str, int], version: int) -> dict[str, list[Group]]:
        loop = self._loop
        with loop.timeline.during(LEARNER, EVALUATE):
            loop.publish_pending()
            groups_by_set = {
                name: loop.rollouts.evaluate(name, rows, version, self._timeout)
                for name, rows in sets.items()
            }
            # A warm cache would change the rounding of the next training step.
            loop.rollouts.worker.sleep()
        return groups_by_set


def _row_means(rewards: Rewards, lowest: float) -> list[float]:
    """Return each row's mean reward, in which an excluded episode counts as `lowest`."""
    return [fmean(row) for row in fill_missing_rewards(rewards, lowest)]


def _rewards_by_row(groups: list[Group], records: list[EpisodeRecord]) -> Rewards:
    by_row = defaultdict(list)
    for record in records:
        by_row[record.split, record.row].append(record.reward)
    return [by_row[group.lease.work.split, group.lease.work.row] for group in groups]
