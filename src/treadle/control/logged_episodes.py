"""The mean return of a log's episodes, and which scores it can be compared with."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from treadle.control.envs.steps import EpisodeOutcome

FILE = "data.json"  # in a model's folder


@dataclass(frozen=True)
class LoggedEpisodes:
    """A summary of a log's episodes.

    A return grows with its episode's length, so two can be compared only under the same time limit.
    """

    mean_return: float
    longest: int  # steps
    has_time_limit: bool  # which is `longest`
    has_one_length: bool  # in too many episodes for that to be chance

    @classmethod
    def of(
        cls, rewards: Sequence[np.ndarray], terminated: Sequence[bool]
    ) -> "LoggedEpisodes | None":
        """Summarise episodes, given each one's rewards and whether it terminated.

        Return None if there are none, or if they were cut off at different lengths, as a plant's
        records are.
        """
        if not len(rewards):
            return None
        lengths = [len(episode_rewards) for episode_rewards in rewards]
        longest = max(lengths)
        cut_off_lengths = {
            length for length, has_ended in zip(lengths, terminated, strict=True) if not has_ended
        }
        if any(length != longest for length in cut_off_lengths):
            return None
        return cls(
            mean_return=fmean(float(episode_rewards.sum()) for episode_rewards in rewards),
            longest=longest,
            has_time_limit=bool(cut_off_lengths),
            has_one_length=len(lengths) > 2 and min(lengths) == longest,
        )

    def is_comparable_with(self, episodes: Sequence[EpisodeOutcome]) -> bool:
        """Return whether these episodes could have been played under the log's time limit."""
        return all(self._could_hold(episode) for episode in episodes)

    def _could_hold(self, episode: EpisodeOutcome) -> bool:
        if self.has_time_limit:
            if episode.truncated:
                return episode.length == self.longest
            return episode.length <= self.longest
        if self.has_one_length:
            # Such ends may be a time limit that was logged as the task's end.
            return episode.length == self.longest
        return not episode.truncated or episode.length >= self.longest

    def write(self, folder: Path) -> None:
        """Write the summary into a model folder."""
        (folder / FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "LoggedEpisodes | None":
        """Return a model folder's summary, or None if it has none."""
        path = folder / FILE
        if not path.exists():
            return None
        return cls(**json.loads(path.read_text()))
