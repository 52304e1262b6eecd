"""The real buffer and dispatcher, under a learner and workers that are only numbers.

The learner and each worker is a generator that yields the seconds until it acts again, so time
jumps from event to event.
"""

import heapq
import itertools
import random
from collections import Counter
from typing import NamedTuple

from treadle.remote.dispatch import Dispatcher
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Group
from treadle.runtime.source import RowSource


class StepEnd(NamedTuple):
    at: float
    spent: float  # by all workers so far


class Download(NamedTuple):
    version: int
    ends_at: float


class Rollout(NamedTuple):
    attempt_id: int
    version: int
    ends_at: float


class Simulation:
    def __init__(
        self, demand, machines, *, headroom=0.1, pause=0.05, timeout=600, spread=0.0, seed=0
    ):
        """A row's time varies by the share `spread`, and heartbeats are `pause` seconds apart."""
        self.demand = demand
        self.now = 0.0
        # The names of machines that fall silent, and of those that send heartbeats but do no work.
        self.mute = set()
        self.lazy = set()
        self._pause = pause
        self._spread = spread
        self._random = random.Random(seed)
        self._events = []
        self._serials = itertools.count()

        self.buffer = Buffer(
            RowSource(10**7),
            demand.rows,
            timeout=1e9,
            staleness=demand.staleness,
            clock=self._clock,
        )
        self.dispatcher = Dispatcher(demand, timeout=timeout, headroom=headroom, clock=self._clock)
        self.version = 0
        self.published = 0
        self.ended = []
        self.trained = []
        self.dropped = Counter()

        self.dispatcher.publish(0)
        for machine in machines:
            self._schedule(self._random.random() * pause, self._worker(machine))

    def run(self, steps):
        learner = self._learner(len(self.ended) + steps)
        self._schedule(self.now, learner)
        while True:
            self.now, _, process = heapq.heappop(self._events)
            wait = next(process, None)
            if wait is not None:
                self._schedule(self.now + wait, process)
            elif process is learner:
                return self

    def metrics(self, steps):
        """Return the seconds and the cost of a step, over the last few."""
        first = self.ended[-steps - 1]
        last = self.ended[-1]
        return [(last.at - first.at) / steps, (last.spent - first.spent) / steps]

    def _clock(self):
        return self.now

    def _schedule(self, when, process):
        heapq.heappush(self._events, (when, next(self._serials), process))

    def _learner(self, steps):
        buffer = self.buffer
        dispatcher = self.dispatcher
        while len(self.ended) < steps:
            for lease, reason in buffer.recall(self.version):
                dispatcher.cancel(lease)
                buffer.commit(Group(lease, lease.version, dropped=reason))
            for lease in buffer.lease(self.version, self.version - self.published):
                dispatcher.add(lease)
            batch = buffer.take(self.version)
            if batch is None:
                dispatcher.expire()
                yield self._pause
                continue

            self.trained += [(self.version, group) for group in batch.groups]
            self.dropped.update(group.dropped for group in batch.dropped)
            yield self.demand.learner_seconds
            buffer.settle()
            self.version += 1
            if self.version - self.published == self.demand.period:
                dispatcher.publish(self.version)
                self.published = self.version
            dispatcher.end_step(self.demand.learner_seconds)
            spent = sum(worker.spent for worker in dispatcher.workers.values())
            self.ended.append(StepEnd(self.now, spent))

    def _worker(self, machine):
        """Sample one row at a time, while downloading the newest version."""
        dispatcher = self.dispatcher
        state = dispatcher.join(machine.name, machine.price)
        version = None
        download = None
        rollout = None
        while True:
            if machine.name in self.mute:
                yield self._pause
                continue
            if not state.is_present:
                dispatcher.join(machine.name, machine.price)

            if download and download.ends_at <= self.now:
                version = download.version
                download = None
            if not download and state.is_active and version != self.published:
                download = Download(self.published, self.now + machine.delay)

            dispatcher.record_heartbeat(state, version)
            if rollout and rollout.ends_at <= self.now:
                lease = dispatcher.complete(state, rollout.attempt_id)
                if lease is not None:
                    self.buffer.commit(Group(lease, rollout.version))
            dispatcher.assign(state)
            if not rollout or rollout.attempt_id not in state.attempts:
                rollout = self._next_rollout(machine, state, version)

            waits = [job.ends_at - self.now + 1e-9 for job in (rollout, download) if job]
            yield min([self._pause, *waits])

    def _next_rollout(self, machine, state, version):
        seconds = (1 + self._spread * self._random.uniform(-1, 1)) / machine.speed
        if not state.attempts or machine.name in self.lazy:
            return None
        return Rollout(next(iter(state.attempts)), version, self.now + seconds)
