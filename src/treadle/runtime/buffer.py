"""The buffer decides what may be sampled and what may be trained on. A state machine: no threads, no I/O."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.runtime.groups import Batch, Group, Lease, Work
from treadle.runtime.source import Source

_lease_ids = itertools.count()  # shared, because training and evaluation buffers feed the same worker


class Buffer:
    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        timeout: float,
        staleness: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.source, self.batch_size, self.staleness = source, batch_size, staleness
        self._timeout, self._clock = timeout, clock
        self._leased: dict[int, Lease] = {}
        self._ready: list[Group] = []
        self._dropped: list[Group] = []
        self._unfinished: deque[Work] = deque()  # from before a restore; goes out first
        self._taken = Batch([], [])  # until it is settled
        self._exhausted = False

    @property
    def ready(self) -> int:
        return len(self._ready)

    def lease(self, version: int) -> list[Lease]:
        """As much new work as can still be trained on within the staleness bound."""
        leases = []
        while len(self._leased) + len(self._ready) < (self.staleness + 1) * self.batch_size:
            work = self._unfinished.popleft() if self._unfinished else self.source.next()
            if work is None:
                self._exhausted = True
                break
            lease = Lease(next(_lease_ids), work, version, self._clock() + self._timeout)
            self._leased[lease.id] = lease
            leases.append(lease)
        return leases

    def commit(self, group: Group) -> None:
        """Accept a lease's result. A second result, or one that comes after its lease expired, is ignored."""
        if self._leased.pop(group.lease.id, None) is None:
            return
        (self._dropped if group.dropped else self._ready).append(group)

    def expire(self) -> list[Lease]:
        """Drop the leases that are past their deadline, and return them."""
        now = self._clock()
        late = [lease for lease in self._leased.values() if lease.deadline <= now]
        for lease in late:
            self.commit(Group(lease, lease.version, dropped="group_timeout"))
        return late

    def take(self, version: int) -> Batch | None:
        """A full batch in lease order, a smaller or empty one once the source has run out, or None for now."""
        waiting, self._ready = sorted(self._ready, key=lambda group: group.lease.id), []
        for group in waiting:
            if version - group.oldest_version > self.staleness:
                self._dropped.append(replace(group, dropped="stale"))
            else:
                self._ready.append(group)
        if len(self._ready) < self.batch_size and (self._leased or not self._exhausted):
            return None
        self._taken = Batch(self._ready[: self.batch_size], self._dropped)
        self._ready, self._dropped = self._ready[self.batch_size :], []
        return self._taken

    def settle(self) -> None:
        """The batch that was taken last is used and accounted for."""
        for group in self._taken.ended:
            self.source.hear(group)
        self._taken = Batch([], [])

    def state(self) -> dict[str, Any]:
        """Whatever is not settled is saved as work to do again, so that no row is skipped."""
        groups = [*self._ready, *self._dropped, *self._taken.ended]
        leases = sorted([*self._leased.values(), *(group.lease for group in groups)], key=lambda lease: lease.id)
        return {"source": self.source.state(), "unfinished": [*(lease.work for lease in leases), *self._unfinished]}

    def restore(self, state: dict[str, Any]) -> None:
        self.source.restore(state["source"])
        self._unfinished = deque(Work(*work) for work in state["unfinished"])
