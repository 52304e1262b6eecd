"""What an evaluation has found: each row's replies and rewards, and their means."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from treadle.algorithms.statistics import interval, pass_at
from treadle.config.recipe import EvalRecipe
from treadle.errors import RunFailed
from treadle.lm.metrics.records import end_reason
from treadle.lm.metrics.reporting import metrics
from treadle.lm.trajectory import Trajectory, scored, trajectories
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.metrics.held_out import (
    fill_missing_rewards,
    include_excluded_episodes,
    lowest_reward,
)
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import IMAGE_MARK, as_messages


class ScoredEpisode(NamedTuple):
    """One episode, as a person reads it."""

    row: int  # counted from 0, among the rows that were scored
    place: str
    prompt: str
    answer: str | None
    reply: str
    reward: float | None  # None if the episode was excluded
    is_right: bool
    end_reason: str


@dataclass(frozen=True)
class ScoredRows:
    """The rows of an evaluation, each with its group of episodes."""

    recipe: EvalRecipe
    examples: Sequence[Example]
    groups: list[Group]
    # The least reward that counts as right.
    threshold: float
    # The metrics on training rows that were scored or left out.
    overlap: Metrics

    def at_places(self, places: Collection[str]) -> "ScoredRows":
        """Return only the rows that stand at these places."""
        kept = [index for index, example in enumerate(self.examples) if example.place in places]
        examples = [self.examples[index] for index in kept]
        return replace(self, examples=examples, groups=[self.groups[index] for index in kept])

    @cached_property
    def row_rewards(self) -> list[float]:
        """Each row's mean reward.

        An excluded episode counts as the lowest reward, so losing the hard rows raises no score.
        """
        rewards = self._episode_rewards
        if all(reward is None for row in rewards for reward in row):
            raise RunFailed("No episode could be scored. See the warnings above.")
        return [fmean(row) for row in fill_missing_rewards(rewards, lowest_reward(rewards))]

    @cached_property
    def _episode_rewards(self) -> list[list[float | None]]:
        """For each row, its rewards with None for an excluded episode."""
        rewards: list[list[float | None]] = []
        for group in self.groups:
            row = [episode.reward for episode in scored(group) if episode.reward is not None]
            rewards.append([*row, *[None] * (self.recipe.samples - len(row))])
        return rewards

    def summary(self) -> Metrics:
        """Return the mean reward and pass@k, each with its interval over the rows."""
        samples = self.recipe.samples
        rewards = self._episode_rewards
        passes = [sum(map(self._is_right, row)) for row in rewards]
        by_row = {"reward": self.row_rewards}
        powers_of_two = [2**power for power in range(samples.bit_length())]
        for k in sorted({samples, *powers_of_two}):
            by_row[f"pass@{k}"] = [pass_at(k, samples, passed) for passed in passes]
        return {
            "samples": samples,
            "temperature": self.recipe.temperature_in_effect,
            "pass_threshold": self.threshold,
            **self.overlap,
            "rows": len(self.groups),
            "scored_rows": sum(row[0] is not None for row in rewards),
            **include_excluded_episodes(metrics(self.groups), rewards),
            **{key: fmean(values) for key, values in by_row.items()},
            "intervals": {key: interval(values) for key, values in by_row.items()},
        }

    @cached_property
    def episodes(self) -> list[list[ScoredEpisode]]:
        """For each row, its episodes. Every row has at least one."""
        rows = enumerate(zip(self.examples, self.groups, strict=True))
        return [list(self._episodes_of(row, example, group)) for row, (example, group) in rows]

    def _episodes_of(self, row: int, example: Example, group: Group) -> Iterator[ScoredEpisode]:
        answer = None if example.answer is None else example.reference_text()
        with_score = set(map(id, scored(group)))
        for episode in trajectories(group) or [Trajectory()]:
            reward = episode.reward if id(episode) in with_score else None
            yield ScoredEpisode(
                row=row,
                place=example.place,
                prompt=_prompt_text(example, episode),
                answer=answer,
                reply=episode.last_reply if episode.calls else "",
                reward=reward,
                is_right=self._is_right(reward),
                end_reason=end_reason(episode, group),
            )

    def _is_right(self, reward: float | None) -> bool:
        return reward is not None and reward >= self.threshold


def _prompt_text(example: Example, episode: Trajectory) -> str:
    """Return the row's last message or, where a task writes the prompts, the task's first."""
    if example.prompt:
        messages = as_messages(example.prompt)[::-1]
    else:
        messages = next(iter(episode.conversations.values()), episode.messages)
    texts = (message["content"] for message in messages if message["role"] == "user")
    return str(next(texts, "")).replace(IMAGE_MARK, "[image] ")
