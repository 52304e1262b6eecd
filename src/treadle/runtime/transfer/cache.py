"""Blobs on one machine's disk, so that its workers download each only once between them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from treadle.runtime.transfer.manifest import VersionUnavailable, digest_of

ATTEMPTS = 3


@dataclass(frozen=True)
class BlobCache:
    """A folder of blobs that several processes share.

    Every file is checked when it is read, so one that is damaged or half-written only costs a
    download.
    """

    folder: Path
    # Returns a blob, given the rank that serves it and its digest.
    download: Callable[[int, str], bytes]
    # Seconds to wait for another process's download, after which this one makes its own.
    timeout: float

    def fetch(self, origin: int, digest: str) -> bytes:
        """Return a blob from the folder, or else download it and leave it there for the others."""
        path = self.folder / f"{digest}.blob"
        lock = filelock.FileLock(self.folder / f"{digest[:2]}.lock")
        with suppress(filelock.Timeout):
            lock.acquire(self.timeout)
        try:
            with suppress(FileNotFoundError):
                cached = path.read_bytes()
                if digest_of(cached) == digest:
                    return cached
            blob = self._download_checked(origin, digest)
            # On a full disk each worker downloads for itself.
            with suppress(OSError):
                path.write_bytes(blob)
            return blob
        finally:
            lock.release()

    def keep_only(self, digests: Collection[str], older_than: float) -> None:
        """Delete the other blobs, if they were written before the Unix time `older_than`.

        The time spares what another process has already fetched for a newer version.
        """
        for path in self.folder.glob("*.blob"):
            with suppress(FileNotFoundError):
                if path.stem not in digests and path.stat().st_mtime < older_than:
                    path.unlink()

    def _download_checked(self, origin: int, digest: str) -> bytes:
        for _ in range(ATTEMPTS):
            blob = self.download(origin, digest)
            if digest_of(blob) == digest:
                return blob
        raise VersionUnavailable(
            f"a blob from learner rank {origin} failed its checksum {ATTEMPTS} times"
        )
