"""Carries blobs from the ranks that made them to the nodes that sample."""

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
from treadle.runtime.transfer.manifest import Manifest, Unavailable, blobs_of
from treadle.runtime.transfer.receiver import Receiver
from treadle.runtime.weights import Weights


class OriginDied(Unavailable):
    """No fault of the worker's, however long the learners take to start again."""


class Offer(NamedTuple):
    """The versions that may be sampled with, and who serves them."""

    manifests: tuple[Manifest, ...]
    origins: Sequence[Any]  # the ranks' actors


@contextmanager
def node_folder() -> Iterator[Path]:
    """Shared by this run's processes on this node."""
    context = ray.get_runtime_context()
    name = f"treadle-{context.get_job_id()}-{context.get_node_id()[:16]}"
    with scratch_folder(Path(tempfile.gettempdir(), name)) as folder:
        yield folder


class Inbox:
    """Fills one process's `Weights`."""

    def __init__(self, weights: Weights, folder: Path, timeout: float) -> None:
        self._weights, self._folder, self._timeout = weights, folder, timeout
        self._receiver, self._accepted_at = Receiver(), 0.0

    def accept(self, offer: Offer) -> None:
        """Raises Unavailable, and then the weights stay as they were."""
        cache = BlobCache(
            self._folder, partial(download, offer.origins, self._timeout), self._timeout
        )
        self._weights.hold(self._receiver.receive(offer.manifests, cache.fetch))
        cache.keep_only(blobs_of(offer.manifests), older_than=self._accepted_at)
        self._accepted_at = time.time()


def download(origins: Sequence[Any], timeout: float, origin: int, digest: str) -> bytes:
    try:
        blob = ray.get(origins[origin].read.remote(digest), timeout=timeout)
    except ray.exceptions.ActorDiedError:
        raise OriginDied(f"learner rank {origin} has died") from None
    except ray.exceptions.RayError as error:
        raise Unavailable(
            f"learner rank {origin} does not answer ({type(error).__name__})"
        ) from None
    if blob is None:
        raise Unavailable("the learner has moved on from that version")
    return bytes(blob)
