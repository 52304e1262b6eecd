"""All remote workers, and any on Ray beside them, which the loop uses as one `Worker`.

    start -> the dispatcher's queue -> a worker -> upload -> validator -> poll returns a group
                      ^                                          |
                      +---------------- rejected ----------------+

This runs on the loop's thread, and is where the run decides whom to trust.
"""

import time
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from queue import Empty
from typing import Any, NamedTuple, Protocol

from treadle.errors import RunFailed
from treadle.remote.coordinator import Coordinator, UploadedResult
from treadle.remote.ledger import Ledger
from treadle.remote.local import LocalWorkers
from treadle.remote.tokens import revoke
from treadle.runtime.groups import LOST, STALE, TIMED_OUT, Group, Lease, Metrics, Rejection
from treadle.runtime.metrics.timeline import Span
from treadle.runtime.reporting import Display
from treadle.runtime.rollouts import Activity, Worker
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.receiver import Fetch

# How long a `poll` with nothing else to do waits for an upload.
WAIT_SECONDS = 0.02
# How often it looks for workers that have fallen silent, or whose token has been revoked.
CHECK_WORKERS_SECONDS = 0.25
# A worker is barred at this many strikes.
MAX_STRIKES = 3


class RolloutValidator(Protocol):
    """The domain's part: what to tell a worker about a lease, and what to make of its result."""

    @property
    def busy(self) -> bool:
        """Say whether results are being checked or scored."""

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        """Note the versions that workers may sample with."""

    def describe(self, lease: Lease) -> Any:
        """Return what a worker needs to know of a lease, as JSON values.

        It returns None if nothing has to be sampled, and then `poll` will return the group.
        """

    def submit(self, lease: Lease, worker: str, payload: Any) -> None:
        """Begin to check and score a worker's result. `poll` will return the verdict."""

    def poll(self) -> list[Group | Rejection]:
        """Work for a moment, and return the results that have been accepted or rejected."""

    def forget(self, lease: Lease) -> None:
        """Drop all that is kept for a lease, which has ended one way or another."""

    def metrics(self) -> Metrics:
        """Return the metrics of the time since the last call."""


class _FailedAttempt(NamedTuple):
    """A worker's report that a row's task failed there."""

    worker: str
    why: str  # continues "its answer ..."


class RemoteWorkerPool:
    """Sends leases out, has their results validated, and bars the workers that cheat or fail."""

    # The workers have devices of their own, so the learner never has to wait for one.
    saturated = False

    def __init__(
        self,
        coordinator: Coordinator,
        validator: RolloutValidator,
        ledger: Ledger,
        display: Display,
        local: Worker | None,
    ) -> None:
        """`local` is the pool of workers on Ray, if the run has any."""
        self._coordinator = coordinator
        self._dispatcher = coordinator.dispatcher
        self._lock = coordinator.lock
        self._validator = validator
        self._ledger = ledger
        self._display = display
        self._local: LocalWorkers | None = None
        if local is not None:
            self._local = LocalWorkers(local, coordinator)

        self._newest_version = 0
        self._ended: list[Group] = []
        # These four are by lease id. The open leases are kept as the buffer granted them, and as
        # workers get them, with the validator's description as their note.
        self._open: dict[int, Lease] = {}
        self._described: dict[int, Lease] = {}
        # The worker whose result is being validated.
        self._authors: dict[int, str] = {}
        # The failure of a row that a second worker is trying.
        self._failed_attempts: dict[int, _FailedAttempt] = {}

        # A worker gets a strike for each row that fails there and then succeeds elsewhere. Each
        # row that it finishes takes one away.
        self._strikes: Counter[str] = Counter()
        self._barred: frozenset[str] = frozenset()
        self._workers_checked_at = 0.0

    def start(self, lease: Lease) -> None:
        """Queue a lease, for the next heartbeat of a worker that has room for it."""
        self._open[lease.id] = lease
        note = self._validator.describe(lease)
        if note is not None:
            self._described[lease.id] = replace(lease, note=note, example=None)
            self._send_out(lease)

    def poll(self) -> list[Group]:
        """Have the uploads validated, and return the groups that have ended."""
        if self._local is not None:
            for group in self._local.poll(self._newest_version, self._open):
                self._end(group)

        is_idle = not self._ended and self._local is None and not self._validator.busy
        for upload in self._take_uploads(wait=WAIT_SECONDS if is_idle else 0):
            lease_id = upload.lease.id
            if lease_id in self._open:
                self._authors[lease_id] = upload.worker
                self._validator.submit(self._open[lease_id], upload.worker, upload.payload)
        for verdict in self._validator.poll():
            self._handle_verdict(verdict)

        if time.monotonic() > self._workers_checked_at + CHECK_WORKERS_SECONDS:
            self._check_workers()
        ended = self._ended
        self._ended = []
        return ended

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease as dropped. The worker that has it finds that out with its next heartbeat."""
        with self._lock:
            if reason == TIMED_OUT and not self._dispatcher.present:
                raise RunFailed(
                    "Stopped, because no worker was there for a whole group_timeout, "
                    f"at {self._coordinator.url}."
                )
            self._dispatcher.cancel(lease)
        if lease.id not in self._open:
            return
        if reason == STALE and not lease.times_lost:
            # Its worker may just have vanished, so the row gets one more chance.
            reason = LOST
        self._end(Group(self._open[lease.id], lease.version, dropped=reason))

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        """Offer new versions to the workers, whose blobs `fetch` reads."""
        self._coordinator.offer(manifests, fetch)
        self._validator.offer(manifests, fetch)
        self._newest_version = manifests[-1].step
        self._check_workers()

    def refresh_weights(self) -> None:
        """Do nothing, because each worker refreshes its own when it has downloaded them."""

    def sleep(self) -> None:
        """Do nothing, because nothing here holds much memory."""

    @property
    def activity(self) -> Activity:
        """Return what the run is waiting for."""
        if self._dispatcher.has_work_out:
            return Activity.SAMPLE
        if self._validator.busy:
            return Activity.REWARD
        with self._lock:
            for worker in self._dispatcher.present:
                if worker.is_active and worker.version != self._newest_version:
                    return Activity.WEIGHTS
        return Activity.WAIT

    @property
    def barred_workers(self) -> Set[str]:
        """Return the names of the workers whose groups must not be trained on."""
        return self._barred

    def end_step(self, learner_seconds: float) -> Metrics:
        """Park or activate workers, write down what each has done, and return the metrics."""
        metrics = self._validator.metrics()
        # Verification takes its turn with learning, so it slows the learner's pace too.
        metrics["learner_seconds"] = learner_seconds + metrics.get("verify_seconds", 0)
        with self._lock:
            self._dispatcher.end_step(metrics["learner_seconds"])
        return metrics | self._ledger.write(self._coordinator)

    def spans(self) -> list[Span]:
        """Return what the workers have done since this was last called."""
        with self._lock:
            return self._dispatcher.timeline.drain()

    # A lease's way

    def _send_out(self, lease: Lease, *, exclude: str | None = None) -> None:
        self._authors.pop(lease.id, None)
        with self._lock:
            self._dispatcher.add(self._described[lease.id], exclude=exclude)

    def _take_uploads(self, wait: float) -> list[UploadedResult]:
        """Return all results that have arrived, after waiting up to `wait` seconds for one."""
        queue = self._coordinator.uploads
        uploads = []
        with suppress(Empty):
            uploads.append(queue.get(timeout=wait))
            while True:
                uploads.append(queue.get_nowait())
        return uploads

    def _handle_verdict(self, verdict: Group | Rejection) -> None:
        # A group for which nothing had to be sampled has no author.
        author = self._authors.get(verdict.lease.id, "")
        if author in self._barred:
            self._send_out(verdict.lease)
        elif isinstance(verdict, Group):
            self._accept(verdict, author)
        elif verdict.failed is not None:
            self._retry_elsewhere(verdict.failed, _FailedAttempt(author, verdict.why))
        else:
            self._bar(author, f"its answer to {verdict.lease.work} {verdict.why}")
            self._send_out(verdict.lease)

    def _accept(self, group: Group, author: str) -> None:
        if self._strikes[author] > 0:
            self._strikes[author] -= 1
        authors = [author] if author else []
        self._end(replace(group, workers=authors))

    def _retry_elsewhere(self, failed_group: Group, failure: _FailedAttempt) -> None:
        """Let one other worker try a row that failed, to tell a bad row from a broken worker."""
        lease = failed_group.lease
        with self._lock:
            active = {worker.name for worker in self._dispatcher.present if worker.is_active}
        other_workers = active - {failure.worker}
        if other_workers and lease.id not in self._failed_attempts:
            self._failed_attempts[lease.id] = failure
            self._send_out(lease, exclude=failure.worker)
        else:
            self._end(failed_group)

    def _end(self, group: Group) -> None:
        lease = group.lease
        self._validator.forget(lease)
        self._open.pop(lease.id, None)
        self._described.pop(lease.id, None)
        self._authors.pop(lease.id, None)
        self._ended.append(group)

        failure = self._failed_attempts.pop(lease.id, None)
        if failure is not None and not group.dropped:
            self._add_strike(failure, lease)

    # Whom to trust

    def _add_strike(self, failure: _FailedAttempt, lease: Lease) -> None:
        self._strikes[failure.worker] += 1
        if self._strikes[failure.worker] >= MAX_STRIKES:
            self._bar(
                failure.worker,
                f"rows that fail there succeed elsewhere. Its answer to {lease.work} {failure.why}",
            )

    def _bar(self, name: str, why: str) -> None:
        """Revoke a worker's token, which lasts through a resume, and remove the worker."""
        if name in self._barred:
            return
        revoke(name, self._coordinator.revoked_file)
        self._barred |= {name}
        self._remove_barred(name, why)

    def _remove_barred(self, name: str, why: str) -> None:
        with self._lock:
            self._dispatcher.leave(self._dispatcher.workers[name])
        del self._strikes[name]
        self._display.warn(
            f"The worker {name} is barred, because {why}. Its rows that are not trained on yet go "
            f"out again. To let it back in, remove it from {self._coordinator.revoked_file}."
        )

    def _check_workers(self) -> None:
        """Remove the workers that are silent or revoked, and tell the user who came and went."""
        self._workers_checked_at = time.monotonic()
        # The user may add names to the file, or remove them, at any time.
        revoked = self._coordinator.auth.revoked_names()
        with self._lock:
            silent = self._dispatcher.expire()
        for name in self._coordinator.present_names() & revoked:
            self._remove_barred(name, "its token was revoked")
        self._barred = revoked

        for worker in silent:
            self._display.warn(
                f"The worker {worker.name} fell silent, and any rows that it had go out again."
            )
        while not self._coordinator.notices.empty():
            self._display.say(self._coordinator.notices.get())
