"""Blobs travel in small blocks, each named by its SHA-256, so that a relay can check one and pass it on at once."""

import itertools
import mmap
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from treadle.remote.protocol import STRIPES
from treadle.runtime.transfer.manifest import Unavailable, digest_of

BLOCK_BYTES = 2**17  # at most

Blocks = list[tuple[str, int]]  # digests and sizes. A block's stripe is its place, modulo STRIPES
Read = Callable[[], Any]  # gives bytes, or raises Unavailable


class BlobStore:
    """The coordinator's blobs: files for good, and those of the latest offers. Each is cut on demand."""

    def __init__(self, offers: int) -> None:
        self._files: dict[str, Read] = {}
        self._offers: deque[Mapping[str, Read]] = deque(maxlen=offers)
        self._cut: dict[str, Blocks] = {}
        self._blocks: dict[str, memoryview] = {}
        self._lock = threading.Lock()

    def add_file(self, path: Path) -> str:
        with path.open("rb") as file:
            data = (
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
            )
        self._files[digest := digest_of(data)] = lambda: data
        return digest

    def offer(self, blobs: Mapping[str, Read]) -> None:
        with self._lock:
            self._offers.append(blobs)
            kept = set(self._files).union(*self._offers)
            self._cut = {blob: blocks for blob, blocks in self._cut.items() if blob in kept}
            self._blocks = {
                block: self._blocks[block] for blocks in self._cut.values() for block, _ in blocks
            }

    def blocks_of(self, blob: str) -> Blocks | None:
        with self._lock:
            read = next(
                (own[blob] for own in (self._files, *reversed(self._offers)) if blob in own), None
            )
            if read and blob not in self._cut:
                with suppress(Unavailable):
                    parts = [(digest_of(part), part) for part in _cut(memoryview(read()))]
                    self._cut[blob] = [(digest, len(part)) for digest, part in parts]
                    self._blocks |= parts
            return self._cut.get(blob)

    def block(self, digest: str) -> memoryview | None:
        return self._blocks.get(digest)


def _cut(data: memoryview) -> list[memoryview]:
    """Evenly, so that the stripes carry the same."""
    count = STRIPES * -(-len(data) // (STRIPES * BLOCK_BYTES))
    parts = [
        data[len(data) * place // count : len(data) * (place + 1) // count]
        for place in range(count)
    ]
    return list(filter(len, parts))


class BlockStore:
    """A worker's blocks. They are on disk, so that a download survives its process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self.expected: Collection[str] = ()  # on their way

    def get(self, digest: str) -> bytes | None:
        """A file that is damaged or half-written is as good as none."""
        with suppress(FileNotFoundError):
            if digest_of(data := (self._folder / digest).read_bytes()) == digest:
                return data
        return None

    def put(self, digest: str, data: bytes) -> None:
        (self._folder / digest).write_bytes(data)

    def keep_only(self, digests: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in digests:
                path.unlink()


@contextmanager
def own_folder(cache: Path) -> Iterator[Path]:
    """The first that no other worker on this machine is using."""
    for number in itertools.count(1):
        (folder := cache / f"worker-{number}").mkdir(parents=True, exist_ok=True)
        with suppress(filelock.Timeout):
            lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
            break
    with lock:
        yield folder
