"""The learner's side of a transfer: one rank's shards become a manifest and blobs."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from treadle.runtime.storage.shards import Shard, local_shard
from treadle.runtime.transfer import deltas
from treadle.runtime.transfer.manifest import (
    Chunk,
    Delta,
    Manifest,
    Piece,
    bits_of,
    blobs_of,
    digest_of,
)

CHUNK_BYTES = 32 * 2**20
MAX_DELTAS = 32  # the most that a worker which joins late has to apply to a chunk


class _PublishedChunk(NamedTuple):
    """A chunk as it was last published, with the contents that the next delta starts from."""

    chunk: Chunk
    bits: np.ndarray
    update_bytes: int  # what a worker that holds the previous contents has to fetch


class WeightPublisher:
    """Publishes one learner rank's part of each version, and keeps the blobs of the newest `keep`.

    `dtype` is the sampler's, which is the precision that the weights travel in.
    """

    def __init__(self, dtype: torch.dtype, keep: int, rank: int = 0) -> None:
        self._dtype = dtype
        self._rank = rank
        self._manifests: deque[Manifest] = deque(maxlen=keep)
        self._latest: dict[tuple[Piece, ...], _PublishedChunk] = {}
        self._blobs: dict[str, bytes | np.ndarray] = {}  # by digest

    def publish(self, step: int, tensors: Mapping[str, torch.Tensor]) -> Manifest:
        """Copy this rank's part of the tensors into blobs, and return their manifest."""
        shards = {name: local_shard(tensor) for name, tensor in tensors.items()}
        layout = list(_cut_into_chunks(shards, capacity=CHUNK_BYTES // self._dtype.itemsize))
        for pieces in layout:
            bits = self._copy_bits(shards, pieces)
            self._latest[pieces] = self._publish_chunk(pieces, bits)
        # The layout changes when tensors are added, which leaves chunks that no longer exist.
        self._latest = {pieces: self._latest[pieces] for pieces in layout}

        manifest = Manifest(
            step=step,
            dtype=self._dtype,
            shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
            chunks=tuple(published.chunk for published in self._latest.values()),
            update_bytes=sum(published.update_bytes for published in self._latest.values()),
        )
        self._manifests.append(manifest)
        # Free the blobs that none of the kept versions needs.
        self._blobs = {digest: self._blobs[digest] for digest in blobs_of(self._manifests)}
        return manifest

    def read(self, digest: str) -> bytes | np.ndarray | None:
        """Return a blob, or None if it is no longer kept. Any thread may call this."""
        return self._blobs.get(digest)

    def _copy_bits(self, shards: Mapping[str, Shard], pieces: tuple[Piece, ...]) -> np.ndarray:
        """Return a chunk's contents, in the sampler's precision and in main memory."""
        parts = []
        for piece in pieces:
            values = shards[piece.name].between(piece.start, piece.stop)
            parts.append(values.to(self._dtype))
        return bits_of(torch.cat(parts).cpu())

    def _publish_chunk(self, pieces: tuple[Piece, ...], bits: np.ndarray) -> _PublishedChunk:
        """Store the blobs for a chunk's new contents: none, a delta, or the contents whole."""
        digest = digest_of(bits)
        previous = self._latest.get(pieces)
        if previous is None:
            return self._publish_whole(pieces, bits, digest)
        if previous.chunk.digest == digest:
            return _PublishedChunk(previous.chunk, bits, update_bytes=0)
        encoded = deltas.encode(previous.bits, bits)
        if encoded is None:
            return self._publish_whole(pieces, bits, digest)

        delta = Delta(base=previous.chunk.digest, digest=digest_of(encoded), size=len(encoded))
        self._blobs[delta.digest] = encoded
        chain = _shorten_chain([*previous.chunk.deltas, delta], most_bytes=bits.nbytes)

        # A worker that joins late needs whole contents from which it can reach the new ones.
        dense = previous.chunk.dense
        if not any(link.base == dense for link in chain):
            dense = digest
            self._blobs[dense] = bits
        chunk = Chunk(pieces, origin=self._rank, digest=digest, dense=dense, deltas=chain)
        return _PublishedChunk(chunk, bits, update_bytes=delta.size)

    def _publish_whole(
        self, pieces: tuple[Piece, ...], bits: np.ndarray, digest: str
    ) -> _PublishedChunk:
        self._blobs[digest] = bits
        chunk = Chunk(pieces, origin=self._rank, digest=digest, dense=digest, deltas=())
        return _PublishedChunk(chunk, bits, update_bytes=bits.nbytes)


def _shorten_chain(chain: list[Delta], most_bytes: int) -> tuple[Delta, ...]:
    """Drop the oldest deltas, so that the chain is never more to fetch than the chunk itself."""
    recent = chain[-MAX_DELTAS:]
    while sum(delta.size for delta in recent) > most_bytes:
        del recent[0]
    return tuple(recent)


def _cut_into_chunks(shards: Mapping[str, Shard], capacity: int) -> Iterator[tuple[Piece, ...]]:
    """Yield the pieces of each chunk. All chunks but the last have `capacity` elements."""
    pieces: list[Piece] = []
    room = capacity
    for name, shard in shards.items():
        start = shard.start
        while start < shard.stop:
            stop = min(shard.stop, start + room)
            pieces.append(Piece(name, start, stop))
            room -= stop - start
            start = stop
            if room == 0:
                yield tuple(pieces)
                pieces = []
                room = capacity
    if pieces:
        yield tuple(pieces)
