"""A learner rank's side: its shards become blobs, which it keeps while a recent version needs them."""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from treadle.runtime.shards import Shard, local_shard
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
MAX_DELTAS = 32  # that a late joiner applies to a chunk


class Publisher:
    def __init__(self, dtype: torch.dtype, keep: int, rank: int = 0) -> None:
        """The newest `keep` versions can be fetched."""
        self._dtype, self._rank = dtype, rank
        self._manifests: deque[Manifest] = deque(maxlen=keep)
        self._last: dict[tuple[Piece, ...], tuple[Chunk, np.ndarray]] = {}
        self._blobs: dict[str, bytes | np.ndarray] = {}

    def publish(self, step: int, tensors: Mapping[str, torch.Tensor]) -> Manifest:
        shards, update_bytes = {name: local_shard(tensor) for name, tensor in tensors.items()}, 0
        layout = list(_layout(shards, CHUNK_BYTES // self._dtype.itemsize))
        for pieces in layout:
            runs = [
                shards[n].values[start - shards[n].start : stop - shards[n].start]
                for n, start, stop in pieces
            ]
            bits = bits_of(torch.cat([run.to(self._dtype) for run in runs]).cpu())
            chunk, size = self._next_chunk(pieces, bits)
            self._last[pieces] = chunk, bits
            update_bytes += size
        self._last = {
            pieces: self._last[pieces] for pieces in layout
        }  # which changes when tensors are added
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        chunks = tuple(chunk for chunk, _ in self._last.values())
        self._manifests.append(Manifest(step, self._dtype, shapes, chunks, update_bytes))
        self._blobs = {digest: self._blobs[digest] for digest in blobs_of(self._manifests)}
        return self._manifests[-1]

    def _next_chunk(self, pieces: tuple[Piece, ...], bits: np.ndarray) -> tuple[Chunk, int]:
        """And the bytes that lead to it from the last."""
        digest, recent, dense, size = digest_of(bits), [], None, bits.nbytes
        if pieces in self._last:
            last, last_bits = self._last[pieces]
            if last.digest == digest:
                return last, 0
            if delta := deltas.encode(last_bits, bits):
                recent = [*last.deltas, Delta(last.digest, digest_of(delta), size := len(delta))][
                    -MAX_DELTAS:
                ]
                self._blobs[recent[-1].digest] = delta
                while sum(delta.size for delta in recent) > bits.nbytes:
                    del recent[0]
                dense = last.dense if any(delta.base == last.dense for delta in recent) else None
        if dense is None:  # a late joiner needs somewhere to start
            self._blobs[dense := digest] = bits
        return Chunk(pieces, self._rank, digest, dense, tuple(recent)), size

    def read(self, digest: str) -> bytes | np.ndarray | None:
        """From any thread."""
        return self._blobs.get(digest)


def _layout(shards: Mapping[str, Shard], capacity: int) -> Iterator[tuple[Piece, ...]]:
    pieces: list[Piece] = []
    room = capacity
    for name, shard in shards.items():
        start = shard.start
        while start < shard.stop:
            pieces.append(Piece(name, start, stop := min(shard.stop, start + room)))
            start, room = stop, room - (stop - start)
            if not room:
                yield tuple(pieces)
                pieces, room = [], capacity
    if pieces:
        yield tuple(pieces)
