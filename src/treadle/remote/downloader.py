"""Downloads blobs to a worker: from the relays above it, and from the coordinator if they fail."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from treadle.errors import UserError
from treadle.remote.blocks import MAX_BLOCK_BYTES, BlockStore
from treadle.remote.connection import TIMEOUT_SECONDS, Connection, SessionExpired, Unreachable
from treadle.remote.protocol import (
    MAX_DIGESTS,
    STRIPES,
    BlockInfo,
    BlockListing,
    DigestList,
    RelayAddress,
)
from treadle.remote.retry import WorkerStopping
from treadle.runtime.transfer.manifest import VersionUnavailable, digest_of

# A worker waits this long for each relay above it. So when one fails, the worker just below gives
# up on it first, and those further down need not give up on anyone.
HOP_SECONDS = 2.0
# A relay is too slow if it takes this many times as long as the best recent download did.
SLOWDOWN_LIMIT = 4
# Bytes a second that the best download is taken to have reached, at the least.
MIN_RATE = 100_000
# The share of the best rate that is still remembered after another download.
RATE_DECAY = 0.9
AVOID_SECONDS = 300
# A relay's certificate comes from another worker, and a malformed one raises one of these.
CERTIFICATE_ERRORS = (OSError, ValueError, TypeError)

# The sizes of the blocks that are still to be fetched, by digest.
MissingBlocks = dict[str, int]


class WrongBlock(Exception):
    """The bytes that arrived are not the block that was asked for."""


class Downloader:
    """Fetches blobs into a `BlockStore`, with a thread for each stripe.

    Relays need not be trusted. The digests come from the coordinator, and each block is checked.
    """

    def __init__(
        self,
        coordinator: Connection,
        store: BlockStore,
        stopping: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        self._coordinator = coordinator
        self._store = store
        self._stopping = stopping
        self._say = say
        self._blocks_by_blob: dict[str, list[BlockInfo]] = {}
        self._connections: dict[RelayAddress, Connection] = {}
        self._avoided_until: dict[RelayAddress, float] = {}
        # Bytes a second in one stripe. It is 0 until a download has been measured.
        self._best_rate = 0.0
        # The coordinator gives this out when the worker joins.
        self.relay_token = ""
        self.blocks_received = 0

    def download(self, blobs: Sequence[str]) -> None:
        """Fetch those blocks of the blobs that are not on the disk yet.

        It raises if the coordinator cannot be reached, or no longer has one of the blobs. The
        blocks that did arrive are kept, so the next call goes on from there.
        """
        for start in range(0, len(blobs), MAX_DIGESTS):
            self._download_batch(list(blobs[start : start + MAX_DIGESTS]))

    def read(self, blob: str) -> Iterator[bytes]:
        """Yield a blob's bytes, block by block. It is downloaded first if need be."""
        if blob not in self._blocks_by_blob:
            self.download([blob])
        for block in self._blocks_by_blob[blob]:
            data = self._store.get(block.digest)
            if data is None:
                raise VersionUnavailable("a block has gone from the disk")
            yield data

    def keep_only(self, blobs: set[str]) -> None:
        """Delete the blocks of all other blobs from the disk."""
        self._blocks_by_blob = {
            blob: blocks for blob, blocks in self._blocks_by_blob.items() if blob in blobs
        }
        kept_blocks = itertools.chain.from_iterable(self._blocks_by_blob.values())
        self._store.keep_only({block.digest for block in kept_blocks})

    def close(self) -> None:
        """Close the connections to relays."""
        for connection in list(self._connections.values()):
            connection.close()

    def _download_batch(self, blobs: list[str]) -> None:
        listing = self._coordinator.call("listing", DigestList(digests=blobs), BlockListing)
        if listing.blobs.keys() != set(blobs):
            raise VersionUnavailable("the coordinator has moved on from that version")
        self._blocks_by_blob |= listing.blobs
        self._disconnect_except(itertools.chain.from_iterable(listing.relays))

        missing_by_stripe = [self._missing_blocks(blobs, stripe) for stripe in range(STRIPES)]
        self._store.expected = set().union(*missing_by_stripe)
        try:
            with ThreadPoolExecutor(STRIPES) as threads:
                # Taking the results raises what a thread has raised.
                list(threads.map(self._download_stripe, missing_by_stripe, listing.relays))
        finally:
            self._store.expected = ()

    def _disconnect_except(self, relays: Iterable[RelayAddress]) -> None:
        for relay in self._connections.keys() - set(relays):
            self._connections.pop(relay).close()

    def _missing_blocks(self, blobs: Sequence[str], stripe: int) -> MissingBlocks:
        missing = {}
        for blob in blobs:
            for block in self._blocks_by_blob[blob][stripe::STRIPES]:
                if self._store.get(block.digest) is None:
                    missing[block.digest] = block.size
        return missing

    def _download_stripe(self, missing: MissingBlocks, relays: Sequence[RelayAddress]) -> None:
        """Ask each relay up the tree for what is still missing, and last of all the coordinator."""
        for index, relay in enumerate(relays):
            is_avoided = time.monotonic() <= self._avoided_until.get(relay, 0)
            if missing and not is_avoided:
                self._try_relay(relay, missing, depth=len(relays) - index)
        try:
            self._receive(self._coordinator, missing, patience=None)
        except WrongBlock:
            raise Unreachable("a block was damaged on the way") from None
        if missing:
            raise VersionUnavailable("the coordinator has moved on from that version")

    def _try_relay(self, relay: RelayAddress, missing: MissingBlocks, depth: int) -> None:
        """Take what a relay has, which is `depth` hops below the coordinator. Avoid a bad one."""
        hop_seconds = HOP_SECONDS
        if self._best_rate:
            hop_seconds += SLOWDOWN_LIMIT * MAX_BLOCK_BYTES / self._best_rate
        try:
            self._receive(self._connect(relay), missing, patience=depth * hop_seconds)
        except WrongBlock:
            self._avoided_until[relay] = math.inf
            self._say(f"The relay {relay.url} sent a wrong block, and is not asked again.")
        except (Unreachable, SessionExpired, UserError, *CERTIFICATE_ERRORS):
            self._avoided_until[relay] = time.monotonic() + AVOID_SECONDS
            self._say(f"The relay {relay.url} is slow or out of reach, and is avoided for a while.")

    def _connect(self, relay: RelayAddress) -> Connection:
        if relay not in self._connections:
            name = self._coordinator.name
            self._connections[relay] = Connection(
                relay.url, name, self.relay_token, relay.certificate
            )
        return self._connections[relay]

    def _receive(self, sender: Connection, missing: MissingBlocks, patience: float | None) -> None:
        """Store as many of the blocks as the sender has, and take those out of `missing`.

        A relay may be `patience` seconds late, at a tolerable rate. The coordinator is the last
        resort, so it may be as slow as it likes.
        """
        started_at = time.monotonic()
        received_bytes = 0
        timeout = TIMEOUT_SECONDS if patience is None else patience
        blocks = [BlockInfo(digest, size) for digest, size in missing.items()]

        for start in range(0, len(blocks), MAX_DIGESTS):
            awaited = deque(blocks[start : start + MAX_DIGESTS])
            request = DigestList(digests=[block.digest for block in awaited])
            buffer = bytearray()
            with sender.stream("blocks", request, timeout) as chunks:
                for chunk in chunks:
                    buffer += chunk
                    received_bytes += len(chunk)
                    self._store_whole_blocks(buffer, awaited, missing)
                    seconds = time.monotonic() - started_at
                    if patience is not None and seconds > patience + self._allowed(received_bytes):
                        raise Unreachable
            if awaited:
                # The sender has stopped at a block that it lacks.
                break

        # A download of a few blocks says more about latency than about the rate.
        if received_bytes > SLOWDOWN_LIMIT * MAX_BLOCK_BYTES:
            rate = received_bytes / (time.monotonic() - started_at)
            self._best_rate = max(RATE_DECAY * self._best_rate, rate)

    def _allowed(self, byte_count: int) -> float:
        """Return the seconds that a relay may take to send that many bytes."""
        return SLOWDOWN_LIMIT * byte_count / max(self._best_rate, MIN_RATE)

    def _store_whole_blocks(
        self, buffer: bytearray, awaited: deque[BlockInfo], missing: MissingBlocks
    ) -> None:
        """Move each block that is complete from the front of the buffer into the store."""
        while awaited and len(buffer) >= awaited[0].size:
            if self._stopping.is_set():
                raise WorkerStopping
            block = awaited.popleft()
            data = bytes(buffer[: block.size])
            if digest_of(data) != block.digest:
                raise WrongBlock
            self._store.put(block.digest, data)
            self.blocks_received += 1
            del buffer[: block.size]
            del missing[block.digest]
        if buffer and not awaited:
            # It has sent more than it was asked for.
            raise WrongBlock
