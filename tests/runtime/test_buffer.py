import json
import random
from collections import Counter

import pytest

from treadle import UserError
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Group
from treadle.runtime.source import RowSource


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Listening(RowSource):
    def __init__(self, heard):
        super().__init__(23, epochs=3, seed=1)
        self.heard = heard

    def hear(self, group):
        self.heard.append(group.lease.work)


@pytest.mark.parametrize("seed", range(40))
def test_under_any_schedule_each_row_ends_once_an_epoch_and_nothing_stale_is_taken(seed):
    """Results come late, twice or never, and the buffer is rebuilt from its saved state at random moments."""
    rng, clock, heard = random.Random(seed), Clock(), []
    size, staleness = rng.randint(1, 5), rng.randint(0, 3)

    def fresh():
        return Buffer(Listening(heard), size, timeout=30, staleness=staleness, clock=clock)

    def reloaded(old):
        new = fresh()
        new.restore(json.loads(json.dumps(old.state())))
        return new

    buffer, version, running, open_ids = fresh(), 100, [], set()
    while (batch := buffer.take(version)) is None or batch.groups:
        if batch:
            assert all(version - group.oldest_version <= staleness for group in batch.groups)
            if rng.random() < 0.9:  # otherwise the update failed, and the run is resumed
                buffer.settle()
                version += 1
            else:
                buffer = reloaded(buffer)
        new = buffer.lease(version)
        running += new
        assert len(buffer._leased) + buffer.ready <= (staleness + 1) * size
        assert not open_ids & {lease.id for lease in new}
        open_ids |= {lease.id for lease in new}
        if running:
            lease = rng.choice(running)
            buffer.commit(Group(lease, lease.version, dropped="error" if rng.random() < 0.1 else None))
            if rng.random() < 0.8:  # otherwise it is delivered again later
                running.remove(lease)
        clock.now += rng.random() * 3
        buffer.expire()
        if rng.random() < 0.03:
            buffer = reloaded(buffer)
    buffer.settle()
    assert Counter((work.epoch, work.row) for work in heard) == {(e, row): 1 for e in range(3) for row in range(23)}


def test_staleness_zero_waits_for_its_slowest_group_and_keeps_lease_order():
    buffer = Buffer(RowSource(10), 3, timeout=60)
    slow, *quick = buffer.lease(0)
    for lease in quick:
        buffer.commit(Group(lease, 0))
    assert buffer.lease(0) == []
    assert buffer.take(0) is None
    buffer.commit(Group(slow, 0))
    assert [group.lease.work.row for group in buffer.take(0).groups] == [0, 1, 2]


def test_an_expired_lease_is_counted_replaced_and_its_late_result_ignored():
    clock, source = Clock(), RowSource(10)
    buffer = Buffer(source, 1, timeout=60, clock=clock)
    (lost,) = buffer.lease(0)
    clock.now = 61
    assert buffer.expire() == [lost]
    (replacement,) = buffer.lease(0)
    buffer.commit(Group(lost, 0))
    buffer.commit(Group(replacement, 0))
    batch = buffer.take(0)
    buffer.settle()
    assert [group.lease for group in batch.groups] == [replacement]
    assert [(group.lease, group.dropped) for group in batch.dropped] == [(lost, "group_timeout")]


def test_epochs_are_shuffled_differently_and_repeatably():
    def rows(seed):
        return [work.row for work in iter(RowSource(20, epochs=2, seed=seed).next, None)]

    assert rows(0) == rows(0) != rows(1)
    assert rows(0)[:20] != rows(0)[20:]


def test_a_source_refuses_the_position_of_other_data():
    with pytest.raises(UserError, match="started on 5 rows, and the data now has 6"):
        RowSource(6).restore(RowSource(5).state())
