"""Lets a deterministic run's cohorts move between workers, and survive a resume.

An environment's state cannot be saved, but it can be reached again: from the same seed, by the same
actions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.control.fragments import Experience, from_text, to_text
from treadle.runtime.groups import TRAIN, Group, Lease, Work
from treadle.runtime.rollouts import Activity, Worker, WorkerWrapper

MAX_REPLAYED_STEPS = 10_000  # after which a cohort is reset, so that reaching its state stays quick


@dataclass(frozen=True)
class EnvSnapshot:
    """All that is needed to bring a cohort to where its last rollout ended."""

    began: int  # the order of the rollout that started with a reset
    actions: dict[str, np.ndarray]  # by team, [steps since then, slots, dimensions]
    memories: dict[str, np.ndarray]  # by team, [slots, memory_size]
    digest: str  # of the observations that the actions lead to

    @classmethod
    def after(cls, lease: Lease, experience: Experience) -> "EnvSnapshot | None":
        """Return the snapshot after a rollout, or None if the cohort is due for a reset."""
        previous: EnvSnapshot | None = lease.note
        actions = {}
        memories = {}
        for name, fragment in experience.fragments.items():
            parts = [fragment.actions]
            if previous:
                parts.insert(0, previous.actions[name])
            actions[name] = np.concatenate(parts)
            if len(actions[name]) >= MAX_REPLAYED_STEPS:
                return None
            memories[name] = fragment.memory[1].copy()
        began = previous.began if previous else lease.order
        return cls(began, actions, memories, experience.digest)

    def map(self, function: Callable[[Any], Any]) -> "EnvSnapshot":
        """Return the snapshot with a function applied to each of its arrays."""
        actions = {name: function(array) for name, array in self.actions.items()}
        memories = {name: function(array) for name, array in self.memories.items()}
        return replace(self, actions=actions, memories=memories)


class CohortSource:
    """Hands out each cohort in turn, for ever."""

    def __init__(self, cohorts: int) -> None:
        self.cohorts = cohorts
        self._handed_out = 0
        # Where the rollout of each order starts, in a deterministic run. None stands for a reset.
        self.snapshots: dict[int, EnvSnapshot | None] = {}

    def next(self) -> Work:
        """Return the next cohort's rollout."""
        epoch, cohort = divmod(self._handed_out, self.cohorts)
        self._handed_out += 1
        return Work(TRAIN, cohort, epoch)

    def observe(self, group: Group) -> None:
        """Forget where a rollout started, once it is done with."""
        self.snapshots.pop(group.lease.order, None)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, as JSON."""
        snapshots: list[list[Any]] = []
        for order, snapshot in self.snapshots.items():
            if snapshot is None:
                snapshots.append([order, None])
            else:
                snapshots.append([order, vars(snapshot.map(to_text))])
        return {"handed_out": self._handed_out, "snapshots": snapshots}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned."""
        self._handed_out = state["handed_out"]
        self.snapshots = {}
        for order, fields in state["snapshots"]:
            if fields is None:
                self.snapshots[order] = None
            else:
                self.snapshots[order] = EnvSnapshot(**fields).map(from_text)


class EnvReplayWorker(WorkerWrapper):
    """Holds each rollout back until its cohort's last one has ended, and then adds the snapshot."""

    def __init__(self, worker: Worker, source: CohortSource) -> None:
        super().__init__(worker)
        self._source = source
        self._held: list[Lease] = []
        self._aborted: list[Group] = []

    def start(self, lease: Lease) -> None:
        """Hold a lease until a `poll` finds that it can begin."""
        self._held.append(lease)

    def poll(self) -> list[Group]:
        """Pass on the leases that can begin, and keep a snapshot of each rollout that has ended."""
        groups = self._aborted
        self._aborted = []
        for lease in list(self._held):
            if self._can_begin(lease):
                self._held.remove(lease)
                self._worker.start(replace(lease, note=self._snapshot_for(lease)))

        for group in self._worker.poll():
            lease = group.lease
            if lease.work.split == TRAIN and not group.dropped:
                next_order = lease.order + self._source.cohorts
                self._source.snapshots[next_order] = EnvSnapshot.after(lease, group.payload)
            groups.append(replace(group, lease=replace(lease, note=None)))
        return groups

    def _can_begin(self, lease: Lease) -> bool:
        if lease.work.split != TRAIN:
            return True
        is_cohorts_first = lease.order < self._source.cohorts
        return is_cohorts_first or lease.order in self._source.snapshots

    def _snapshot_for(self, lease: Lease) -> EnvSnapshot | None:
        if lease.work.split != TRAIN:
            return None
        return self._source.snapshots.get(lease.order)

    def abort(self, lease: Lease, reason: str) -> None:
        """Give a lease up, whether it is held here or has begun."""
        if lease in self._held:
            self._held.remove(lease)
            self._aborted.append(Group(lease, lease.version, dropped=reason))
        else:
            self._worker.abort(lease, reason)

    @property
    def activity(self) -> Activity:
        """Return the inner worker's activity. Holding a lease counts as sampling."""
        activity = self._worker.activity
        if self._held and activity == Activity.WAIT:
            return Activity.SAMPLE
        return activity
