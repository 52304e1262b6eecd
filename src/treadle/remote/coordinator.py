"""The run's server. It answers on threads of its own, so workers are served while the learner is busy."""

import secrets
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from treadle.remote.blocks import BlobStore
from treadle.remote.broadcast import ancestors
from treadle.remote.dispatch import Dispatcher, WorkerState
from treadle.remote.protocol import (
    GREETING,
    STRIPES,
    Farewell,
    Heartbeat,
    HeartbeatReply,
    Hello,
    Listing,
    Message,
    Offer,
    Setup,
    Source,
    Ticket,
    Wanted,
    Welcome,
)
from treadle.remote.service import Caller, Route, Service
from treadle.remote.settings import RemoteRunSettings
from treadle.remote.tokens import Refusal, TokenAuth, read_token
from treadle.runtime.groups import Lease
from treadle.runtime.http import url_of
from treadle.runtime.transfer.manifest import Manifest, blobs_of
from treadle.runtime.transfer.receiver import Fetch

MOST_WORKERS = 10_000
TURNS_A_SECOND, LEAST_PAUSE = 200, 0.05  # of all workers together, and between one's own
FAREWELL_SECONDS = 5
REMEMBERED_OFFERS = 1000


class Arrival(NamedTuple):
    lease: Lease
    worker: str
    payload: Any


class _WorkerService(Service):
    shared = GREETING  # another version may render or sample otherwise, and would then be barred as a cheat


class Coordinator:
    def __init__(
        self, settings: RemoteRunSettings, dispatcher: Dispatcher, revoked: Path, offers: int
    ) -> None:
        """The latest `offers` can be downloaded. Hold `lock` to use the dispatcher."""
        self.dispatcher, self.auth, self.lock = (
            dispatcher,
            TokenAuth(read_token(), revoked),
            threading.Lock(),
        )
        self.arrivals, self.news, self.sent_bytes = SimpleQueue[Arrival](), SimpleQueue[str](), 0
        self._limits, self._shelf, self._relay_token = (
            settings.remote,
            BlobStore(offers),
            secrets.token_hex(),
        )
        self._upload_bytes = int(settings.remote.upload_mb * 1e6)
        self.revoked_file = revoked
        self._setup: Setup | None = None
        self._offer: Offer | None = None
        self._versions: dict[int | None, int] = {}  # by offer
        self._sessions: dict[str, str] = {}
        self._relays: dict[str, Source] = {}
        self._has_ended = False
        routes = {
            "knock": Route(Message, lambda _, message: message),
            "join": Route(Hello, self._join),
            "leave": Route(Farewell, self._leave),
            "turn": Route(Heartbeat, self._turn, self._upload_bytes),
            "listing": Route(Wanted, self._listing),
            "blocks": Route(Wanted, self._blocks),
        }
        self._service = _WorkerService(
            routes, self.auth, str(settings.listen), settings.tls_cert, settings.tls_key
        )
        self.url = self._service.url

    def open(self, settings: dict[str, Any], files: Mapping[str, Path]) -> None:
        self._setup = Setup(
            settings=settings,
            files={name: self._shelf.add_file(path) for name, path in files.items()},
        )

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        self._shelf.offer(
            {blob: partial(fetch, origin, blob) for blob, origin in blobs_of(manifests).items()}
        )
        offer, step = (
            Offer(id=secrets.randbits(48), manifests=[own.to_json() for own in manifests]),
            manifests[-1].step,
        )
        with self.lock:
            has_gone_back = step <= max(self._versions.values(), default=-1)
            kept = [] if has_gone_back else list(self._versions.items())[-REMEMBERED_OFFERS:]
            self._offer, self._versions = offer, dict(kept) | {offer.id: step}
            self.dispatcher.publish(step)

    def present_names(self) -> set[str]:
        with self.lock:
            return {member.name for member in self.dispatcher.present}

    def _join(self, caller: Caller, hello: Hello) -> Welcome:
        with self.lock:
            if not (setup := self._setup):
                raise Refusal(503, "it is still loading")
            if len(self._sessions) >= MOST_WORKERS and caller.name not in self._sessions:
                raise Refusal(
                    403, f"it has had {MOST_WORKERS:,} workers. Use a --name that it knows"
                )
            price = self.dispatcher.join(
                caller.name, self._limits.prices.get(caller.name, hello.price)
            ).price
            self._sessions[caller.name] = session = secrets.token_hex(8)
            about = f", at {price:g} an hour" if price else ""
            self._relays.pop(caller.name, None)
            if relay := hello.relay:
                url = url_of(caller.host, relay.port, is_secure=True)
                self._relays[caller.name] = Source(url=url, certificate=relay.certificate)
                about += f", and relays at {url}"
        self.news.put(f"The worker {caller.name} has joined{about}.")
        return Welcome(
            session=session,
            setup=setup,
            relay_token=self._relay_token,
            upload_bytes=self._upload_bytes,
        )

    def _leave(self, caller: Caller, farewell: Farewell) -> Message:
        with self.lock:
            self.dispatcher.leave(self._member(caller.name, farewell.session))
        self.news.put(f"The worker {caller.name} has left. Its own output says why.")
        return Message()

    def _member(self, name: str, session: str) -> WorkerState:
        if not ((member := self.dispatcher.members.get(name)) and member.is_present):
            raise Refusal(410, "join again")
        if session != self._sessions[name]:
            raise Refusal(
                409, f"another process has joined as {name}. Give each its own name or token"
            )
        return member

    def _turn(self, caller: Caller, turn: Heartbeat) -> HeartbeatReply:
        with self.lock:
            if self._has_ended:
                self._sessions.pop(caller.name, None)
                return HeartbeatReply(has_ended=True)
            member, dispatcher = self._member(caller.name, turn.session), self.dispatcher
            dispatcher.observe(member, self._versions.get(turn.held))
            for ticket, payload in turn.results.items():
                if lease := dispatcher.take_back(member, ticket):
                    self.arrivals.put(Arrival(lease, member.name, payload))
            dispatcher.deal(member)
            known, offer = set(turn.tickets), self._offer
            return HeartbeatReply(
                offer=offer if offer and member.is_active and offer.id != turn.seen else None,
                tickets=[
                    Ticket(id=ticket, work=lease.work, version=lease.version, note=lease.note)
                    for ticket, (lease, _) in member.tickets.items()
                    if ticket not in known
                ],
                keep=list(member.tickets),
                pause=self._pause,
                is_parked=not member.is_active,
            )

    @property
    def _pause(self) -> float:
        return min(
            max(LEAST_PAUSE, len(self.dispatcher.present) / TURNS_A_SECOND),
            self._limits.timeout / 4,
            60,
        )

    def _listing(self, caller: Caller, wanted: Wanted) -> Listing:
        with self.lock:
            active = [member.name for member in self.dispatcher.present if member.is_active]
            relays = {name: self._relays[name] for name in active if name in self._relays}
        leaves = [name for name in active if name not in relays]
        lines = [ancestors(caller.name, list(relays), leaves, stripe) for stripe in range(STRIPES)]
        return Listing(
            blobs={
                blob: blocks
                for blob in wanted.digests
                if (blocks := self._shelf.blocks_of(blob)) is not None
            },
            sources=[[relays[name] for name in line] for line in lines],
        )

    async def _blocks(self, _: Caller, wanted: Wanted) -> AsyncIterator[bytes]:
        for digest in wanted.digests:
            if (block := self._shelf.block(digest)) is None:
                return
            self.sent_bytes += len(block)
            yield bytes(block)

    def close(self, *, has_ended: bool) -> None:
        """Unless the run has ended, workers keep trying, and find it again when it is resumed."""
        self._has_ended, deadline = has_ended, time.monotonic() + self._pause + FAREWELL_SECONDS
        while (
            has_ended
            and time.monotonic() < deadline
            and self._sessions.keys() & self.present_names()
        ):
            time.sleep(LEAST_PAUSE)
        self._service.close()
