"""The run's own workers on Ray, as one more member of the pool."""

from dataclasses import replace

from treadle.remote.coordinator import Coordinator
from treadle.runtime.groups import LOST, Group, Lease
from treadle.runtime.rollouts import Worker

NAME = "(local)"  # which no remote worker can have


class LocalMember:
    """They are trusted, score for themselves, and fetch a version before they start on its leases."""

    def __init__(self, worker: Worker, coordinator: Coordinator) -> None:
        self._worker, self._dispatcher, self._lock = (
            worker,
            coordinator.dispatcher,
            coordinator.lock,
        )
        self._member, self._started = (
            self._dispatcher.join(NAME, 0.0),
            dict[int, Lease](),
        )  # by ticket
        self._member.can_fall_silent = False

    def turn(self, version: int, leases: dict[int, Lease]) -> list[Group]:
        """`leases` has the open ones, as the buffer gave them."""
        groups, ended, member = self._worker.poll(), [], self._member
        with self._lock:
            self._dispatcher.observe(member, version)
            for group in groups:
                self._started.pop(ticket := group.lease.id, None)
                if lease := self._dispatcher.take_back(member, ticket):
                    ended.append(replace(group, lease=leases[lease.id]))
            self._dispatcher.deal(member)
            due = {
                ticket: replace(leases[own.lease.id], id=ticket)
                for ticket, own in member.tickets.items()
            }
        for ticket in self._started.keys() - due.keys():
            self._worker.abort(self._started[ticket], LOST)
        for ticket in due.keys() - self._started.keys():
            self._worker.start(due[ticket])
        self._started = due
        return ended
