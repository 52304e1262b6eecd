"""A remote worker's time with a run. It samples on this thread, keeps in touch on another and downloads on a third."""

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
from treadle.remote.broadcast import Downloader
from treadle.remote.link import Forgotten, Link, Over, Unreachable, persistently
from treadle.remote.protocol import (
    Farewell,
    Heartbeat,
    HeartbeatReply,
    Hello,
    Offer,
    Setup,
    Ticket,
    Welcome,
)
from treadle.remote.relay import RelayServer
from treadle.remote.settings import WorkerSettings
from treadle.runtime.groups import STALE, Lease
from treadle.runtime.rollouts import Worker
from treadle.runtime.transfer.manifest import Manifest, Unavailable, blobs_of
from treadle.runtime.transfer.receiver import Receiver
from treadle.runtime.weights import Weights

WAIT_SECONDS, FAREWELL_SECONDS = 0.1, 2
T = TypeVar("T")


class WorkerParts(NamedTuple):
    """The domain's part."""

    worker: Worker
    start: Callable[
        [Lease], None
    ]  # in place of the worker's, since a lease's note is what the examiner described
    weights: Weights
    encode: Callable[[Any], Any]  # a payload
    tensors: Mapping[str, torch.Tensor] = {}  # the trainable ones, as the model's files have them


# Given the setup, a function that downloads its files into a folder, and a stack that stays open for the shift.
Build = Callable[[Setup, Callable[[], Path], ExitStack], WorkerParts]


class Changed(Exception):
    """The run has come back with another model or other settings."""


def work_shifts(
    link: Link, settings: WorkerSettings, folder: Path, build: Build, say: Callable[[str], None]
) -> int:
    """Until the run ends. Returns the number of rows that it sent."""
    store, rows = BlockStore(folder / "blocks"), 0
    with ExitStack() as stack:
        relay = (
            stack.enter_context(closing(RelayServer(store, settings.relay)))
            if settings.relay
            else None
        )
        while True:
            shift = WorkerClient(link, settings, store, relay, say)
            try:
                shift.run(build, folder / "files")
            except Changed:
                say("The run has changed, so this worker starts afresh.")
                rows += shift.rows
            except Over:
                return rows + shift.rows
            except (UserError, RunFailed, KeyboardInterrupt):
                shift.leave()
                raise


class WorkerClient:
    def __init__(
        self,
        link: Link,
        settings: WorkerSettings,
        store: BlockStore,
        relay: RelayServer | None,
        say: Callable[[str], None],
    ) -> None:
        self._link, self._settings, self._relay, self._say = link, settings, relay, say
        self._over, self._has_orders, self._has_offer, self._has_news = (
            threading.Event() for _ in range(4)
        )
        self._downloader = Downloader(link, store, self._over, say)
        self._why_over: Exception = Over()
        self._session = ""
        self._offer: Offer | None = None
        self._held: int | None = None
        self._tickets: dict[int, Ticket] = {}
        self._results: dict[
            int, tuple[Any, int]
        ] = {}  # by ticket, with their sizes, until they are delivered
        self.rows = 0

    def run(self, build: Build, folder: Path) -> None:
        """Raises Over when the run has ended."""
        with ExitStack() as stack, suppress(Over):
            stack.callback(self._downloader.close)
            self._welcome = self._join()
            self._beside(self._keep_in_touch, stack)
            hand = build(
                self._welcome.setup,
                partial(self._persistently, partial(self._get_files, folder)),
                stack,
            )
            self._beside(partial(self._follow_offers, hand), stack)
            self._sample(hand)
        raise self._why_over

    def leave(self) -> None:
        """So that its rows need not wait for the timeout."""
        if self._session:
            farewell = self._link.stream("leave", Farewell(session=self._session), FAREWELL_SECONDS)
            with suppress(Unreachable, Forgotten, UserError), farewell:
                pass

    def _beside(self, job: Callable[[], None], stack: ExitStack) -> None:
        def run() -> None:
            try:
                job()
            except Over:
                pass
            except Exception as error:
                self._why_over = error
            self._over.set()

        (thread := threading.Thread(target=run, daemon=True)).start()
        stack.callback(thread.join, 10 * WAIT_SECONDS)
        stack.callback(self._over.set)

    def _persistently(self, attempt: Callable[[], T]) -> T:
        patience, downloader = self._settings.patience, self._downloader
        return persistently(
            attempt, patience, self._over, self._say, lambda: downloader.blocks_received
        )

    def _join(self) -> Welcome:
        hello = Hello(price=self._settings.price, relay=self._relay.card if self._relay else None)
        welcome = self._persistently(partial(self._link.call, "join", hello, Welcome))
        self._session, self._downloader.relay_token = welcome.session, welcome.relay_token
        if self._relay:
            self._relay.open_to(welcome.relay_token)
        self._say(f"Joined {self._link.url} as {self._link.name}.")
        return welcome

    def _keep_in_touch(self) -> None:
        is_parked = False
        while True:
            self._has_news.clear()
            try:
                orders = self._persistently(self._turn)
            except Forgotten:
                before, self._welcome = self._welcome, self._join()
                if self._welcome.setup != before.setup:
                    raise Changed from None
                continue
            if orders.has_ended:
                return
            if orders.is_parked != is_parked:
                self._say(
                    "Parked, since the others suffice."
                    if (is_parked := orders.is_parked)
                    else "Needed again."
                )
            self._has_news.wait(0 if self._results else orders.pause)

    def _turn(self) -> HeartbeatReply:
        results, room = dict[int, Any](), self._welcome.upload_bytes // 2
        for ticket, (payload, size) in list(self._results.items()):
            if (room := room - size) > 0 or not results:
                results[ticket] = payload
        seen = self._offer.id if self._offer else None
        turn = Heartbeat(
            session=self._session,
            seen=seen,
            held=self._held,
            tickets=list(self._tickets),
            results=results,
        )
        orders = self._link.call("turn", turn, HeartbeatReply)
        known = self._tickets | {ticket.id: ticket for ticket in orders.tickets}
        self._tickets = {ticket: known[ticket] for ticket in orders.keep if ticket in known}
        for ticket in results:
            del self._results[ticket]
        self.rows += len(results)
        if orders.offer:
            self._offer = orders.offer
            self._has_offer.set()
        self._has_orders.set()
        return orders

    def _get_files(self, folder: Path) -> Path:
        files = self._welcome.setup.files
        try:
            self._downloader.download(list(dict.fromkeys(files.values())))
        except Unavailable:
            raise Changed from None
        shutil.rmtree(folder, ignore_errors=True)
        for name, blob in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(self._downloader.read(blob))
        return folder

    def _follow_offers(self, hand: WorkerParts) -> None:
        """Sampling goes on meanwhile. After a download it turns to the newest offer, and skips any between."""
        receiver, downloader, kept = Receiver(hand.tensors), self._downloader, set[str]()

        def accept(manifests: list[Manifest]) -> None:
            downloader.download(receiver.needed(manifests))
            hand.weights.hold(
                receiver.receive(manifests, lambda _, blob: b"".join(downloader.read(blob)))
            )

        while not self._over.is_set():
            self._has_offer.clear()
            if (offer := self._offer) and offer.id != self._held:
                manifests = list(map(Manifest.from_json, offer.manifests))
                with suppress(Unavailable):  # a newer offer is on its way
                    self._persistently(partial(accept, manifests))
                    self._held = offer.id
                    self._has_news.set()
                    blobs = set(
                        blobs_of(manifests)
                    )  # the last version's stay too, for those that are behind
                    downloader.keep_only({*self._welcome.setup.files.values(), *kept, *blobs})
                    kept = blobs
            self._has_offer.wait(10 * WAIT_SECONDS)

    def _sample(self, hand: WorkerParts) -> None:
        running: dict[int, Lease] = {}
        started: set[int] = set()
        while not self._over.is_set():
            self._has_orders.clear()
            tickets = self._tickets
            for ticket in running.keys() - tickets.keys():
                hand.worker.abort(running.pop(ticket), STALE)
            for own in (own for own in tickets.values() if own.id not in started):
                running[own.id] = Lease(own.id, own.work, own.version, math.inf, note=own.note)
                hand.start(running[own.id])
            started = set(tickets)
            if self._held is not None:
                # Another thread downloads the weights, and this one loads them into the engine.
                hand.worker.refresh_weights()
            for group in hand.worker.poll():
                if running.pop(group.lease.id, None):
                    self._deliver(group.lease, hand.encode(group.payload))
            if not running:
                self._has_orders.wait(WAIT_SECONDS)

    def _deliver(self, lease: Lease, payload: Any) -> None:
        if (size := len(json.dumps(payload))) > 0.9 * self._welcome.upload_bytes:
            raise RunFailed(
                f"The episodes of {lease.work} take {size / 1e6:.3g} MB. Raise the run's remote.upload_mb."
            )
        self._results[lease.id] = payload, size
        self._has_news.set()
