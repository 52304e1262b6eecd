"""A remote worker's side of a run. It does three things at once, each on a thread of its own:

- the main thread samples;
- one sends heartbeats, which carry results to the run and bring new leases back;
- one downloads new weights, while sampling goes on with the old ones.
"""

import json
import math
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from treadle.errors import RunFailed, UserError
from treadle.remote.blocks import BlockStore
from treadle.remote.connection import Connection, SessionExpired, Unreachable
from treadle.remote.downloader import Downloader
from treadle.remote.protocol import (
    AttemptSpec,
    Heartbeat,
    HeartbeatReply,
    JoinReply,
    JoinRequest,
    LeaveRequest,
    ManifestOffer,
    WorkerSetup,
)
from treadle.remote.relay import RelayServer
from treadle.remote.retry import WorkerStopping, retry_while_unreachable
from treadle.remote.settings import WorkerSettings
from treadle.runtime.groups import STALE, Lease
from treadle.runtime.rollouts import Worker
from treadle.runtime.transfer.manifest import Manifest, VersionUnavailable, blobs_of
from treadle.runtime.transfer.receiver import WeightReceiver
from treadle.runtime.weights import Weights

# How long an idle thread waits for work before it looks whether the worker is stopping.
SAMPLER_WAIT_SECONDS = 0.1
DOWNLOADER_WAIT_SECONDS = 1.0
# How long a worker that stops waits for each of its threads, and for the run to note that it left.
THREAD_EXIT_SECONDS = 1.0
LEAVE_SECONDS = 2
# One result may take this share of a request. The rest is for the heartbeat around it.
MAX_RESULT_SHARE = 0.9

T = TypeVar("T")


class WorkerParts(NamedTuple):
    """What the domain builds for a remote worker."""

    worker: Worker
    # It stands in for `worker.start`, because a lease arrives with its example as JSON in its note.
    start: Callable[[Lease], None]
    weights: Weights
    # Turns a group's payload into JSON values.
    encode: Callable[[Any], Any]
    # The trainable tensors, as the model's files have them. What equals them is not downloaded.
    tensors: Mapping[str, torch.Tensor] = {}


# Builds the parts. It is given the run's setup, a function that downloads the setup's files and
# returns their folder, and a stack that stays open for as long as the parts are used.
BuildParts = Callable[[WorkerSetup, Callable[[], Path], ExitStack], WorkerParts]


class RunChanged(Exception):
    """The run has been resumed with another model or other settings."""


class _Result(NamedTuple):
    """A finished attempt's payload, which waits for a heartbeat to deliver it."""

    payload: Any
    size: int  # bytes of JSON


def run_worker(
    connection: Connection,
    settings: WorkerSettings,
    folder: Path,
    build: BuildParts,
    say: Callable[[str], None],
) -> int:
    """Sample for the run behind the connection until it ends. Return the number of rows sent."""
    store = BlockStore(folder / "blocks")
    rows_sent = 0
    with ExitStack() as stack:
        relay = None
        if settings.relay:
            relay = stack.enter_context(closing(RelayServer(store, settings.relay)))
        while True:
            client = WorkerClient(connection, settings, store, relay, say)
            try:
                client.run(build, folder / "files")
                return rows_sent + client.rows_sent
            except RunChanged:
                say("The run has changed, so this worker starts afresh.")
                rows_sent += client.rows_sent
            except (UserError, RunFailed, KeyboardInterrupt):
                client.leave()
                raise


class WorkerClient:
    """Works for a run with one model and one set of settings.

    The threads need no lock, because what one of them writes the others only read. The exception
    is `_results`, to which sampling adds, and from which the heartbeats remove.
    """

    def __init__(
        self,
        connection: Connection,
        settings: WorkerSettings,
        store: BlockStore,
        relay: RelayServer | None,
        say: Callable[[str], None],
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._relay = relay
        self._say = say

        # When any thread ends, they all do. If that was for an error, `run` raises it.
        self._stopping = threading.Event()
        self._thread_error: Exception | None = None
        self._wake_sampler = threading.Event()
        self._wake_heartbeat = threading.Event()
        self._wake_downloader = threading.Event()
        self._downloader = Downloader(connection, store, self._stopping, say)

        # The heartbeats write these.
        self._session = ""
        self._offer: ManifestOffer | None = None
        self._attempts: dict[int, AttemptSpec] = {}
        self.rows_sent = 0
        # The downloads write this.
        self._loaded_offer_id: int | None = None
        # Sampling adds to these, by attempt.
        self._results: dict[int, _Result] = {}

    def run(self, build: BuildParts, folder: Path) -> None:
        """Join the run, build the worker from the files that it sends, and sample until it ends."""
        with ExitStack() as stack, suppress(WorkerStopping):
            stack.callback(self._downloader.close)
            self._joined = self._join()
            # Heartbeats begin at once, or the run would give up on a worker that loads for long.
            self._start_thread(self._heartbeat_loop, stack)
            parts = build(self._joined.setup, partial(self._download_files, folder), stack)
            self._start_thread(partial(self._download_loop, parts), stack)
            self._sampling_loop(parts)
        if self._thread_error is not None:
            raise self._thread_error

    def leave(self) -> None:
        """Try once to tell the run that this worker stops, so that others get its rows at once."""
        if not self._session:
            return
        request = LeaveRequest(session=self._session)
        with (
            suppress(Unreachable, SessionExpired, UserError),
            self._connection.stream("leave", request, LEAVE_SECONDS),
        ):
            pass

    # Sampling

    def _sampling_loop(self, parts: WorkerParts) -> None:
        """Keep the worker at just those attempts that the run wants, and queue their results."""
        running: dict[int, Lease] = {}
        # A finished attempt is still listed until its result is delivered, and must not restart.
        started_ids: set[int] = set()
        while not self._stopping.is_set():
            self._wake_sampler.clear()
            attempts = self._attempts
            for attempt_id in running.keys() - attempts.keys():
                parts.worker.abort(running.pop(attempt_id), STALE)
            for attempt in attempts.values():
                if attempt.id not in started_ids:
                    running[attempt.id] = _lease_for(attempt)
                    parts.start(running[attempt.id])
            started_ids = set(attempts)

            if self._loaded_offer_id is not None:
                # Another thread downloads the weights, and this one loads them into the engine.
                parts.worker.refresh_weights()
            for group in parts.worker.poll():
                if group.lease.id in running:
                    del running[group.lease.id]
                    self._queue_result(group.lease, parts.encode(group.payload))
            if not running:
                self._wake_sampler.wait(SAMPLER_WAIT_SECONDS)

    def _queue_result(self, lease: Lease, payload: Any) -> None:
        size = len(json.dumps(payload))
        if size > MAX_RESULT_SHARE * self._joined.max_upload_bytes:
            raise RunFailed(
                f"The episodes of {lease.work} take {size / 1e6:.3g} MB. "
                "Raise the run's remote.upload_mb."
            )
        self._results[lease.id] = _Result(payload, size)
        self._wake_heartbeat.set()

    # Heartbeats

    def _join(self) -> JoinReply:
        registration = self._relay.registration if self._relay else None
        request = JoinRequest(price=self._settings.price, relay=registration)
        reply = self._retry(partial(self._connection.call, "join", request, JoinReply))
        self._session = reply.session
        self._downloader.relay_token = reply.relay_token
        if self._relay is not None:
            self._relay.accept_token(reply.relay_token)
        self._say(f"Joined {self._connection.url} as {self._connection.name}.")
        return reply

    def _join_again(self) -> None:
        """Join a run that has restarted, or that had taken this worker for gone."""
        setup = self._joined.setup
        self._joined = self._join()
        if self._joined.setup != setup:
            raise RunChanged

    def _heartbeat_loop(self) -> None:
        """Send heartbeats until the run has ended. One goes at once if there is news."""
        was_parked = False
        while True:
            self._wake_heartbeat.clear()
            try:
                reply = self._retry(self._send_heartbeat)
            except SessionExpired:
                self._join_again()
                continue
            if reply.has_ended:
                return

            if reply.is_parked and not was_parked:
                self._say("Parked, since the others suffice.")
            elif was_parked and not reply.is_parked:
                self._say("Needed again.")
            was_parked = reply.is_parked
            if not self._results:
                self._wake_heartbeat.wait(reply.pause)

    def _send_heartbeat(self) -> HeartbeatReply:
        results = self._results_that_fit()
        heartbeat = Heartbeat(
            session=self._session,
            seen_offer=self._offer.id if self._offer else None,
            loaded_offer=self._loaded_offer_id,
            attempt_ids=list(self._attempts),
            results=results,
        )
        reply = self._connection.call("heartbeat", heartbeat, HeartbeatReply)

        known = self._attempts | {attempt.id: attempt for attempt in reply.new_attempts}
        # The dictionary is replaced whole, so that the sampler never sees it half changed.
        self._attempts = {
            attempt_id: known[attempt_id] for attempt_id in reply.attempt_ids if attempt_id in known
        }
        # Only a reply shows that results have arrived. Without one, they are sent again.
        for attempt_id in results:
            del self._results[attempt_id]
        self.rows_sent += len(results)

        if reply.offer is not None:
            self._offer = reply.offer
            self._wake_downloader.set()
        self._wake_sampler.set()
        return reply

    def _results_that_fit(self) -> dict[int, Any]:
        """Return the oldest result's payload, and as many more as fit into half of a request."""
        payloads: dict[int, Any] = {}
        free_bytes = self._joined.max_upload_bytes // 2
        for attempt_id, result in list(self._results.items()):
            free_bytes -= result.size
            if payloads and free_bytes <= 0:
                break
            payloads[attempt_id] = result.payload
        return payloads

    # Downloads

    def _download_files(self, folder: Path) -> Path:
        """Download the setup's files into the folder, and return it."""
        self._retry(partial(self._write_files, folder))
        return folder

    def _write_files(self, folder: Path) -> None:
        files = self._joined.setup.files
        distinct_blobs = list(dict.fromkeys(files.values()))
        try:
            self._downloader.download(distinct_blobs)
        except VersionUnavailable:
            # A run serves its files for as long as it lasts, so this must be another run.
            raise RunChanged from None
        shutil.rmtree(folder, ignore_errors=True)
        for name, blob in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(self._downloader.read(blob))

    def _download_loop(self, parts: WorkerParts) -> None:
        """Download the newest offer, again and again. Any that come in between are skipped."""
        receiver = WeightReceiver(parts.tensors)
        previous_blobs: set[str] = set()
        while not self._stopping.is_set():
            self._wake_downloader.clear()
            offer = self._offer
            if offer is not None and offer.id != self._loaded_offer_id:
                manifests = [Manifest.from_json(manifest) for manifest in offer.manifests]
                # If the run has moved on from these versions, a newer offer is on its way.
                with suppress(VersionUnavailable):
                    self._retry(partial(self._download_weights, manifests, receiver, parts.weights))
                    self._loaded_offer_id = offer.id
                    self._wake_heartbeat.set()

                    # The previous offer's blobs stay too, to be relayed to workers that are behind.
                    blobs = set(blobs_of(manifests))
                    file_blobs = set(self._joined.setup.files.values())
                    self._downloader.keep_only(file_blobs | previous_blobs | blobs)
                    previous_blobs = blobs
            self._wake_downloader.wait(DOWNLOADER_WAIT_SECONDS)

    def _download_weights(
        self, manifests: list[Manifest], receiver: WeightReceiver, weights: Weights
    ) -> None:
        self._downloader.download(receiver.needed(manifests))
        weights.hold(receiver.receive(manifests, self._read_blob))

    def _read_blob(self, rank: int, blob: str) -> bytes:
        """Return a blob's bytes. Which rank made it does not matter here."""
        return b"".join(self._downloader.read(blob))

    # What the threads have in common

    def _start_thread(self, loop: Callable[[], None], stack: ExitStack) -> None:
        thread = threading.Thread(target=self._run_thread, args=(loop,), daemon=True)
        thread.start()
        # The stack closes in reverse: it first tells the thread to stop, and then waits for it.
        stack.callback(thread.join, THREAD_EXIT_SECONDS)
        stack.callback(self._stopping.set)

    def _run_thread(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except WorkerStopping:
            pass
        except Exception as error:
            self._thread_error = error
        self._stopping.set()

    def _retry(self, action: Callable[[], T]) -> T:
        return retry_while_unreachable(
            action,
            patience=self._settings.patience,
            progress=lambda: self._downloader.blocks_received,
            stopping=self._stopping,
            say=self._say,
        )


def _lease_for(attempt: AttemptSpec) -> Lease:
    """Return an attempt as a lease without a deadline. The run says when to give it up."""
    return Lease(attempt.id, attempt.work, attempt.version, math.inf, note=attempt.note)
