"""Blocks flow from the coordinator down two binary trees of relays, half of them down each.

A relay that has children in one tree is a leaf in the other. So the coordinator and each relay send a version about
once, however many workers there are, and the last has it only a few blocks later than the first.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from treadle.errors import UserError
from treadle.remote.blocks import BLOCK_BYTES, Blocks, BlockStore
from treadle.remote.link import TIMEOUT, Forgotten, Link, Over, Unreachable
from treadle.remote.protocol import MOST_DIGESTS, STRIPES, Listing, Source, Wanted
from treadle.runtime.transfer.manifest import Unavailable, digest_of

HOP_SECONDS = (
    2.0  # of patience for each relay above, so that the one nearest to a fault goes around it first
)
SLOW = 4  # times slower than the best source of late
LEAST_RATE = 100_000  # bytes a second that the best source is taken to have, before any is known
AVOID_SECONDS = 300


class WrongBlock(Exception):
    """It does not have the digest that it was asked for by."""


def ancestors(name: str, relays: Sequence[str], leaves: Sequence[str], stripe: int) -> list[str]:
    """Nearest first. Workers that cannot relay are dealt evenly to those that can, and last to the coordinator."""
    order, line = relays[::-1] if stripe else relays, []
    if name in order:
        place = (order.index(name) - 1) // 2
    else:
        place = len(order) - 1 - leaves.index(name) % (len(order) + 1) if name in leaves else -1
    while place >= 0:
        line.append(order[place])
        place = (place - 1) // 2
    return line


class Downloader:
    def __init__(
        self, origin: Link, store: BlockStore, over: threading.Event, say: Callable[[str], None]
    ) -> None:
        self._origin, self._store, self._over, self._say = origin, store, over, say
        self._blobs: dict[str, Blocks] = {}
        self._avoided: dict[Source, float] = {}  # until then
        self._links: dict[Source, Link] = {}
        self._best_rate = 0.0  # bytes a second in one stripe
        self.relay_token, self.blocks_received = "", 0

    def download(self, blobs: Sequence[str]) -> None:
        """Raises Unreachable, or Unavailable if the coordinator has one no longer. What did arrive is kept."""
        for start in range(0, len(blobs), MOST_DIGESTS):
            some = list(blobs[start : start + MOST_DIGESTS])
            listing = self._origin.call("listing", Wanted(digests=some), Listing)
            if listing.blobs.keys() != set(some):
                raise Unavailable("the coordinator has moved on from that version")
            self._blobs |= listing.blobs
            stripes = [self._missing(some, stripe) for stripe in range(STRIPES)]
            for source in self._links.keys() - {
                source for sources in listing.sources for source in sources
            }:
                self._links.pop(source).close()
            self._store.expected = set().union(*stripes)
            try:
                with ThreadPoolExecutor(STRIPES) as threads:
                    list(threads.map(self._download_stripe, stripes, listing.sources))
            finally:
                self._store.expected = ()

    def _missing(self, blobs: Sequence[str], stripe: int) -> dict[str, int]:
        blocks = (block for blob in blobs for block in self._blobs[blob][stripe::STRIPES])
        return {digest: size for digest, size in blocks if not self._store.get(digest)}

    def _download_stripe(self, missing: dict[str, int], sources: Sequence[Source]) -> None:
        for place, source in enumerate(sources):
            if missing and self._avoided.get(source, 0) < time.monotonic():
                self._ask_relay(source, missing, depth=len(sources) - place)
        try:
            self._receive(self._origin, missing, None)
        except WrongBlock:
            raise Unreachable("a block was damaged on the way") from None
        if missing:
            raise Unavailable("the coordinator has moved on from that version")

    def _ask_relay(self, source: Source, missing: dict[str, int], depth: int) -> None:
        hop = HOP_SECONDS + (SLOW * BLOCK_BYTES / self._best_rate if self._best_rate else 0)
        try:
            if source not in self._links:
                self._links[source] = Link(
                    source.url, self._origin.name, self.relay_token, source.certificate
                )
            self._receive(self._links[source], missing, depth * hop)
        except WrongBlock:
            self._avoided[source] = math.inf
            self._say(f"The relay {source.url} sent a wrong block, and is not asked again.")
        except (
            Unreachable,
            Forgotten,
            UserError,
            OSError,
            ValueError,
            TypeError,
        ):  # the last three for a certificate
            self._avoided[source] = time.monotonic() + AVOID_SECONDS
            self._say(
                f"The relay {source.url} is slow or out of reach, and is avoided for a while."
            )

    def _receive(self, link: Link, missing: dict[str, int], patience: float | None) -> None:
        """As many as it has. Those that arrive are taken out of `missing`."""
        started, received, blocks = time.monotonic(), 0, list(missing.items())
        for start in range(0, len(blocks), MOST_DIGESTS):
            due, buffer = blocks[start : start + MOST_DIGESTS][::-1], bytearray()
            with link.stream(
                "blocks", Wanted(digests=[own for own, _ in due[::-1]]), patience or TIMEOUT
            ) as parts:
                for part in parts:
                    buffer, received = buffer + part, received + len(part)
                    while due and len(buffer) >= due[-1][1]:
                        digest, size = due.pop()
                        self._keep(digest, bytes(buffer[:size]))
                        del buffer[:size], missing[digest]
                    if buffer and not due:
                        raise WrongBlock
                    allowed = (patience or math.inf) + SLOW * received / max(
                        self._best_rate, LEAST_RATE
                    )
                    if time.monotonic() - started > allowed:
                        raise Unreachable
            if due:
                break
        if received > SLOW * BLOCK_BYTES:
            self._best_rate = max(0.9 * self._best_rate, received / (time.monotonic() - started))

    def _keep(self, digest: str, data: bytes) -> None:
        if self._over.is_set():
            raise Over
        if digest_of(data) != digest:
            raise WrongBlock
        self._store.put(digest, data)
        self.blocks_received += 1

    def read(self, blob: str) -> Iterator[bytes]:
        """Block by block."""
        if blob not in self._blobs:
            self.download([blob])
        for block, _ in self._blobs[blob]:
            if (data := self._store.get(block)) is None:
                raise Unavailable("a block has gone from the disk")
            yield data

    def keep_only(self, blobs: set[str]) -> None:
        self._blobs = {blob: blocks for blob, blocks in self._blobs.items() if blob in blobs}
        self._store.keep_only({block for blocks in self._blobs.values() for block, _ in blocks})

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()
