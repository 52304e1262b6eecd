import json
import random
from collections import Counter

import pytest

from treadle import RunFailed, UserError
from treadle.runtime.buffer import MAX_TIMES_LOST, Buffer
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, Codec, Group
from treadle.runtime.ordered_buffer import OrderedBuffer
from treadle.runtime.source import RowSource

ROWS, EPOCHS, FIRST_VERSION = 23, 3, 100
AS_IS = Codec(lambda payload: payload, lambda payload: payload)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def run_under_a_random_schedule(kind, size, staleness, seed, timeout):
    """Results come late, twice or as losses, and the run crashes back to its last checkpoint. Returns the steps that
    stand at the end, each as (version, trained groups, dropped groups).
    """
    rng, clock = random.Random(seed), Clock()

    def restored(checkpoint):
        buffer = kind(
            RowSource(ROWS, epochs=EPOCHS, seed=1),
            size,
            timeout=timeout,
            staleness=staleness,
            clock=clock,
        )
        if checkpoint:
            buffer.restore(json.loads(checkpoint), FIRST_VERSION + len(steps), AS_IS)
        return buffer

    def result(lease):
        failed = random.Random(str(lease.work)).random() < 0.15
        return Group(
            lease, lease.version, [lease.work.row, lease.version], "error" if failed else None
        )

    steps, running, delivered, checkpoint, saved_steps, wants_checkpoint = (
        [],
        [],
        [],
        None,
        0,
        False,
    )
    buffer = restored(None)
    while True:
        version = FIRST_VERSION + len(steps)
        for lease, reason in buffer.recall(version):
            if lease in running and rng.random() < 0.7:  # otherwise it ends before its worker hears
                running.remove(lease)
                assert buffer.commit(Group(lease, lease.version, dropped=reason))
        running += buffer.lease(version)
        assert (
            len({lease.work for lease in running})
            == len(running)
            <= buffer.outstanding
            <= (staleness + 1) * size
        )
        assert all(
            version - lease.version <= staleness for lease in running if kind is OrderedBuffer
        )

        if running and rng.random() < 0.8:
            lease = running.pop(rng.choice([0, -1, rng.randrange(len(running))]))
            is_lost = rng.random() < 0.1
            assert (
                buffer.commit(
                    Group(lease, lease.version, dropped=LOST) if is_lost else result(lease)
                )
                != is_lost
            )
            delivered.append(lease)
        if delivered and rng.random() < 0.3:
            assert not buffer.commit(result(rng.choice(delivered[-10:])))
        clock.now += rng.random() * 3

        wants_checkpoint |= rng.random() < 0.1
        if wants_checkpoint:
            if buffer.can_save(version):
                checkpoint, saved_steps, wants_checkpoint = (
                    json.dumps(buffer.state(version, AS_IS)),
                    len(steps),
                    False,
                )
        elif rng.random() < 0.04:
            del steps[saved_steps:]
            buffer, delivered, running = restored(checkpoint), delivered + running, []
        elif batch := buffer.take(version):
            steps.append((version, batch.groups, batch.dropped))
            buffer.settle()
            if not batch.groups:
                return steps


def assert_sound(steps, size, staleness):
    ended = Counter(
        group.lease.work for _, trained, dropped in steps for group in trained + dropped
    )
    assert ended == {("train", row, epoch): 1 for epoch in range(EPOCHS) for row in range(ROWS)}
    for version, trained, dropped in steps:
        assert len(trained) <= size and all(group.dropped not in (None, LOST) for group in dropped)
        for group in trained:
            assert 0 <= version - group.oldest_version <= staleness
            assert (group.dropped, group.payload) == (
                None,
                [group.lease.work.row, group.oldest_version],
            )


@pytest.mark.parametrize("seed", range(60))
def test_under_any_schedule_each_row_ends_once_an_epoch_and_nothing_stale_is_trained_on(seed):
    size, staleness = 1 + seed % 5, seed % 4
    steps = run_under_a_random_schedule(Buffer, size, staleness, seed, timeout=40)
    assert_sound(steps, size, staleness)
    assert all(len(trained) == size for _, trained, _ in steps[:-2])


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_an_ordered_buffer_gives_the_same_steps_under_any_schedule(size, staleness):
    outcomes = set()
    for seed in range(12):
        steps = run_under_a_random_schedule(OrderedBuffer, size, staleness, seed, timeout=1e9)
        assert_sound(steps, size, staleness)
        outcomes.add(
            tuple(
                tuple((g.lease.work, g.oldest_version) for g in trained) for _, trained, _ in steps
            )
        )
    assert len(outcomes) == 1


def test_staleness_zero_waits_for_its_slowest_group():
    buffer = Buffer(RowSource(10), 3, timeout=60)
    slow, *quick = buffer.lease(0)
    for lease in quick:
        buffer.commit(Group(lease, 0))
    assert (buffer.lease(0), buffer.take(0), len(buffer.batch.groups)) == ([], None, 2)
    buffer.commit(Group(slow, 0))
    assert {group.lease.work.row for group in buffer.take(0).groups} == {0, 1, 2}


def test_under_staleness_a_slow_group_is_carried_along_and_then_recalled():
    buffer = Buffer(RowSource(10), 1, timeout=60, staleness=1)
    slow, quick = buffer.lease(0)
    for version in (0, 1):
        assert not list(buffer.recall(version))
        buffer.commit(Group(quick, version))
        assert buffer.take(version).groups[0].lease == quick
        buffer.settle()
        (quick,) = buffer.lease(version + 1)
    assert list(buffer.recall(2)) == [(slow, STALE)]


@pytest.mark.parametrize("staleness", [1, 2, 4, 8])
def test_where_waiting_is_all_the_work_few_groups_go_stale_and_overlap_still_pays(staleness):
    def simulate(staleness, steps=300):
        """A group takes as long as the slowest of 8 log-normal waits, and learning takes no time."""
        rng, stop_checker, now, stale = random.Random(0), {}, 0.0, 0
        buffer = Buffer(RowSource(100), 8, timeout=1e9, staleness=staleness)
        for version in range(steps):
            for lease, reason in list(buffer.recall(version)):
                buffer.commit(Group(lease, lease.version, dropped=reason))
                del stop_checker[lease]
            while True:
                stop_checker |= {
                    lease: now + max(rng.lognormvariate(0, 1) for _ in range(8))
                    for lease in buffer.lease(version)
                }
                if buffer.take(version):
                    break
                now = stop_checker.pop(lease := min(stop_checker, key=stop_checker.get))
                buffer.commit(Group(lease, lease.version))
            stale += len(buffer.batch.dropped)
            buffer.settle()
        return now, stale / (8 * steps + stale)

    (seconds, dropped), (seconds_in_turn, _) = simulate(staleness), simulate(0)
    assert dropped < 0.1 and seconds_in_turn / seconds > 1 + staleness / 2


def test_nothing_is_sampled_for_steps_past_the_last():
    buffer = Buffer(RowSource(100), 2, timeout=60, staleness=4, total_steps=10)
    assert len(buffer.lease(8)) == 4


def test_an_overdue_lease_is_recalled_once_counted_and_replaced():
    clock = Clock()
    buffer = Buffer(RowSource(10), 1, timeout=60, clock=clock)
    (overdue,) = buffer.lease(0)
    clock.now = 61
    assert (list(buffer.recall(0)), list(buffer.recall(0))) == ([(overdue, TIMED_OUT)], [])
    buffer.commit(Group(overdue, 0, dropped=TIMED_OUT))
    (replacement,) = buffer.lease(0)
    buffer.commit(Group(replacement, 0))
    batch = buffer.take(0)
    assert [[group.lease for group in groups] for groups in (batch.groups, batch.dropped)] == [
        [replacement],
        [overdue],
    ]


def test_of_a_late_original_and_its_retry_exactly_one_trains():
    buffer = Buffer(RowSource(10), 1, timeout=60)
    (original,) = buffer.lease(0)
    buffer.commit(Group(original, 0, dropped=LOST))
    (retry,) = buffer.lease(0)
    assert retry.work == original.work
    assert [buffer.commit(Group(lease, 0)) for lease in (original, retry, retry)] == [
        False,
        True,
        False,
    ]
    assert [group.lease for group in buffer.take(0).ended] == [retry]


def test_work_that_kills_every_worker_stops_the_run_by_name_and_is_kept():
    buffer = Buffer(RowSource(10), 1, timeout=60)
    with pytest.raises(RunFailed, match="train row 1"):
        for _ in range(MAX_TIMES_LOST):
            buffer.commit(Group(*buffer.lease(0), 0, dropped=LOST))
    assert buffer.state(0, AS_IS)["again"] == [[0, ("train", 0, 0)]]


def test_epochs_are_shuffled_differently_and_repeatably():
    def rows(seed):
        return [work.row for work in iter(RowSource(20, epochs=2, seed=seed).next, None)]

    assert rows(0) == rows(0) != rows(1)
    assert rows(0)[:20] != rows(0)[20:]


def test_a_source_refuses_the_position_of_other_data():
    with pytest.raises(UserError, match="started on 5 rows, and the data now has 6"):
        RowSource(6).restore(RowSource(5).state())
