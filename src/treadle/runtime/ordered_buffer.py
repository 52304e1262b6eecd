"""The buffer of a deterministic run, in which neither time nor faults decide anything."""

import heapq

from treadle.errors import RunFailed
from treadle.runtime.buffer import Buffer, ReadyGroup
from treadle.runtime.groups import TIMED_OUT, Batch, Group, Lease


class OrderedBuffer(Buffer):
    """Gives each piece of work one version and one step, which follow from its order alone.

    So no group overtakes another, and a dropped group is not replaced but leaves its batch smaller.
    """

    def _room(self, version: int, unpublished: int) -> int:
        # It leases past the last step too. Otherwise a run that is made longer later would differ
        # from one that was long from the start.
        return (self.staleness + 1) * self.batch_size - self.outstanding - self._empty_places

    @property
    def _empty_places(self) -> int:
        """Count the places that dropped groups have left in a batch that has been taken.

        They are not leased again until the batch is settled, even if the update fails. That room
        belongs to the next version.
        """
        if not self.batch.groups:
            return 0
        return self.batch_size - len(self.batch.groups)

    def _version_to_repeat_at(self, earlier: Lease, newest_version: int) -> int:
        return earlier.version

    def _hold(self, group: Group) -> None:
        if group.dropped == TIMED_OUT:
            self._repeat(group.lease)
            raise RunFailed(
                f"Stopped, because {group.lease.work} outlasted group_timeout, and a deterministic "
                "run drops nothing for being slow. Raise group_timeout."
            )
        heapq.heappush(self._ready, ReadyGroup(priority=0, order=group.lease.order, group=group))

    def take(self, version: int) -> Batch | None:
        """Return the batch once all of the work that is next in order has ended."""
        ready_orders = [entry.order for entry in self._ready]
        unfinished_orders = {lease.order for lease in self._unfinished_leases()}
        due_orders = heapq.nsmallest(self.batch_size, [*ready_orders, *unfinished_orders])
        is_all_leased = len(due_orders) == self.batch_size or self._is_source_exhausted
        if is_all_leased and unfinished_orders.isdisjoint(due_orders):
            for _ in due_orders:
                self._add_to_batch(heapq.heappop(self._ready).group, version)
        if self.batch.groups or self._has_run_out:
            return self.batch
        return None

    def can_save(self, version: int) -> bool:
        """Say whether all work for older weights has ended. A checkpoint holds only the newest."""
        return all(lease.version == version for lease in self._unfinished_leases())
