"""Lets a deterministic run's cohorts change hands, between workers and across a resume.

An environment's state cannot be saved, but it can be reached again: from the same seed, by the same actions.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.control.fragments import Experience, from_text, to_text
from treadle.runtime.groups import TRAIN, Group, Lease, Work
from treadle.runtime.rollouts import Activity, Worker

LONGEST_TRAIL = (
    10_000  # steps, after which a cohort is reset, so that finding its state again stays quick
)


@dataclass(frozen=True)
class EnvSnapshot:
    began: int  # the order of the rollout that started with a reset
    actions: dict[str, np.ndarray]  # by team: [steps since then, lanes, ...]
    memories: dict[str, np.ndarray]
    digest: str  # of the observations that they lead to

    @classmethod
    def after(cls, lease: Lease, experience: Experience) -> "EnvSnapshot | None":
        before, fragments = lease.note, experience.fragments
        earlier = {name: [before.actions[name]] if before else [] for name in fragments}
        actions = {
            name: np.concatenate([*earlier[name], fragment.actions])
            for name, fragment in fragments.items()
        }
        if any(len(own) >= LONGEST_TRAIL for own in actions.values()):
            return None
        memories = {name: fragment.memory[1].copy() for name, fragment in fragments.items()}
        return cls(before.began if before else lease.order, actions, memories, experience.digest)

    def map(self, function: Any) -> "EnvSnapshot":
        actions, memories = (
            {name: function(x) for name, x in own.items()} for own in (self.actions, self.memories)
        )
        return replace(self, actions=actions, memories=memories)


class CohortSource:
    """Each cohort in turn, for ever."""

    def __init__(self, cohorts: int) -> None:
        self.cohorts, self._handed_out = cohorts, 0
        self.bookmarks: dict[
            int, EnvSnapshot | None
        ] = {}  # where each order's rollout starts; None for a reset

    def next(self) -> Work:
        lap, cohort = divmod(self._handed_out, self.cohorts)
        self._handed_out += 1
        return Work(TRAIN, cohort, lap)

    def observe(self, group: Group) -> None:
        self.bookmarks.pop(group.lease.order, None)

    def state(self) -> dict[str, Any]:
        bookmarks = [
            [order, mark and vars(mark.map(to_text))] for order, mark in self.bookmarks.items()
        ]
        return {"handed_out": self._handed_out, "bookmarks": bookmarks}

    def restore(self, state: dict[str, Any]) -> None:
        self._handed_out = state["handed_out"]
        self.bookmarks = {
            order: mark and EnvSnapshot(**mark).map(from_text) for order, mark in state["bookmarks"]
        }


class EnvReplayWorker:
    """A worker that holds each rollout back until its cohort's last has ended, and then adds the bookmark."""

    def __init__(self, worker: Worker, source: CohortSource) -> None:
        self._worker, self._source = worker, source
        self._held: list[Lease] = []
        self._aborted: list[Group] = []

    def start(self, lease: Lease) -> None:
        self._held.append(lease)

    def refresh_weights(self) -> None:
        self._worker.refresh_weights()

    def poll(self) -> list[Group]:
        source, (ended, self._aborted) = self._source, (self._aborted, [])
        for lease in list(self._held):
            is_rollout = lease.work.split == TRAIN
            if not is_rollout or lease.order < source.cohorts or lease.order in source.bookmarks:
                self._held.remove(lease)
                self._worker.start(
                    replace(lease, note=source.bookmarks.get(lease.order) if is_rollout else None)
                )
        for group in self._worker.poll():
            if group.lease.work.split == TRAIN and not group.dropped:
                source.bookmarks[group.lease.order + source.cohorts] = EnvSnapshot.after(
                    group.lease, group.payload
                )
            ended.append(replace(group, lease=replace(group.lease, note=None)))
        return ended

    def abort(self, lease: Lease, reason: str) -> None:
        if lease in self._held:
            self._held.remove(lease)
            self._aborted.append(Group(lease, lease.version, dropped=reason))
        else:
            self._worker.abort(lease, reason)

    @property
    def activity(self) -> Activity:
        activity = self._worker.activity
        return Activity.SAMPLE if self._held and activity == Activity.WAIT else activity

    @property
    def saturated(self) -> bool:
        return self._worker.saturated

    def sleep(self) -> None:
        self._worker.sleep()
