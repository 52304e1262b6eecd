"""Blobs on one machine's disk, so that its workers download each once between them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from treadle.runtime.transfer.manifest import Unavailable, digest_of

ATTEMPTS = 3


@dataclass(frozen=True)
class BlobCache:
    folder: Path
    download: Callable[[int, str], bytes]  # by origin and digest
    timeout: float  # for a neighbour's download, after which this process makes its own

    def fetch(self, origin: int, digest: str) -> bytes:
        """Nothing is trusted, so a file that is damaged or half-written only costs a download."""
        path, lock = (
            self.folder / f"{digest}.blob",
            filelock.FileLock(self.folder / f"{digest[:2]}.lock"),
        )
        with suppress(filelock.Timeout):
            lock.acquire(self.timeout)
        try:
            with suppress(FileNotFoundError):
                if digest_of(blob := path.read_bytes()) == digest:
                    return blob
            for _ in range(ATTEMPTS):
                if digest_of(blob := self.download(origin, digest)) == digest:
                    with suppress(OSError):  # on a full disk each worker downloads for itself
                        path.write_bytes(blob)
                    return blob
            raise Unavailable(
                f"a blob from learner rank {origin} failed its checksum {ATTEMPTS} times"
            )
        finally:
            lock.release()

    def keep_only(self, digests: Collection[str], older_than: float) -> None:
        """`older_than` is a wall-clock time. It spares what a neighbour has fetched for a newer version."""
        for path in self.folder.glob("*.blob"):
            with suppress(FileNotFoundError):
                if path.stem not in digests and path.stat().st_mtime < older_than:
                    path.unlink()
