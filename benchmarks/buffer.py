"""The real buffer under thousands of simulated workers, on a simulated clock: groups a second, and memory."""

import argparse
import heapq
import random
import time
from collections import Counter, deque

import psutil

from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import LOST, Group
from treadle.runtime.source import RowSource

BATCH, STALENESS, TIMEOUT = 512, 4, 60
LOST_SHARE, DUPLICATE_SHARE = 0.01, 0.01


class Simulation:
    """Each worker takes one lease at a time, for a log-normal while."""

    def __init__(self, workers):
        self.now, self.version, self.idle, self.rng = 0.0, 0, workers, random.Random(0)
        source = RowSource(100_000, seed=0)
        self.buffer = Buffer(
            source, BATCH, timeout=TIMEOUT, staleness=STALENESS, clock=lambda: self.now
        )
        self.queued, self.stop_checker, self.running, self.ended = deque(), [], set(), Counter()

    def advance(self):
        """To the next moment at which a worker ends."""
        for lease, reason in list(self.buffer.recall(self.version)):
            self.end(lease, reason)
        self.queued += self.buffer.lease(self.version)
        while self.idle and self.queued:
            lease, self.idle = self.queued.popleft(), self.idle - 1
            self.running.add(lease.id)
            heapq.heappush(
                self.stop_checker, (self.now + self.rng.lognormvariate(0, 0.5), lease.id, lease)
            )
        self.now, _, lease = heapq.heappop(self.stop_checker)
        self.end(lease, LOST if self.rng.random() < LOST_SHARE else None)
        if self.rng.random() < DUPLICATE_SHARE:
            assert not self.buffer.commit(Group(lease, lease.version))
        if batch := self.buffer.take(self.version):
            assert all(self.version - group.oldest_version <= STALENESS for group in batch.groups)
            self.ended.update(group.dropped or "trained" for group in batch.ended)
            self.buffer.settle()
            self.version += 1

    def end(self, lease, dropped):
        self.buffer.commit(Group(lease, lease.version, dropped=dropped))
        self.idle += lease.id in self.running
        self.running.discard(lease.id)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2000)
    parser.add_argument("--groups", type=int, default=2_000_000)
    arguments = parser.parse_args()
    simulation, started = Simulation(arguments.workers), time.perf_counter()
    for part in range(1, 5):
        while simulation.version * BATCH < arguments.groups * part / 4:
            simulation.advance()
        rate = simulation.ended["trained"] / (time.perf_counter() - started)
        print(
            f"{dict(simulation.ended)}: {rate:,.0f} trained groups a second, {len(simulation.running)} workers busy, "
            f"{psutil.Process().memory_info().rss / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
