"""The real coordinator, loop and workers, around a learner and samplers that only wait, to stand for other hardware."""

import json
import os
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import torch

from treadle.remote.capacity import Demand
from treadle.remote.client import WorkerParts, work_shifts
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.ledger import Ledger
from treadle.remote.link import Link
from treadle.remote.pool import RemoteWorkerPool
from treadle.remote.settings import RemoteRunSettings, WorkerSettings
from treadle.runtime.buffer import Buffer
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Group, Update
from treadle.runtime.loop import Loop
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.source import RowSource
from treadle.runtime.transfer.publisher import Publisher
from treadle.runtime.weights import Weights

PORT = 7000


def say(message):
    print(message, file=sys.stderr, flush=True)


class Sampler:
    """One row at a time."""

    def __init__(self, speed, weights):
        self._seconds = 1 / speed
        self._weights = weights
        self._queue = deque()
        self._free_at = 0.0

    def start(self, lease):
        self._free_at = max(self._free_at, time.monotonic()) + self._seconds
        self._queue.append((self._free_at, lease, self._weights.load().step))

    def abort(self, lease, reason):
        """It finishes the row all the same."""

    def refresh_weights(self):
        """Each row takes the newest weights when it starts."""

    def poll(self):
        time.sleep(0.01)
        if not self._queue or self._queue[0][0] > time.monotonic():
            return []
        _, lease, version = self._queue.popleft()
        return [Group(lease, version, version)]


def worker(folder, address, name, speed=1.0, **more):
    weights = Weights(torch.float32)
    sampler = Sampler(speed, weights)
    parts = WorkerParts(sampler, sampler.start, weights, lambda payload: payload)
    with closing(Link(f"http://{address}:{PORT}", name, os.environ["TREADLE_TOKEN"])) as link:
        work_shifts(
            link,
            WorkerSettings(**more),
            folder,
            lambda *_: parts,
            lambda text: "relay" in text and say(text),
        )


class AcceptingValidator:
    """It takes every result, whose payload is the version that it was sampled with."""

    busy = False

    def __init__(self):
        self._groups = []
        self.offer = self.forget = lambda *_: None
        self.describe, self.metrics = lambda lease: {}, dict

    def examine(self, lease, worker, version):
        self._groups.append(Group(lease, version))

    def poll(self):
        groups, self._groups = self._groups, []
        return groups


def _run(folder, address, demand, workers):
    """A coordinator that all workers have joined, its pool, and a function that publishes weights that are all new."""
    dispatcher = Dispatcher(
        Demand(0, demand.rows, demand.staleness, demand.period), timeout=60, headroom=0.1
    )
    folder, settings = RunFolder(folder), RemoteRunSettings(listen=f"{address}:{PORT}")
    coordinator = Coordinator(settings, dispatcher, folder.revoked, demand.staleness + 2)
    coordinator.open({}, {})
    display = SimpleNamespace(say=lambda _: None, warn=say)
    pool = RemoteWorkerPool(
        coordinator, AcceptingValidator(), Ledger(folder.workers, 1), display, None
    )
    publisher = Publisher(torch.float32, 2)

    def publish(step):
        manifest = publisher.publish(step, {"weights": torch.rand(int(demand.megabits * 1e6 / 32))})
        pool.offer([manifest], lambda _, digest: publisher.read(digest).tobytes())
        return {}

    while len(dispatcher.present) < workers:
        time.sleep(0.1)
    return coordinator, pool, publish


def broadcaster(folder, address, megabytes, workers, versions):
    """Seconds from each publication until the last worker has reported that it has it."""
    coordinator, _, publish = _run(folder, address, Demand(0, 1, 0, 1, 8 * megabytes), workers)
    seconds = []
    for step in range(versions):
        publish(step)
        started = time.monotonic()
        while any(worker.version != step for worker in coordinator.dispatcher.present):
            time.sleep(0.01)
        seconds.append(round(time.monotonic() - started, 2))
    coordinator.close(has_ended=True)
    return {
        "seconds": seconds,
        "origin_copies": round(coordinator.sent_bytes / versions / megabytes / 1e6, 2),
    }


def trainer(folder, address, demand, workers, steps, warm_up):
    demand = Demand(*demand)
    coordinator, pool, publish = _run(folder, address, demand, workers)
    learner = SimpleNamespace(
        accumulate=lambda *_: None,
        update=lambda *_: time.sleep(demand.learner_seconds) or Update({}),
    )
    buffer = Buffer(RowSource(10**6), demand.rows, timeout=600, staleness=demand.staleness)
    placement = SimpleNamespace(
        shares_device=False,
        publish=lambda _, step: publish(step),
        end_step=pool.end_step,
        barred_workers=frozenset,
    )
    loop = Loop(buffer, RolloutManager(pool), learner, placement, publish_every=demand.period)
    lines = []
    loop.begin()
    for _ in range(warm_up + steps):
        lines.append(loop.step()[1] | {"at": time.monotonic()})
    coordinator.close(has_ended=True)
    seconds = (lines[-1]["at"] - lines[warm_up - 1]["at"]) / steps
    cost, active = (
        sum(line[key] for line in lines[warm_up:]) / steps for key in ("cost", "workers")
    )
    utilisation = demand.learner_seconds / seconds
    return {
        "step_seconds": seconds,
        "utilisation": utilisation,
        "cost_a_step": cost,
        "active": active,
    }


ROLES = {role.__name__: role for role in (worker, broadcaster, trainer)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    role, home, given = sys.argv[1:]
    Path(home).mkdir(exist_ok=True)
    if result := ROLES[role](Path(home), **json.loads(given)):
        print(json.dumps(result))
