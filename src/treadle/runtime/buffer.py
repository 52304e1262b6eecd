"""The buffer decides what may be sampled and what may be trained on. A state machine: no threads, no I/O."""

import heapq
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

from treadle.errors import RunFailed
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, Batch, Codec, Group, Lease, Work
from treadle.runtime.source import Source

MAX_LOSSES = 10  # of one piece of work, after which it is taken to be what kills its workers
STALE_SHARE = (
    0.05  # of groups that steps may leave to go stale. Dropping more would bias against slow rows
)

_lease_ids = (
    itertools.count()
)  # shared, because training and evaluation buffers feed the same workers


class Buffer:
    """Work is leased, then ready, then in the batch, until that is settled. Quick groups overtake slow ones."""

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
        self.source, self.batch_size, self.staleness = source, batch_size, staleness
        self._timeout, self._total_steps, self._clock = timeout, total_steps, clock
        self._barred: Set[str] = frozenset()  # remote workers
        self._clear()

    def _clear(self) -> None:
        self.batch = Batch([], [])  # the next one, as far as it is known
        self._leased: dict[int, Lease] = {}
        self._leased_at: Counter[int] = Counter()  # by version
        self._may_go_stale = 1.0  # groups; earned by each step and spent by each drop
        self._unrecalled: OrderedDict[int, Lease] = OrderedDict()  # oldest first
        self._again: list[tuple[int, Lease]] = []  # a heap by order: lost, or from before a restore
        self._ready: list[
            tuple[int, int, Group]
        ] = []  # a heap: what would go stale first is used first
        self._dropped: list[Group] = []
        self._orders = 0
        self._exhausted = False

    @property
    def outstanding(self) -> int:
        return len(self._leased) + len(self._ready) + len(self.batch.groups)

    def lease(self, version: int, unpublished: int = 0) -> list[Lease]:
        """As much work as can still be trained on within the staleness bound, from the last published version."""
        leases, room, version = [], self._room(version, unpublished), version - unpublished
        for _ in range(room):
            deadline = self._clock() + self._timeout
            if self._again:
                _, old = heapq.heappop(self._again)
                lease = replace(
                    old,
                    id=next(_lease_ids),
                    version=self._repeat_at(old, version),
                    deadline=deadline,
                )
            elif work := self.source.next():
                lease = Lease(next(_lease_ids), work, version, deadline, self._orders)
                self._orders += 1
            else:
                self._exhausted = True
                break
            self._leased[lease.id] = self._unrecalled[lease.id] = lease
            self._leased_at[lease.version] += 1
            leases.append(lease)
        return leases

    def _room(self, version: int, unpublished: int) -> int:
        steps = min(self.staleness + 1 - unpublished, self._total_steps - version)
        return int(steps) * self.batch_size - self.outstanding

    def _repeat_at(self, old: Lease, version: int) -> int:
        return version

    def recall(self, version: int) -> Iterator[tuple[Lease, str]]:
        """Each lease that has become useless, once, and why. Its worker is to commit it as dropped."""
        while lease := next(iter(self._unrecalled.values()), None):
            is_stale = version - lease.version > self.staleness
            if not is_stale and self._clock() < lease.deadline:
                return
            del self._unrecalled[lease.id]
            yield lease, STALE if is_stale else TIMED_OUT

    def commit(self, group: Group) -> bool:
        """Hear how a lease ended, and say whether that ends its work. A second result for a lease is ignored."""
        if (lease := self._leased.pop(group.lease.id, None)) is None:
            return False
        self._unrecalled.pop(lease.id, None)
        self._leased_at -= Counter([lease.version])
        if self._is_barred(group):
            self._repeat(lease)
            return False
        if group.dropped != LOST:
            self._hold(group)
            return True
        if lease.losses + 1 == MAX_LOSSES:
            self._repeat(replace(lease, losses=0))
            suspects = [
                lease,
                *(other for other in self._leased.values() if other.losses == lease.losses),
            ]
            raise RunFailed(
                f"Stopped, because this work was lost {MAX_LOSSES} times, with its worker or the process of its reward "
                f"or task: {', '.join(str(suspect.work) for suspect in suspects)}. One of these may be the cause."
            )
        self._repeat(replace(lease, losses=lease.losses + 1))
        return False

    def withdraw(self, workers: Set[str], started: int) -> None:
        """Lease again what they sampled, and will yet, but for the batch's groups that the learner has `started` on."""
        self._barred = workers
        for group in filter(
            self._is_barred, [*(group for *_, group in self._ready), *self.batch.groups[started:]]
        ):
            self._repeat(group.lease)
        self.batch.groups[started:] = [
            group for group in self.batch.groups[started:] if not self._is_barred(group)
        ]
        self._ready = sorted(entry for entry in self._ready if not self._is_barred(entry[-1]))

    def _is_barred(self, group: Group) -> bool:
        return not self._barred.isdisjoint(group.workers)

    def _repeat(self, lease: Lease) -> None:
        heapq.heappush(self._again, (lease.order, lease))

    def _hold(self, group: Group) -> None:
        if group.dropped:
            self._dropped.append(group)
        else:
            heapq.heappush(self._ready, (group.oldest_version, group.lease.order, group))

    def take(self, version: int) -> Batch | None:
        """Add to `batch`, and return it once it is full or the source has run out."""
        last_chance = version - self.staleness
        reserved = self._leased_at[last_chance] - max(
            0, int(self._may_go_stale)
        )  # places for those still out
        while self._ready and (places := self.batch_size - len(self.batch.groups)):
            if self._ready[0][0] > last_chance and places <= reserved:
                break
            self._use(heapq.heappop(self._ready)[-1], version)
        self.batch.dropped.extend(self._dropped)
        self._dropped = []
        return (
            self.batch if len(self.batch.groups) == self.batch_size or self._has_run_out else None
        )

    def _use(self, group: Group, version: int) -> None:
        if not group.dropped and version - group.oldest_version > self.staleness:
            group.dropped = STALE
        (self.batch.dropped if group.dropped else self.batch.groups).append(group)

    @property
    def _has_run_out(self) -> bool:
        return self._exhausted and not (self._leased or self._again or self._ready)

    def settle(self) -> None:
        """The batch is used and accounted for."""
        for group in self.batch.ended:
            self.source.observe(group)
        earned = STALE_SHARE * len(self.batch.groups) - sum(
            group.dropped == STALE for group in self.batch.dropped
        )
        most = max(1, self.batch_size / 4)
        self._may_go_stale = max(-most, min(self._may_go_stale + earned, most))
        self.batch = Batch([], [])

    def can_save(self, version: int) -> bool:
        return True

    def state(self, version: int, codec: Codec) -> dict[str, Any]:
        """Groups from older weights are saved whole. All else that is not settled is saved as work to do again."""
        ended = [*(group for *_, group in self._ready), *self._dropped, *self.batch.ended]
        again = [
            *self._unended(),
            *(group.lease for group in ended if group.lease.version == version),
        ]
        return {
            "source": self.source.state(),
            "orders": self._orders,
            "again": [[lease.order, lease.work] for lease in again],
            "ended": [
                vars(g)
                | {
                    "lease": [g.lease.order, g.lease.work, g.lease.version],
                    "payload": codec.encode(g.payload),
                }
                for g in ended
                if g.lease.version < version
            ],
        }

    def _unended(self) -> list[Lease]:
        return [*self._leased.values(), *(lease for _, lease in self._again)]

    def restore(self, state: dict[str, Any], version: int, codec: Codec) -> None:
        def lease(order: int, work: list[Any], version: int = version) -> Lease:
            return Lease(next(_lease_ids), Work(*work), version, math.inf, order)

        self._clear()
        self.source.restore(state["source"])
        self._orders = state["orders"]
        for saved in state["again"]:
            self._repeat(lease(*saved))
        for saved in state["ended"]:
            self._hold(
                Group(
                    **saved
                    | {"lease": lease(*saved["lease"]), "payload": codec.decode(saved["payload"])}
                )
            )
        self.withdraw(self._barred, 0)


class OrderedBuffer(Buffer):
    """Neither time nor faults decide anything: each piece of work has one version and one step, from its order alone.

    So nothing overtakes, and a dropped group is not replaced but leaves its batch smaller.
    """

    def _room(self, version: int, unpublished: int) -> int:
        # It leases past the last step too, or a run that is made longer would differ from one that always was.
        return (self.staleness + 1) * self.batch_size - self.outstanding - self._dropped_in_batch

    @property
    def _dropped_in_batch(self) -> int:
        """Their room is the next version's, also if the update fails and a checkpoint has to lease lost work."""
        return self.batch_size - len(self.batch.groups) if self.batch.groups else 0

    def _repeat_at(self, old: Lease, version: int) -> int:
        return old.version

    def _hold(self, group: Group) -> None:
        if group.dropped == TIMED_OUT:
            self._repeat(group.lease)
            raise RunFailed(
                f"Stopped, because {group.lease.work} outlasted group_timeout, and a deterministic run drops nothing "
                "for being slow. Raise group_timeout."
            )
        heapq.heappush(self._ready, (0, group.lease.order, group))

    def take(self, version: int) -> Batch | None:
        due = heapq.nsmallest(
            self.batch_size, [*(o for _, o, _ in self._ready), *(x.order for x in self._unended())]
        )
        is_whole = len(due) == self.batch_size or self._exhausted
        if is_whole and not any(lease.order in due for lease in self._unended()):
            for _ in due:
                self._use(heapq.heappop(self._ready)[-1], version)
        return self.batch if self.batch.groups or self._has_run_out else None

    def can_save(self, version: int) -> bool:
        """A checkpoint holds one version, so work for the older ones must have ended."""
        return all(lease.version == version for lease in self._unended())
