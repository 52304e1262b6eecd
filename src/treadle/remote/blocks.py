"""Cuts blobs into small blocks, and stores those: in the run's memory, and on a worker's disk.

A blob is a file of the model, or a part of one version of its weights. Each block is named by its
SHA-256, so a relay can check a block and pass it on at once, long before it has the whole blob.
"""

import itertools
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from treadle.remote.protocol import STRIPES, BlockInfo
from treadle.runtime.transfer.manifest import VersionUnavailable, digest_of

MAX_BLOCK_BYTES = 2**17

# Returns a blob's bytes, or raises if the learner no longer has them.
ReadBlob = Callable[[], Any]


class BlobStore:
    """The blobs that the coordinator serves: the model's files, and those of the latest offers.

    A blob is read and cut only when a worker asks for it. Most workers need only the small deltas.
    """

    def __init__(self, offers_kept: int) -> None:
        self._files: dict[str, ReadBlob] = {}
        self._offers: deque[Mapping[str, ReadBlob]] = deque(maxlen=offers_kept)
        # The blocks of each blob that has been cut, and the bytes of each such block.
        self._blocks_by_blob: dict[str, list[BlockInfo]] = {}
        self._block_data: dict[str, memoryview] = {}
        self._lock = threading.Lock()

    def add_file(self, path: Path) -> str:
        """Serve a file for the rest of the run, and return its digest."""
        data = _map_into_memory(path)
        digest = digest_of(data)
        self._files[digest] = lambda: data
        return digest

    def add_offer(self, blobs: Mapping[str, ReadBlob]) -> None:
        """Serve the blobs of a new offer, and forget those that only the oldest one had."""
        with self._lock:
            self._offers.append(blobs)
            served = set(self._files).union(*self._offers)
            self._blocks_by_blob = {
                blob: blocks for blob, blocks in self._blocks_by_blob.items() if blob in served
            }
            kept_blocks = itertools.chain.from_iterable(self._blocks_by_blob.values())
            self._block_data = {
                block.digest: self._block_data[block.digest] for block in kept_blocks
            }

    def blocks_of(self, blob: str) -> list[BlockInfo] | None:
        """Return a blob's blocks in order, or None if the blob is gone."""
        with self._lock:
            if blob in self._blocks_by_blob:
                return self._blocks_by_blob[blob]
            data = self._read(blob)
            if data is None:
                return None
            blocks = []
            for part in _cut(data):
                digest = digest_of(part)
                self._block_data[digest] = part
                blocks.append(BlockInfo(digest, len(part)))
            self._blocks_by_blob[blob] = blocks
            return blocks

    def block(self, digest: str) -> memoryview | None:
        """Return the bytes of a block that `blocks_of` has listed, or None if it is gone."""
        return self._block_data.get(digest)

    def _read(self, blob: str) -> memoryview | None:
        for readers in (self._files, *reversed(self._offers)):
            if blob in readers:
                try:
                    return memoryview(readers[blob]())
                except VersionUnavailable:
                    return None
        return None


def _map_into_memory(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        if path.stat().st_size == 0:
            # An empty file cannot be mapped.
            return b""
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _cut(data: memoryview) -> list[memoryview]:
    """Cut a blob into blocks of even size, with as many for one stripe as for the other."""
    blocks_per_stripe = math.ceil(len(data) / (STRIPES * MAX_BLOCK_BYTES))
    count = STRIPES * blocks_per_stripe
    blocks = []
    for index in range(count):
        start = len(data) * index // count
        stop = len(data) * (index + 1) // count
        if stop > start:
            blocks.append(data[start:stop])
    return blocks


class BlockStore:
    """A worker's blocks. They are on disk, so that a download outlives its process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        # The blocks that are being downloaded. This worker's relay waits for them.
        self.expected: Collection[str] = ()

    def get(self, digest: str) -> bytes | None:
        """Return a block, or None if its file is missing, damaged or half written."""
        try:
            data = (self._folder / digest).read_bytes()
        except FileNotFoundError:
            return None
        if digest_of(data) != digest:
            return None
        return data

    def put(self, digest: str, data: bytes) -> None:
        """Store a block."""
        (self._folder / digest).write_bytes(data)

    def keep_only(self, digests: Collection[str]) -> None:
        """Delete all other blocks."""
        for path in self._folder.iterdir():
            if path.name not in digests:
                path.unlink()


@contextmanager
def claim_worker_folder(cache: Path) -> Iterator[Path]:
    """Yield the first folder in the cache that no other worker on this machine is using."""
    for number in itertools.count(1):
        folder = cache / f"worker-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held_lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            continue
        with held_lock:
            yield folder
        return
