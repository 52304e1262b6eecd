"""The mean return of a log's episodes, and which scores it can be compared with."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from treadle.control.envs.steps import Episode

FILE = "data.json"  # in a model's folder


@dataclass(frozen=True)
class LoggedEpisodes:
    """A return grows with its episode's length, so two can be compared only under the same time limit."""

    mean_return: float
    longest: int  # steps
    has_time_limit: bool  # which is `longest`
    has_one_length: bool  # in too many episodes for that to be chance

    @classmethod
    def of(
        cls, rewards: Sequence[np.ndarray], terminated: Sequence[bool]
    ) -> "LoggedEpisodes | None":
        """Return None if there are no episodes, or if they were cut off at different lengths, as a plant's are."""
        lengths = [len(own) for own in rewards]
        cut_off = {
            length for length, has_ended in zip(lengths, terminated, strict=True) if not has_ended
        }
        if not lengths or cut_off - {max(lengths)}:
            return None
        return cls(
            mean_return=fmean(float(own.sum()) for own in rewards),
            longest=max(lengths),
            has_time_limit=bool(cut_off),
            has_one_length=len(lengths) > 2 and min(lengths) == max(lengths),
        )

    def is_comparable_with(self, episodes: Sequence[Episode]) -> bool:
        return all(map(self._could_hold, episodes))

    def _could_hold(self, episode: Episode) -> bool:
        if self.has_time_limit:
            return (
                episode.length == self.longest
                if episode.truncated
                else episode.length <= self.longest
            )
        if self.has_one_length:  # such ends may be a time limit that was logged as the task's end
            return episode.length == self.longest
        return not episode.truncated or episode.length >= self.longest

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "LoggedEpisodes | None":
        path = folder / FILE
        return cls(**json.loads(path.read_text())) if path.exists() else None
