"""The buffer decides what may be sampled, and what may be trained on.

A group's staleness is the learner's version minus the oldest version that sampled the group. The
buffer bounds it twice. `lease` admits only as much work as can be trained on in time, and `take`
drops a group that has become too stale all the same.

It is a state machine, with no threads and no I/O. Each piece of work goes from leased to ready to
the batch, and ends when that batch is settled.
"""

import heapq
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.errors import RunFailed
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, Batch, Codec, Group, Lease, Work
from treadle.runtime.source import Source

# Work that is lost this many times is taken to be what kills its workers.
MAX_TIMES_LOST = 10
# The share of groups that steps may leave to go stale. More would be a bias against slow rows.
STALE_SHARE = 0.05

# Ids are unique in the process, because training and evaluation buffers feed the same workers.
_lease_ids = itertools.count()


class ReadyGroup(NamedTuple):
    """An entry of the heap of finished groups. The one with the lowest priority is used first."""

    priority: int
    order: int
    group: Group


class Buffer:
    """Leases work and fills batches within a staleness bound. Quick groups overtake slow ones."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        timeout: float,
        staleness: int = 0,
        total_steps: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.source = source
        self.batch_size = batch_size  # groups
        self.staleness = staleness  # versions
        self._timeout = timeout  # seconds, for each lease
        self._total_steps = total_steps
        self._clock = clock
        self._barred_workers: Set[str] = frozenset()
        self._clear()

    def _clear(self) -> None:
        # The next batch, as far as it is known.
        self.batch = Batch([], [])
        self._leased: dict[int, Lease] = {}
        self._leases_by_version: Counter[int] = Counter()
        # The leases that `recall` has not given out yet, with the oldest first.
        self._unrecalled: OrderedDict[int, Lease] = OrderedDict()
        # A heap by order, of work that was lost or was open when a checkpoint was saved.
        self._to_repeat: list[tuple[int, Lease]] = []
        self._ready: list[ReadyGroup] = []
        self._dropped: list[Group] = []
        # How many slow groups a step may leave behind. Steps earn this, and stale groups spend it.
        self._stale_allowance = 1.0
        self._next_order = 0
        self._is_source_exhausted = False

    @property
    def outstanding(self) -> int:
        """Count the groups that are being sampled, or wait to be trained on."""
        return len(self._leased) + len(self._ready) + len(self.batch.groups)

    def lease(self, version: int, unpublished: int = 0) -> list[Lease]:
        """Lease as much work as can still be trained on within the staleness bound.

        The learner is at `version`, and the workers lack its last `unpublished` updates.
        """
        leases = []
        for _ in range(self._room(version, unpublished)):
            lease = self._next_lease(version - unpublished)
            if lease is None:
                self._is_source_exhausted = True
                break
            self._leased[lease.id] = lease
            self._unrecalled[lease.id] = lease
            self._leases_by_version[lease.version] += 1
            leases.append(lease)
        return leases

    def _room(self, version: int, unpublished: int) -> int:
        """Return how many more groups may be outstanding. This is the first bound on staleness."""
        steps_ahead = min(self.staleness + 1 - unpublished, self._total_steps - version)
        return int(steps_ahead) * self.batch_size - self.outstanding

    def _next_lease(self, version: int) -> Lease | None:
        """Lease work that has to be repeated, or else new work from the source."""
        deadline = self._clock() + self._timeout
        if self._to_repeat:
            _, earlier = heapq.heappop(self._to_repeat)
            version = self._version_to_repeat_at(earlier, version)
            return replace(earlier, id=next(_lease_ids), version=version, deadline=deadline)
        work = self.source.next()
        if work is None:
            return None
        lease = Lease(next(_lease_ids), work, version, deadline, order=self._next_order)
        self._next_order += 1
        return lease

    def _version_to_repeat_at(self, earlier: Lease, newest_version: int) -> int:
        """Repeat work at the newest version. `OrderedBuffer` keeps the earlier one."""
        return newest_version

    def recall(self, version: int) -> Iterator[tuple[Lease, str]]:
        """Yield each lease that has become useless, once, with the reason.

        Its worker is to abort it, and to commit it as dropped.
        """
        while self._unrecalled:
            oldest = next(iter(self._unrecalled.values()))
            if version - oldest.version > self.staleness:
                reason = STALE
            elif self._clock() >= oldest.deadline:
                reason = TIMED_OUT
            else:
                return
            del self._unrecalled[oldest.id]
            yield oldest, reason

    def commit(self, group: Group) -> bool:
        """Take the result of a lease, and say whether its work has ended with that.

        Lost work has not ended, since it is leased again. A second result for a lease is ignored.
        """
        lease = self._leased.pop(group.lease.id, None)
        if lease is None:
            return False
        self._unrecalled.pop(lease.id, None)
        self._leases_by_version -= Counter([lease.version])
        if self._is_barred(group):
            self._repeat(lease)
            return False
        if group.dropped == LOST:
            self._repeat_lost(lease)
            return False
        self._hold(group)
        return True

    def _hold(self, group: Group) -> None:
        """Keep a finished group for `take`. The one that would go stale first is used first."""
        if group.dropped:
            self._dropped.append(group)
        else:
            heapq.heappush(self._ready, ReadyGroup(group.oldest_version, group.lease.order, group))

    def _repeat(self, lease: Lease) -> None:
        heapq.heappush(self._to_repeat, (lease.order, lease))

    def _repeat_lost(self, lease: Lease) -> None:
        if lease.times_lost + 1 < MAX_TIMES_LOST:
            self._repeat(replace(lease, times_lost=lease.times_lost + 1))
            return
        self._repeat(replace(lease, times_lost=0))
        lost_as_often = [
            other for other in self._leased.values() if other.times_lost == lease.times_lost
        ]
        suspects = ", ".join(str(suspect.work) for suspect in [lease, *lost_as_often])
        raise RunFailed(
            f"Stopped, because this work was lost {MAX_TIMES_LOST} times, with its worker or the "
            f"process of its reward or task: {suspects}. One of these may be the cause."
        )

    def take(self, version: int) -> Batch | None:
        """Move ready groups into `batch`. Return it once it is full or the source has run out."""
        # Groups of the oldest allowed version will be too stale after this step. So the batch keeps
        # a place for each one that is still being sampled, less the few that may go stale.
        oldest_allowed = version - self.staleness
        reserved = self._leases_by_version[oldest_allowed] - max(0, int(self._stale_allowance))
        while self._ready and len(self.batch.groups) < self.batch_size:
            free_places = self.batch_size - len(self.batch.groups)
            can_wait = self._ready[0].group.oldest_version > oldest_allowed
            if can_wait and free_places <= reserved:
                break
            self._add_to_batch(heapq.heappop(self._ready).group, version)
        self.batch.dropped.extend(self._dropped)
        self._dropped = []
        if len(self.batch.groups) == self.batch_size or self._has_run_out:
            return self.batch
        return None

    def _add_to_batch(self, group: Group, version: int) -> None:
        """Add a group, as dropped if it is too old. This is the second bound on staleness."""
        if not group.dropped and version - group.oldest_version > self.staleness:
            group.dropped = STALE
        if group.dropped:
            self.batch.dropped.append(group)
        else:
            self.batch.groups.append(group)

    @property
    def _has_run_out(self) -> bool:
        return self._is_source_exhausted and not (self._leased or self._to_repeat or self._ready)

    def settle(self) -> None:
        """End the batch once it has been trained on, and tell the source how its work went."""
        for group in self.batch.ended:
            self.source.observe(group)
        stale_groups = [group for group in self.batch.dropped if group.dropped == STALE]
        earned = STALE_SHARE * len(self.batch.groups) - len(stale_groups)
        limit = max(1, self.batch_size / 4)
        self._stale_allowance = max(-limit, min(self._stale_allowance + earned, limit))
        self.batch = Batch([], [])

    def withdraw(self, barred_workers: Set[str], groups_started: int) -> None:
        """Lease again all that these remote workers have sampled, and all that they will yet.

        The learner has started on the batch's first `groups_started` groups, so those stay.
        """
        if barred_workers != self._barred_workers:
            self._barred_workers = frozenset(barred_workers)
            self._repeat_barred_groups(groups_started)

    def _repeat_barred_groups(self, groups_started: int) -> None:
        not_started = self.batch.groups[groups_started:]
        for group in [*self._ready_groups(), *not_started]:
            if self._is_barred(group):
                self._repeat(group.lease)
        self.batch.groups[groups_started:] = [
            group for group in not_started if not self._is_barred(group)
        ]
        self._ready = sorted(entry for entry in self._ready if not self._is_barred(entry.group))

    def _is_barred(self, group: Group) -> bool:
        return not self._barred_workers.isdisjoint(group.workers)

    def _ready_groups(self) -> list[Group]:
        return [entry.group for entry in self._ready]

    def _unfinished_leases(self) -> list[Lease]:
        return [*self._leased.values(), *(lease for _, lease in self._to_repeat)]

    def can_save(self, version: int) -> bool:
        """Return True. Only `OrderedBuffer` has moments at which it cannot be saved."""
        return True

    def state(self, version: int, codec: Codec) -> dict[str, Any]:
        """Return JSON for a checkpoint of that version.

        Groups from older weights are saved whole, because the checkpoint could not sample them
        again. All else that is not settled is saved as work to repeat.
        """
        to_repeat = self._unfinished_leases()
        saved_groups = []
        for group in [*self._ready_groups(), *self._dropped, *self.batch.ended]:
            lease = group.lease
            if lease.version == version:
                to_repeat.append(lease)
                continue
            saved = dict(vars(group))
            saved["lease"] = [lease.order, lease.work, lease.version]
            saved["payload"] = codec.encode(group.payload)
            saved_groups.append(saved)
        return {
            "source": self.source.state(),
            "orders": self._next_order,
            "again": [[lease.order, lease.work] for lease in to_repeat],
            "ended": saved_groups,
        }

    def restore(self, state: dict[str, Any], version: int, codec: Codec) -> None:
        """Go back to what `state` returned at that version."""
        self._clear()
        self.source.restore(state["source"])
        self._next_order = state["orders"]
        for order, work in state["again"]:
            self._repeat(_restored_lease(order, work, version))
        for saved in state["ended"]:
            fields = dict(saved)
            fields["lease"] = _restored_lease(*saved["lease"])
            fields["payload"] = codec.decode(saved["payload"])
            self._hold(Group(**fields))
        self._repeat_barred_groups(groups_started=0)


def _restored_lease(order: int, work: list[Any], version: int) -> Lease:
    return Lease(next(_lease_ids), Work(*work), version, deadline=math.inf, order=order)
