"""Training again on earlier groups, and keeping episodes in a strategy's memory for that."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, PositiveInt, TypeAdapter

from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.trajectory import Origin, Trajectory

_EPISODE = TypeAdapter(Trajectory)


def dump_episode(episode: Trajectory) -> Any:
    """Return an episode as JSON, without the notices that the user has been given already."""
    return _EPISODE.dump_python(replace(episode, notices=[]), mode="json")


def load_episodes(dumped: list[Any], origin: Origin) -> list[Trajectory]:
    """Return episodes that `dump_episode` wrote, with a new origin."""
    return [replace(_EPISODE.validate_python(episode), origin=origin) for episode in dumped]


def remember(memory: dict[str, Any], row: int, value: Any, *, max_rows: int) -> None:
    """Store a row's value as the newest, and forget the oldest rows beyond `max_rows`."""
    memory.pop(str(row), None)
    memory[str(row)] = value
    for old_row in list(memory)[:-max_rows]:
        del memory[old_row]


def shared_places(share: float, places: int) -> int:
    """Return a share of a round's places: at least one, but never all."""
    return min(max(1, int(share * places)), places - 1)


@dataclass
class Replay(Strategy):
    """Fills part of each batch with recent groups that had something to teach.

    They keep the sampler's log-probabilities, so the importance weights correct for their age.
    """

    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    steps: PositiveInt = 2  # for which a group can be repeated

    def supply(self, places: int) -> list[Assignment]:
        """Repeat some groups once a step, also if a filter asks for more rounds."""
        if not self.memory.pop("is_due", False):
            return []
        recent = {}
        for row, (stored_at, episodes) in self.memory["groups"].items():
            if self.run_context.history.step - stored_at < self.steps:
                recent[row] = episodes
        count = min(shared_places(self.share, places), len(recent))
        assignments = []
        for row in self.run_context.random(self.name).sample(list(recent), count):
            episodes = load_episodes(recent[row], Origin.REPLAYED)
            assignments.append(self.run_context.assign(int(row), episodes))
        return assignments

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Store the groups whose advantages differ, and those of a single episode."""
        groups = self.memory.setdefault("groups", {})
        self.memory["is_due"] = True
        step = self.run_context.history.step
        max_rows = self.steps * self.run_context.rows_per_step
        for assignment, episodes in outcomes:
            kept = [episode for episode in episodes if not episode.left_out]
            is_single = len(kept) == len(episodes) == 1
            if is_single or _advantages_differ(kept):
                dumped = [dump_episode(episode) for episode in kept]
                remember(groups, assignment.row, [step, dumped], max_rows=max_rows)


def _advantages_differ(episodes: list[Trajectory]) -> bool:
    advantages = {(episode.advantage, *episode.role_advantages.values()) for episode in episodes}
    return len(advantages) > 1
