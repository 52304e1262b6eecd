"""Adds up what the episodes of a file came to."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from treadle.algorithms.statistics import interval
from treadle.tasks.data.episode_format import RolloutEpisode


class Tally:
    """Keeps a few numbers for each row. Rows are the independent draws, so intervals use rows."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._excluded = Counter[str]()  # by cause
        # These have a mean for each row with a scored episode.
        self._rewards_by_task: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._pass_rates = array("d")
        self._thresholds: set[float] = set()

    def add(self, episodes: Sequence[RolloutEpisode]) -> None:
        """Count the episodes of one row."""
        self._counts["rows"] += 1
        self._counts["episodes"] += len(episodes)
        self._counts["held_out_rows"] += episodes[0].held_out
        self._counts["rows_with_a_pass"] += any(episode.passed for episode in episodes)
        for episode in episodes:
            self._counts["truncated"] += episode.end_reason == "truncated"
            self._counts["with_masked_secrets"] += any(
                context.tokenizer_id != "" and not context.tokens for context in episode.contexts
            )
            if episode.excluded:
                self._excluded[episode.excluded] += 1

        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        if rewards:
            self._rewards_by_task[episodes[0].task].append(fmean(rewards))
            self._pass_rates.append(sum(episode.passed for episode in episodes) / len(rewards))
            self._thresholds.add(episodes[0].pass_threshold)

    def as_json(self) -> dict[str, Any]:
        """Return the counts, and the means over the episodes that have a reward."""
        by_task = self._rewards_by_task
        rewards = [reward for task_rewards in by_task.values() for reward in task_rewards]
        by_row: dict[str, Sequence[float]] = {"reward": rewards, "pass_rate": self._pass_rates}
        by_row |= {f"task/{task}/reward": by_task[task] for task in sorted(by_task) if task}
        return {
            **self._counts,
            "excluded": dict(self._excluded.most_common()),
            "pass_thresholds": sorted(self._thresholds),
            **{key: fmean(values) if values else None for key, values in by_row.items()},
            "intervals": {key: interval(values) for key, values in by_row.items()},
        }
