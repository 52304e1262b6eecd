"""The records that describe a version of the weights.

Contents are named by their SHA-256 and not by a step. After a restart the same step can come again
with other weights, and a worker must not mistake them for the ones that it holds.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter

DTYPES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32)}
INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32}  # by the bytes of an element


class VersionUnavailable(Exception):
    """A version cannot be put together at the moment. A later attempt may succeed."""


class Piece(NamedTuple):
    """The elements `start:stop` of the flattened tensor that is called `name`."""

    name: str
    start: int
    stop: int


class Delta(NamedTuple):
    """A reference to the blob that turns a chunk's contents into their successor."""

    base: str  # the digest of the contents that it applies to
    digest: str  # the digest of the delta's own bytes
    size: int  # bytes


@dataclass(frozen=True)
class Chunk:
    """Pieces of tensors laid end to end, and the blobs from which their contents can be built.

    Versions with the same tensors are cut in the same places, so `pieces` identifies a chunk from
    one version to the next.
    """

    pieces: tuple[Piece, ...]
    # The learner rank that serves the chunk's blobs.
    origin: int
    # The digest of the chunk's contents in this version.
    digest: str
    # The digest of contents that are served whole: this version's, or the base of one of `deltas`.
    dense: str
    # The oldest comes first. Each applies to the result of the one before, and the last gives
    # this version's contents.
    deltas: tuple[Delta, ...]

    def deltas_from(self, contents: str | None) -> Sequence[Delta] | None:
        """Return the deltas that lead here from the contents with this digest, or None."""
        if contents == self.digest:
            return ()
        # Contents can come twice in a chain, and then the later place gives the shorter way.
        for index in reversed(range(len(self.deltas))):
            if self.deltas[index].base == contents:
                return self.deltas[index:]
        return None


@dataclass(frozen=True)
class Manifest:
    """The table of contents of one version, or of one learner rank's part of it."""

    step: int
    dtype: torch.dtype
    shapes: Mapping[str, tuple[int, ...]]
    chunks: tuple[Chunk, ...]
    update_bytes: int  # what a worker that holds the previous version has to fetch

    @classmethod
    def joined(cls, by_rank: Sequence["Manifest"]) -> "Manifest":
        """Combine the learner ranks' manifests of one step into that of the whole version."""
        chunks: list[Chunk] = []
        for part in by_rank:
            chunks.extend(part.chunks)
        first = by_rank[0]
        return cls(
            step=first.step,
            dtype=first.dtype,
            shapes=first.shapes,
            chunks=tuple(chunks),
            update_bytes=sum(part.update_bytes for part in by_rank),
        )

    def to_json(self) -> Any:
        """Return the manifest as JSON values, without `update_bytes`, which no worker needs."""
        fields = (self.step, str(self.dtype), dict(self.shapes), self.chunks)
        return _WIRE_FORMAT.dump_python(fields, mode="json")

    @classmethod
    def from_json(cls, value: Any) -> "Manifest":
        """Validate what `to_json` gave, and return the manifest."""
        step, dtype, shapes, chunks = _WIRE_FORMAT.validate_python(value)
        return cls(step, DTYPES[dtype], shapes, chunks, update_bytes=0)


_WIRE_FORMAT = TypeAdapter(tuple[int, str, dict[str, tuple[int, ...]], tuple[Chunk, ...]])


def blobs_of(manifests: Iterable[Manifest]) -> dict[str, int]:
    """Return the digest of every blob that these manifests name, with the rank that serves it."""
    origins = {}
    for manifest in manifests:
        for chunk in manifest.chunks:
            origins[chunk.dense] = chunk.origin
            for delta in chunk.deltas:
                origins[delta.digest] = chunk.origin
    return origins


def digest_of(data: Any) -> str:
    """Return the SHA-256 of bytes or of an array's memory."""
    return hashlib.sha256(data).hexdigest()


def bits_of(values: torch.Tensor) -> np.ndarray:
    """Return a flat view of a tensor's memory as integers.

    Comparing or subtracting the floats themselves would lose NaNs, signed zeros and last bits.
    """
    return values.view(INTEGER_OF_SIZE[values.itemsize]).view(-1).numpy()
