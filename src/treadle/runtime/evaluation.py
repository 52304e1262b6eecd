"""Scores the policy on held-out sets during a run. That is a rollout like any other."""

import time
from collections import defaultdict
from collections.abc import Mapping

from treadle.runtime.groups import Group
from treadle.runtime.loop import Loop
from treadle.runtime.metrics.held_out import Rewards, evaluation_metrics
from treadle.runtime.metrics.timeline import EVALUATE, LEARNER, OTHER
from treadle.runtime.reporting import Display, Reporter, RunLog
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder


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
        started_at = time.perf_counter()
        step = self._loop.version
        groups_by_set = self._roll_out()
        all_groups = [group for groups in groups_by_set.values() for group in groups]
        records = self._log.add_episodes(all_groups)

        results = {
            name: (self._reporter.metrics(groups), _rewards_by_row(groups, records))
            for name, groups in groups_by_set.items()
        }
        metrics = evaluation_metrics(results, self._log.last_evaluation)
        metrics["eval_seconds"] = time.perf_counter() - started_at
        self._log.add_evaluation(metrics)
        for group in all_groups:
            clip = self._reporter.clip(group)
            if clip:
                self._folder.keep_clip(step, clip)
        self._display.show_evaluation(step, metrics)

    def _roll_out(self) -> dict[str, list[Group]]:
        loop = self._loop
        loop.timeline.mark(LEARNER, EVALUATE)
        loop.publish_pending()
        groups_by_set = {
            name: loop.rollouts.evaluate(name, rows, loop.version, self._timeout)
            for name, rows in self.eval_sets.items()
        }
        # A warm cache would change the rounding of the next training step.
        loop.rollouts.worker.sleep()
        loop.timeline.mark(LEARNER, OTHER)
        return groups_by_set


def _rewards_by_row(groups: list[Group], records: list[EpisodeRecord]) -> Rewards:
    by_row = defaultdict(list)
    for record in records:
        by_row[record.split, record.row].append(record.reward)
    return [by_row[group.lease.work.split, group.lease.work.row] for group in groups]
