"""Carries each version of the weights from the learner's ranks to the processes that sample.

A version is a set of blobs, which its manifest lists by their checksums. A worker fetches a blob
from the rank that made it. The workers on one node share a cache on disk, so each blob crosses
the network once for each node.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from treadle.cluster.scratch import scratch_folder
from treadle.runtime.transfer.cache import BlobCache
from treadle.runtime.transfer.manifest import Manifest, VersionUnavailable, blobs_of
from treadle.runtime.transfer.receiver import WeightReceiver
from treadle.runtime.weights import Weights


class RankDied(VersionUnavailable):
    """The rank that had a blob is dead. That is no fault of the worker that asked for it."""


class WeightOffer(NamedTuple):
    """The versions that may be sampled with, and the ranks that serve them."""

    manifests: tuple[Manifest, ...]  # the newest is the last
    origins: Sequence[Any]  # Ray's handles of the ranks' actors, by rank


@contextmanager
def node_folder() -> Iterator[Path]:
    """Yield the temporary folder that this run's processes on this node share."""
    context = ray.get_runtime_context()
    name = f"treadle-{context.get_job_id()}-{context.get_node_id()[:16]}"
    with scratch_folder(Path(tempfile.gettempdir(), name)) as folder:
        yield folder


class WeightFetcher:
    """Fetches the versions on offer into the `Weights` from which one process's worker loads."""

    def __init__(self, weights: Weights, folder: Path, timeout: float) -> None:
        self._weights = weights
        self._cache_folder = folder
        self._timeout = timeout
        self._receiver = WeightReceiver()
        self._last_accepted_at = 0.0

    def accept(self, offer: WeightOffer) -> None:
        """Fetch the versions on offer. If that fails, raise and leave the weights as they were."""
        download_blob = partial(download, offer.origins, self._timeout)
        cache = BlobCache(self._cache_folder, download_blob, self._timeout)
        versions = self._receiver.receive(offer.manifests, cache.fetch)
        self._weights.hold(versions)

        # Recent blobs stay, because another worker on this node may be at another version.
        cache.keep_only(blobs_of(offer.manifests), older_than=self._last_accepted_at)
        self._last_accepted_at = time.time()


def download(origins: Sequence[Any], timeout: float, rank: int, digest: str) -> bytes:
    """Return a blob from the rank that published it."""
    try:
        blob = ray.get(origins[rank].read.remote(digest), timeout=timeout)
    except ray.exceptions.ActorDiedError:
        raise RankDied(f"learner rank {rank} has died") from None
    except ray.exceptions.RayError as error:
        raise VersionUnavailable(
            f"learner rank {rank} does not answer ({type(error).__name__})"
        ) from None
    if blob is None:
        raise VersionUnavailable("the learner has moved on from that version")
    return bytes(blob)
