"""A worker's side of the pool: it works in short turns, each of which takes orders and gives news."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treadle.cluster.weights import Inbox, Offer, OriginDied, node_folder
from treadle.runtime.groups import Group, Lease
from treadle.runtime.rollouts import Activity, Worker
from treadle.runtime.transfer.manifest import Unavailable
from treadle.runtime.weights import Weights

TURN_SECONDS = 0.1

# Given the node's folder, and a stack that stays open as long as the process. The last result is for the driver.
BuildWorker = Callable[[Path, ExitStack], tuple[Worker, Weights, Any]]


@dataclass
class Orders:
    offer: Offer | None = None
    starts: list[Lease] = field(default_factory=list)
    aborts: list[tuple[Lease, str]] = field(default_factory=list)


class WorkerProcess:
    def __init__(self, build: BuildWorker, timeout: float) -> None:
        self._stack = ExitStack()
        folder = self._stack.enter_context(node_folder())
        self._worker, weights, self.info = build(folder, self._stack)
        self._inbox, self._timeout = Inbox(weights, folder, timeout), timeout
        self._due: Offer | None = None
        self._failing_since: float | None = None
        self._has_sampled = True  # in its last turn

    def turn(self, orders: Orders) -> tuple[list[Group], Activity]:
        for lease in orders.starts:
            self._worker.start(lease)
        for lease, reason in orders.aborts:
            self._worker.abort(lease, reason)
        if offer := orders.offer or self._due:
            self._refresh(offer)
            if (
                self._due or self._has_sampled
            ):  # a turn of its own, for the clock, unless offers would take them all
                self._has_sampled = False
                return [], Activity.WEIGHTS if self._due else Activity.SAMPLE
        self._has_sampled = True
        end = time.monotonic() + TURN_SECONDS
        while not (groups := self._worker.poll()) and time.monotonic() < end:
            pass
        for group in groups:
            # The driver has the example, so it need not travel back.
            group.lease = replace(group.lease, example=None)
        return groups, self._worker.activity

    def _refresh(self, offer: Offer) -> None:
        """If the learner is gone or has moved on, a new offer will come. If that does not help, the fault is here."""
        try:
            self._inbox.accept(offer)
            self._worker.refresh_weights()
            self._due = self._failing_since = None
        except Unavailable as error:
            self._due = offer
            if self._failing_since is None or isinstance(error, OriginDied):
                self._failing_since = time.monotonic()
            if time.monotonic() - self._failing_since > 2 * self._timeout:
                raise
            time.sleep(TURN_SECONDS)
