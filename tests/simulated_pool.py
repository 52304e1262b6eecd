"""The real buffer and dispatcher, under a learner and workers that are only numbers. Time moves from event to event."""

import heapq
import itertools
import random
from collections import Counter

from treadle.remote.dispatch import Dispatcher
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Group
from treadle.runtime.source import RowSource


class Simulation:
    def __init__(
        self, demand, machines, *, headroom=0.1, pause=0.05, timeout=600, spread=0.0, seed=0
    ):
        """A row's time varies by the share `spread`. Machines in `mute` fall silent, and `lazy` ones only talk."""
        self.now, self._events, self._serials, self._random = (
            0.0,
            [],
            itertools.count(),
            random.Random(seed),
        )
        self.demand, self._pause, self._spread, self.mute, self.lazy = (
            demand,
            pause,
            spread,
            set(),
            set(),
        )
        self.buffer = Buffer(
            RowSource(10**7),
            demand.rows,
            timeout=1e9,
            staleness=demand.staleness,
            clock=self._clock,
        )
        self.dispatcher = Dispatcher(demand, timeout=timeout, headroom=headroom, clock=self._clock)
        self.version = self.published = 0
        self.ended, self.trained, self.dropped = (
            [],
            [],
            Counter(),
        )  # of each step: when, and what had been spent
        self.dispatcher.publish(0)
        for machine in machines:
            self._at(self._random.random() * pause, self._worker(machine))

    def _clock(self):
        return self.now

    def _at(self, when, process):
        heapq.heappush(self._events, (when, next(self._serials), process))

    def run(self, steps):
        learner = self._learner(len(self.ended) + steps)
        self._at(self.now, learner)
        while True:
            self.now, _, process = heapq.heappop(self._events)
            if (wait := next(process, None)) is not None:
                self._at(self.now + wait, process)
            elif process is learner:
                return self

    def metrics(self, steps):
        """Seconds and cost a step, over the last few."""
        return [
            (last - first) / steps
            for first, last in zip(self.ended[-steps - 1], self.ended[-1], strict=True)
        ]

    def _learner(self, steps):
        buffer, dispatcher = self.buffer, self.dispatcher
        while len(self.ended) < steps:
            for lease, reason in buffer.recall(self.version):
                dispatcher.cancel(lease)
                buffer.commit(Group(lease, lease.version, dropped=reason))
            for lease in buffer.lease(self.version, self.version - self.published):
                dispatcher.add(lease)
            if not (batch := buffer.take(self.version)):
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
            self.ended.append(
                (self.now, sum(member.spent for member in dispatcher.members.values()))
            )

    def _worker(self, machine):
        """One row at a time, while it downloads the newest version."""
        dispatcher, held, coming, doing = self.dispatcher, None, None, None
        member = dispatcher.join(machine.name, machine.price)
        while True:
            if machine.name in self.mute:
                yield self._pause
                continue
            if not member.is_present:
                dispatcher.join(machine.name, machine.price)
            if coming and coming[1] <= self.now:
                held, coming = coming[0], None
            if not coming and member.is_active and held != self.published:
                coming = self.published, self.now + machine.delay
            dispatcher.observe(member, held)
            if doing and doing[1] <= self.now and (lease := dispatcher.take_back(member, doing[0])):
                self.buffer.commit(Group(lease, doing[2]))
            dispatcher.deal(member)
            if not (doing and doing[0] in member.tickets):
                seconds = (1 + self._spread * self._random.uniform(-1, 1)) / machine.speed
                is_working = member.tickets and machine.name not in self.lazy
                doing = (
                    (next(iter(member.tickets)), self.now + seconds, held) if is_working else None
                )
            yield min([self._pause, *(own[1] - self.now + 1e-9 for own in (doing, coming) if own)])
