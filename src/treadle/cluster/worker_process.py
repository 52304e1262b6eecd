"""What runs in a worker's actor. The driver polls it again and again, for a moment each time."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from treadle.cluster.weights import RankDied, WeightFetcher, WeightOffer, node_folder
from treadle.runtime.groups import Group, Lease
from treadle.runtime.rollouts import Activity, Worker
from treadle.runtime.transfer.manifest import VersionUnavailable
from treadle.runtime.weights import Weights

# How long one poll samples, unless a group ends sooner.
POLL_SECONDS = 0.1

# Builds a worker, given the node's folder and a stack that stays open as long as the process. It
# returns the worker, the place for its weights, and whatever it has to tell the driver.
BuildWorker = Callable[[Path, ExitStack], tuple[Worker, Weights, Any]]


@dataclass
class PollRequest:
    """All that the driver has had for one worker since its last poll."""

    offer: WeightOffer | None = None  # if there are new weights
    starts: list[Lease] = field(default_factory=list)
    aborts: list[tuple[Lease, str]] = field(default_factory=list)  # each with its reason


class PollResult(NamedTuple):
    """The groups that have ended in one poll, and what the worker will spend the next one on."""

    groups: list[Group]
    activity: Activity


class WorkerProcess:
    """An ordinary `Worker`, together with what fetches new weights for it."""

    def __init__(self, build: BuildWorker, timeout: float) -> None:
        self._stack = ExitStack()
        folder = self._stack.enter_context(node_folder())
        self._worker, weights, self.info = build(folder, self._stack)
        self._fetcher = WeightFetcher(weights, folder, timeout)
        self._timeout = timeout
        # An offer whose weights have not been loaded yet. Nothing is sampled until they are.
        self._pending_offer: WeightOffer | None = None
        self._failing_since: float | None = None
        self._sampled_in_last_poll = True

    def poll(self, request: PollRequest) -> PollResult:
        """Start and abort leases, load any new weights, and sample for a moment."""
        for lease in request.starts:
            self._worker.start(lease)
        for lease, reason in request.aborts:
            self._worker.abort(lease, reason)
        if request.offer is not None:
            self._pending_offer = request.offer

        if self._pending_offer is not None:
            if not self._try_to_load(self._pending_offer):
                self._sampled_in_last_poll = False
                return PollResult([], Activity.WEIGHTS)
            self._pending_offer = None
            # Loading gets a poll to itself, so that the driver can time it apart from sampling.
            # That is never so twice in a row, or frequent offers would leave no poll for sampling.
            if self._sampled_in_last_poll:
                self._sampled_in_last_poll = False
                return PollResult([], Activity.SAMPLE)

        self._sampled_in_last_poll = True
        groups = self._sample()
        return PollResult(groups, self._worker.activity)

    def _try_to_load(self, offer: WeightOffer) -> bool:
        """Fetch the weights on offer and give them to the worker. Say whether that succeeded.

        It fails if the learner has died or has moved on, and then a new offer will come. If it
        goes on failing although the ranks are alive, the fault is here, and the error is raised.
        """
        try:
            self._fetcher.accept(offer)
            self._worker.refresh_weights()
        except VersionUnavailable as error:
            # New ranks may take any time to start, so a dead rank sets the clock back.
            if self._failing_since is None or isinstance(error, RankDied):
                self._failing_since = time.monotonic()
            if time.monotonic() - self._failing_since > 2 * self._timeout:
                raise
            time.sleep(POLL_SECONDS)
            return False
        self._failing_since = None
        return True

    def _sample(self) -> list[Group]:
        """Let the worker work until a group ends, or until this poll's time is up."""
        deadline = time.monotonic() + POLL_SECONDS
        groups = self._worker.poll()
        while not groups and time.monotonic() < deadline:
            groups = self._worker.poll()
        for group in groups:
            # The driver has the example, so it need not travel back.
            group.lease = replace(group.lease, example=None)
        return groups
