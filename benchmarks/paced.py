"""The real coordinator, loop and workers, around a learner and samplers that only wait.

They stand for other hardware. `remote_workers.py` starts this as `paced.py ROLE FOLDER JSON`.
"""

import json
import os
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

import torch

from treadle.remote.capacity import Demand
from treadle.remote.client import WorkerParts, run_worker
from treadle.remote.connection import Connection
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.ledger import Ledger
from treadle.remote.pool import RemoteWorkerPool
from treadle.remote.settings import RemoteRunSettings, WorkerSettings
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Group, Lease, Update
from treadle.runtime.loop import Loop, Placement
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.source import RowSource
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.weights import Weights

PORT = 7000


def say(message):
    print(message, file=sys.stderr, flush=True)


class Rollout(NamedTuple):
    lease: Lease
    version: int
    ends_at: float


class Sampler:
    """Takes 1 / `speed` seconds for a row, one row at a time."""

    def __init__(self, speed, weights):
        self._seconds = 1 / speed
        self._weights = weights
        self._queue = deque()
        self._free_at = 0.0

    def start(self, lease):
        self._free_at = max(self._free_at, time.monotonic()) + self._seconds
        self._queue.append(Rollout(lease, self._weights.get().step, self._free_at))

    def abort(self, lease, reason):
        """It finishes the row all the same."""

    def refresh_weights(self):
        """Each row takes the newest weights when it starts."""

    def poll(self):
        time.sleep(0.01)
        if not self._queue or self._queue[0].ends_at > time.monotonic():
            return []
        rollout = self._queue.popleft()
        return [Group(rollout.lease, rollout.version, rollout.version)]


def worker(folder, address, name, speed=1.0, **settings):
    def say_of_relays(message):
        if "relay" in message:
            say(message)

    weights = Weights(torch.float32)
    sampler = Sampler(speed, weights)
    parts = WorkerParts(sampler, sampler.start, weights, encode=lambda payload: payload)
    url = f"http://{address}:{PORT}"
    with closing(Connection(url, name, os.environ["TREADLE_TOKEN"])) as connection:
        run_worker(connection, WorkerSettings(**settings), folder, lambda *_: parts, say_of_relays)


class AcceptingValidator:
    """Accepts every result. Its payload is the version that it was sampled with."""

    busy = False

    def __init__(self):
        self._groups = []

    def describe(self, lease):
        return {}

    def submit(self, lease, worker, version):
        self._groups.append(Group(lease, version))

    def poll(self):
        groups = self._groups
        self._groups = []
        return groups

    def metrics(self):
        return {}

    def offer(self, manifests, fetch):
        """It needs no weights."""

    def forget(self, lease):
        """It keeps nothing for a lease."""


class WaitingLearner:
    """Takes a fixed time for a step."""

    def __init__(self, seconds):
        self._seconds = seconds

    def accumulate(self, groups, step):
        """All of its time is spent in `update`."""

    def update(self, groups, step):
        time.sleep(self._seconds)
        return Update({})


class RandomWeights(Placement):
    """A coordinator whose every version is all new, so that no delta makes it smaller."""

    shares_device = False

    def __init__(self, folder, address, demand, workers):
        """Start to listen, and wait until that many workers have joined."""
        folder = RunFolder(folder)
        settings = RemoteRunSettings(listen=f"{address}:{PORT}")
        unmeasured = Demand(0, demand.rows, demand.staleness, demand.period)
        dispatcher = Dispatcher(unmeasured, timeout=60, headroom=0.1)
        self.coordinator = Coordinator(settings, dispatcher, folder.revoked, demand.staleness + 2)
        self.coordinator.open({}, {})
        display = SimpleNamespace(say=lambda _: None, warn=say)
        ledger = Ledger(folder.workers, 1)
        self.pool = RemoteWorkerPool(self.coordinator, AcceptingValidator(), ledger, display, None)
        self._publisher = WeightPublisher(torch.float32, 2)
        self._parameters = int(demand.megabits * 1e6 / 32)
        while len(dispatcher.present) < workers:
            time.sleep(0.1)

    def publish(self, learner, version):
        manifest = self._publisher.publish(version, {"weights": torch.rand(self._parameters)})
        self.pool.offer([manifest], lambda _, digest: self._publisher.read(digest).tobytes())
        return {}

    def end_step(self, learner_seconds):
        return self.pool.end_step(learner_seconds)


def broadcaster(folder, address, megabytes, workers, versions):
    """Measure the seconds from each publication until the last worker reports that it has it."""
    demand = Demand(learner_seconds=0, rows=1, staleness=0, megabits=8 * megabytes)
    placement = RandomWeights(folder, address, demand, workers)
    coordinator = placement.coordinator
    seconds = []
    for version in range(versions):
        placement.publish(None, version)
        started = time.monotonic()
        while any(state.version != version for state in coordinator.dispatcher.present):
            time.sleep(0.01)
        seconds.append(round(time.monotonic() - started, 2))
    coordinator.close(has_ended=True)
    copies = coordinator.sent_bytes / versions / megabytes / 1e6
    return {"seconds": seconds, "origin_copies": round(copies, 2)}


def trainer(folder, address, demand, workers, steps, warm_up):
    """Measure the time and the cost of a step of the real loop."""
    demand = Demand(*demand)
    placement = RandomWeights(folder, address, demand, workers)
    buffer = Buffer(RowSource(10**6), demand.rows, timeout=600, staleness=demand.staleness)
    rollouts = RolloutManager(placement.pool)
    learner = WaitingLearner(demand.learner_seconds)
    loop = Loop(buffer, rollouts, learner, placement, publish_every=demand.period)

    loop.begin()
    for _ in range(warm_up):
        loop.step()
    started = time.monotonic()
    lines = []
    for _ in range(steps):
        _, metrics = loop.step()
        lines.append(metrics)
    seconds = (time.monotonic() - started) / steps
    placement.coordinator.close(has_ended=True)
    return {
        "step_seconds": seconds,
        "utilisation": demand.learner_seconds / seconds,
        "cost_a_step": fmean(line["cost"] for line in lines),
        "active": fmean(line["workers"] for line in lines),
    }


ROLES = {role.__name__: role for role in (worker, broadcaster, trainer)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    role, home, arguments = sys.argv[1:]
    Path(home).mkdir(exist_ok=True)
    result = ROLES[role](Path(home), **json.loads(arguments))
    if result:
        print(json.dumps(result))
