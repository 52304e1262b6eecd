"""Remote workers, and any on Ray beside them, as one `Worker`."""

import time
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from queue import Empty
from typing import Any, Protocol

from treadle.errors import RunFailed
from treadle.remote.coordinator import Arrival, Coordinator
from treadle.remote.ledger import Ledger
from treadle.remote.local import LocalMember
from treadle.remote.tokens import revoke
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, Group, Lease, Metrics, Rejection
from treadle.runtime.reporting import Display
from treadle.runtime.rollouts import Activity, Worker
from treadle.runtime.timeline import Span
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.receiver import Fetch

POLL_SECONDS, ROLL_CALL_SECONDS = 0.02, 0.25
STRIKES = 3


class RolloutValidator(Protocol):
    """The domain's part: what to tell a worker, and what to make of its answer."""

    @property
    def busy(self) -> bool: ...

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None: ...

    def describe(self, lease: Lease) -> Any:
        """JSON; or None if nothing has to be sampled, and then `poll` will return the group."""

    def examine(self, lease: Lease, worker: str, payload: Any) -> None: ...

    def poll(self) -> list[Group | Rejection]: ...

    def forget(self, lease: Lease) -> None:
        """It has ended, one way or another."""

    def metrics(self) -> Metrics:
        """Since it was last asked."""


class RemoteWorkerPool:
    saturated = False

    def __init__(
        self,
        coordinator: Coordinator,
        validator: RolloutValidator,
        ledger: Ledger,
        display: Display,
        local: Worker | None,
    ) -> None:
        self._coordinator, self._dispatcher, self._lock = (
            coordinator,
            coordinator.dispatcher,
            coordinator.lock,
        )
        self._validator, self._ledger, self._display = validator, ledger, display
        self._local, self._version = LocalMember(local, coordinator) if local else None, 0
        self._open: dict[int, Lease] = {}
        self._described: dict[int, Lease] = {}  # as workers get them
        self._authors: dict[int, str] = {}  # of what is being examined
        self._failed: dict[
            int, tuple[str, str]
        ] = {}  # of what another worker is trying: on whom, and how
        self._strikes: Counter[str] = (
            Counter()
        )  # such rows that then succeeded, less those that it did itself
        self._ended: list[Group] = []
        self._barred, self._roll_called_at = frozenset[str](), 0.0

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        self._coordinator.offer(manifests, fetch)
        self._validator.offer(manifests, fetch)
        self._version = manifests[-1].step
        self._call_the_roll()

    def start(self, lease: Lease) -> None:
        self._open[lease.id] = lease
        if (note := self._validator.describe(lease)) is not None:
            self._described[lease.id] = replace(lease, note=note, example=None)
            self._send_out(lease)

    def _send_out(self, lease: Lease, avoiding: str | None = None) -> None:
        self._authors.pop(lease.id, None)
        with self._lock:
            self._dispatcher.add(self._described[lease.id], avoiding)

    def refresh_weights(self) -> None:
        """Do nothing, because each worker refreshes its own when it has downloaded them."""

    @property
    def barred_workers(self) -> Set[str]:
        """Return the names of the workers whose groups must not be trained on."""
        return self._barred

    def abort(self, lease: Lease, reason: str) -> None:
        with self._lock:
            if reason == TIMED_OUT and not self._dispatcher.present:
                url = self._coordinator.url
                raise RunFailed(
                    f"Stopped, because no worker was there for a whole group_timeout, at {url}."
                )
            self._dispatcher.cancel(lease)
        if lease.id in self._open:
            is_retried = (
                reason == STALE and not lease.losses
            )  # the fault may be its worker's, which has just vanished
            self._end(
                Group(self._open[lease.id], lease.version, dropped=LOST if is_retried else reason)
            )

    def _end(self, group: Group) -> None:
        self._validator.forget(group.lease)
        for record in (self._open, self._described, self._authors):
            record.pop(group.lease.id, None)
        self._ended.append(group)
        if (failed := self._failed.pop(group.lease.id, None)) and not group.dropped:
            worker, how = failed
            self._strikes[worker] += 1
            if self._strikes[worker] >= STRIKES:
                self._bar(
                    worker,
                    f"rows that fail there succeed elsewhere. Its answer to {group.lease.work} {how}",
                )

    def poll(self) -> list[Group]:
        for group in self._local.turn(self._version, self._open) if self._local else ():
            self._end(group)
        is_busy = self._ended or self._local or self._validator.busy
        for lease, worker, payload in self._arrivals(0 if is_busy else POLL_SECONDS):
            if lease.id in self._open:
                self._authors[lease.id] = worker
                self._validator.examine(self._open[lease.id], worker, payload)
        for verdict in self._validator.poll():
            self._hear(verdict, self._authors.get(verdict.lease.id, ""))
        if time.monotonic() > self._roll_called_at + ROLL_CALL_SECONDS:
            self._call_the_roll()
        ended, self._ended = self._ended, []
        return ended

    def _arrivals(self, wait: float) -> list[Arrival]:
        arrivals: list[Arrival] = []
        with suppress(Empty):
            while True:
                arrivals.append(self._coordinator.arrivals.get(timeout=0 if arrivals else wait))
        return arrivals

    def _hear(self, verdict: Group | Rejection, author: str) -> None:
        if author in self._barred:
            self._send_out(verdict.lease)
        elif isinstance(verdict, Group):
            self._strikes -= Counter([author])
            self._end(replace(verdict, workers=[author] if author else []))
        elif not verdict.failed:
            self._bar(author, f"its answer to {verdict.lease.work} {verdict.why}")
            self._send_out(verdict.lease)
        else:
            with self._lock:
                has_others = any(
                    own.is_active and own.name != author for own in self._dispatcher.present
                )
            if has_others and verdict.lease.id not in self._failed:
                self._failed[verdict.lease.id] = author, verdict.why
                self._send_out(verdict.lease, avoiding=author)
            else:
                self._end(verdict.failed)

    def _bar(self, name: str, why: str) -> None:
        if name not in self._barred:
            revoke(name, self._coordinator.revoked_file)
            self._barred |= {name}
            self._dismiss(name, why)

    def _dismiss(self, name: str, why: str) -> None:
        with self._lock:
            self._dispatcher.leave(self._dispatcher.members[name])
        del self._strikes[name]
        self._display.warn(
            f"The worker {name} is barred, because {why}. Its rows that are not trained on yet go out again. "
            f"To let it back in, remove it from {self._coordinator.revoked_file}."
        )

    def _call_the_roll(self) -> None:
        self._roll_called_at, revoked = time.monotonic(), self._coordinator.auth.revoked
        with self._lock:
            silent = self._dispatcher.expire()
        for name in self._coordinator.present_names() & revoked:
            self._dismiss(name, "its token was revoked")
        self._barred = revoked
        for member in silent:
            self._display.warn(
                f"The worker {member.name} fell silent, and any rows that it had go out again."
            )
        while not self._coordinator.news.empty():
            self._display.say(self._coordinator.news.get())

    @property
    def activity(self) -> Activity:
        if self._dispatcher.has_work_out:
            return Activity.SAMPLE
        with self._lock:
            is_fetching = any(
                own.is_active and own.version != self._version for own in self._dispatcher.present
            )
        return (
            Activity.REWARD
            if self._validator.busy
            else Activity.WEIGHTS
            if is_fetching
            else Activity.WAIT
        )

    def sleep(self) -> None:
        """Nothing here holds much memory."""

    def end_step(self, learner_seconds: float) -> Metrics:
        """Parks and activates workers, and writes down what each did."""
        metrics = self._validator.metrics()
        metrics["learner_seconds"] = learner_seconds + metrics.get("verify_seconds", 0)
        with self._lock:
            self._dispatcher.end_step(metrics["learner_seconds"])
        return metrics | self._ledger.write(self._coordinator)

    def spans(self) -> list[Span]:
        with self._lock:
            return self._dispatcher.timeline.drain()
