"""The run's server, which remote workers join.

It answers on threads of its own, so workers are served while the learner is busy. The loop's
thread shares the dispatcher with those threads, under a lock, and takes results from a queue.
"""

import secrets
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from treadle.remote.blocks import BlobStore
from treadle.remote.broadcast import ancestors
from treadle.remote.dispatch import Dispatcher, WorkerState
from treadle.remote.protocol import (
    MAX_HEARTBEAT_PAUSE,
    STRIPES,
    VERSION_HEADERS,
    AttemptSpec,
    BlockListing,
    DigestList,
    Heartbeat,
    HeartbeatReply,
    JoinReply,
    JoinRequest,
    LeaveRequest,
    ManifestOffer,
    Message,
    RelayAddress,
    WorkerSetup,
)
from treadle.remote.service import Caller, Route, Service
from treadle.remote.settings import RemoteRunSettings
from treadle.remote.tokens import RequestRefused, TokenAuth, read_token
from treadle.runtime.groups import Lease
from treadle.runtime.system.http import url_of
from treadle.runtime.transfer.manifest import Manifest, blobs_of
from treadle.runtime.transfer.receiver import Fetch

MAX_WORKERS = 10_000
# All workers together are asked to send about this many, so each pauses longer as more join.
HEARTBEATS_A_SECOND = 200
MIN_HEARTBEAT_PAUSE = 0.05  # seconds
# A worker sends at least this many heartbeats in the time that it may be silent.
HEARTBEATS_PER_TIMEOUT = 4
# How long a run that has ended waits for its workers to hear of that, beyond their pause.
SHUTDOWN_SECONDS = 5
REMEMBERED_OFFERS = 1000


class UploadedResult(NamedTuple):
    """What a worker has sent for a lease. Nothing in the payload has been checked yet."""

    lease: Lease
    worker: str
    payload: Any


class Coordinator:
    """Answers the requests in `protocol`. The dispatcher decides who samples what."""

    def __init__(
        self, settings: RemoteRunSettings, dispatcher: Dispatcher, revoked: Path, offers: int
    ) -> None:
        """Start to listen. Workers can join once `open` has been called.

        The file `revoked` names the barred workers. The latest `offers` offers can be downloaded.
        """
        self.dispatcher = dispatcher
        # Whoever uses the dispatcher holds this.
        self.lock = threading.Lock()
        self.auth = TokenAuth(read_token(), revoked)
        self.revoked_file = revoked
        # The server's threads fill these, and the loop's thread empties them.
        self.uploads: SimpleQueue[UploadedResult] = SimpleQueue()
        self.notices: SimpleQueue[str] = SimpleQueue()
        self.sent_bytes = 0

        self._settings = settings.remote
        self._max_upload_bytes = int(settings.remote.upload_mb * 1e6)
        self._blobs = BlobStore(offers)
        self._relay_token = secrets.token_hex()
        self._setup: WorkerSetup | None = None
        self._offer: ManifestOffer | None = None
        self._version_by_offer: dict[int | None, int] = {}
        self._session_by_worker: dict[str, str] = {}
        self._relay_by_worker: dict[str, RelayAddress] = {}
        self._has_ended = False

        routes = {
            "knock": Route(Message, self._knock),
            "join": Route(JoinRequest, self._join),
            "heartbeat": Route(Heartbeat, self._heartbeat, self._max_upload_bytes),
            "listing": Route(DigestList, self._list_blocks),
            "blocks": Route(DigestList, self._stream_blocks),
            "leave": Route(LeaveRequest, self._leave),
        }
        self._service = Service(
            routes,
            self.auth,
            str(settings.listen),
            settings.tls_cert,
            settings.tls_key,
            # Another release may render or sample otherwise, and would then be barred as a cheat.
            matching_headers=tuple(VERSION_HEADERS),
        )
        self.url = self._service.url

    def open(self, settings: dict[str, Any], files: Mapping[str, Path]) -> None:
        """Let workers join, and build themselves from these settings and files."""
        digests = {name: self._blobs.add_file(path) for name, path in files.items()}
        self._setup = WorkerSetup(settings=settings, files=digests)

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        """Offer new versions, whose blobs `fetch` reads. A worker's next heartbeat finds them."""
        readers = {blob: partial(fetch, rank, blob) for blob, rank in blobs_of(manifests).items()}
        self._blobs.add_offer(readers)
        offer = ManifestOffer(
            id=secrets.randbits(48), manifests=[manifest.to_json() for manifest in manifests]
        )
        version = manifests[-1].step
        with self.lock:
            self._remember_offer(offer.id, version)
            self._offer = offer
            self.dispatcher.publish(version)

    def present_names(self) -> set[str]:
        """Return the names of the workers that have joined and have not gone."""
        with self.lock:
            return {worker.name for worker in self.dispatcher.present}

    def close(self, *, has_ended: bool) -> None:
        """Stop the server. If the run has ended, first give the workers time to hear of that.

        Otherwise they keep trying, and find the run again when it is resumed.
        """
        self._has_ended = has_ended
        if has_ended:
            deadline = time.monotonic() + self._heartbeat_pause() + SHUTDOWN_SECONDS
            while self._has_uninformed_workers() and time.monotonic() < deadline:
                time.sleep(MIN_HEARTBEAT_PAUSE)
        self._service.close()

    def _has_uninformed_workers(self) -> bool:
        """Say whether a worker still has its session, which ends when it hears of the run's end."""
        return any(name in self._session_by_worker for name in self.present_names())

    def _remember_offer(self, offer_id: int, version: int) -> None:
        if version <= max(self._version_by_offer.values(), default=-1):
            # The learner has gone back to a checkpoint, so all earlier offers' weights are void.
            self._version_by_offer = {}
        recent = list(self._version_by_offer.items())[-REMEMBERED_OFFERS:]
        self._version_by_offer = dict(recent)
        self._version_by_offer[offer_id] = version

    # The routes, which run on the server's threads.

    def _knock(self, caller: Caller, request: Message) -> Message:
        """Answer with nothing. A caller that gets this far has the right token and release."""
        return Message()

    def _join(self, caller: Caller, request: JoinRequest) -> JoinReply:
        name = caller.name
        price = self._settings.prices.get(name, request.price)
        session = secrets.token_hex(8)
        relay = None
        if request.relay is not None:
            url = url_of(caller.host, request.relay.port, is_secure=True)
            relay = RelayAddress(url=url, certificate=request.relay.certificate)

        with self.lock:
            if self._setup is None:
                raise RequestRefused(HTTPStatus.SERVICE_UNAVAILABLE, "it is still loading")
            if name not in self._session_by_worker and len(self._session_by_worker) >= MAX_WORKERS:
                raise RequestRefused(
                    HTTPStatus.FORBIDDEN,
                    f"it has had {MAX_WORKERS:,} workers. Use a --name that it knows",
                )
            self.dispatcher.join(name, price)
            self._session_by_worker[name] = session
            self._relay_by_worker.pop(name, None)
            if relay is not None:
                self._relay_by_worker[name] = relay

        self.notices.put(_describe_join(name, price, relay))
        return JoinReply(
            session=session,
            setup=self._setup,
            relay_token=self._relay_token,
            max_upload_bytes=self._max_upload_bytes,
        )

    def _heartbeat(self, caller: Caller, heartbeat: Heartbeat) -> HeartbeatReply:
        """Take a worker's results, and give it as much new work as it has room for."""
        with self.lock:
            if self._has_ended:
                self._session_by_worker.pop(caller.name, None)
                return HeartbeatReply(has_ended=True)

            worker = self._present_worker(caller.name, heartbeat.session)
            version = self._version_by_offer.get(heartbeat.loaded_offer)
            self.dispatcher.record_heartbeat(worker, version)
            for attempt_id, payload in heartbeat.results.items():
                lease = self.dispatcher.complete(worker, attempt_id)
                if lease is not None:
                    self.uploads.put(UploadedResult(lease, worker.name, payload))
            self.dispatcher.assign(worker)

            return HeartbeatReply(
                offer=self._unseen_offer(worker, heartbeat),
                new_attempts=_unseen_attempts(worker, heartbeat),
                attempt_ids=list(worker.attempts),
                pause=self._heartbeat_pause(),
                is_parked=not worker.is_active,
            )

    def _unseen_offer(self, worker: WorkerState, heartbeat: Heartbeat) -> ManifestOffer | None:
        if not worker.is_active:
            # A parked worker downloads nothing.
            return None
        if self._offer is None or self._offer.id == heartbeat.seen_offer:
            return None
        return self._offer

    def _heartbeat_pause(self) -> float:
        """Return the seconds that a worker with nothing to report should wait."""
        pause = max(MIN_HEARTBEAT_PAUSE, len(self.dispatcher.present) / HEARTBEATS_A_SECOND)
        return min(pause, self._settings.timeout / HEARTBEATS_PER_TIMEOUT, MAX_HEARTBEAT_PAUSE)

    def _list_blocks(self, caller: Caller, request: DigestList) -> BlockListing:
        blobs = {}
        for blob in request.digests:
            blocks = self._blobs.blocks_of(blob)
            if blocks is not None:
                blobs[blob] = blocks
        return BlockListing(blobs=blobs, relays=self._relays_above(caller.name))

    def _relays_above(self, name: str) -> list[list[RelayAddress]]:
        """Return a worker's relays for each stripe, in the trees of those who are active now."""
        with self.lock:
            active = [worker.name for worker in self.dispatcher.present if worker.is_active]
            addresses = dict(self._relay_by_worker)
        relays = [worker for worker in active if worker in addresses]
        leaves = [worker for worker in active if worker not in addresses]
        by_stripe = []
        for stripe in range(STRIPES):
            relays_above = ancestors(name, relays, leaves, stripe)
            by_stripe.append([addresses[relay] for relay in relays_above])
        return by_stripe

    async def _stream_blocks(self, caller: Caller, request: DigestList) -> AsyncIterator[bytes]:
        """Yield the blocks in the order asked for, and stop at the first that is gone."""
        for digest in request.digests:
            block = self._blobs.block(digest)
            if block is None:
                return
            self.sent_bytes += len(block)
            yield bytes(block)

    def _leave(self, caller: Caller, request: LeaveRequest) -> Message:
        with self.lock:
            self.dispatcher.leave(self._present_worker(caller.name, request.session))
        self.notices.put(f"The worker {caller.name} has left. Its own output says why.")
        return Message()

    def _present_worker(self, name: str, session: str) -> WorkerState:
        """Return the caller's state, or refuse a caller whose session is not the current one."""
        worker = self.dispatcher.workers.get(name)
        if worker is None or not worker.is_present:
            raise RequestRefused(HTTPStatus.GONE, "join again")
        if session != self._session_by_worker[name]:
            raise RequestRefused(
                HTTPStatus.CONFLICT,
                f"another process has joined as {name}. Give each its own name or token",
            )
        return worker


def _unseen_attempts(worker: WorkerState, heartbeat: Heartbeat) -> list[AttemptSpec]:
    """Return the attempts that the worker has not listed, which makes up for any lost reply."""
    known_ids = set(heartbeat.attempt_ids)
    specs = []
    for attempt_id, attempt in worker.attempts.items():
        if attempt_id not in known_ids:
            lease = attempt.lease
            specs.append(
                AttemptSpec(id=attempt_id, work=lease.work, version=lease.version, note=lease.note)
            )
    return specs


def _describe_join(name: str, price: float, relay: RelayAddress | None) -> str:
    text = f"The worker {name} has joined"
    if price:
        text += f", at {price:g} an hour"
    if relay is not None:
        text += f", and relays at {relay.url}"
    return f"{text}."
