"""Lets the run's own workers on Ray sample beside the remote ones."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.remote.coordinator import Coordinator
from treadle.runtime.groups import LOST, Group, Lease
from treadle.runtime.rollouts import Worker

# No remote worker can have this name, because of its brackets.
LOCAL_NAME = "(local)"


class LocalWorkers:
    """Presents all workers on Ray to the dispatcher as one more worker, which costs nothing.

    They are trusted and compute their own rewards, so their groups are not validated.
    """

    def __init__(self, worker: Worker, coordinator: Coordinator) -> None:
        self._worker = worker
        self._dispatcher = coordinator.dispatcher
        self._lock = coordinator.lock
        self._state = self._dispatcher.join(LOCAL_NAME, price=0.0)
        self._state.can_fall_silent = False
        # The leases that the workers have been given. Each has its attempt's id as its own.
        self._started: dict[int, Lease] = {}

    def poll(self, version: int, open_leases: Mapping[int, Lease]) -> list[Group]:
        """Do what a heartbeat does for a remote worker, and return the groups that have ended.

        `version` is the newest. Workers on Ray fetch it before they sample, so they count as
        having it. `open_leases` has the leases by id, as the buffer granted them.
        """
        groups = self._worker.poll()
        ended = []
        with self._lock:
            self._dispatcher.record_heartbeat(self._state, version)
            for group in groups:
                attempt_id = group.lease.id
                self._started.pop(attempt_id, None)
                lease = self._dispatcher.complete(self._state, attempt_id)
                if lease is not None:
                    ended.append(replace(group, lease=open_leases[lease.id]))
            self._dispatcher.assign(self._state)
            assigned = {
                attempt_id: replace(open_leases[attempt.lease.id], id=attempt_id)
                for attempt_id, attempt in self._state.attempts.items()
            }

        for attempt_id in self._started.keys() - assigned.keys():
            self._worker.abort(self._started[attempt_id], LOST)
        for attempt_id in assigned.keys() - self._started.keys():
            self._worker.start(assigned[attempt_id])
        self._started = assigned
        return ended
