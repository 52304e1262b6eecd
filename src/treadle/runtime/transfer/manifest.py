"""What a version consists of. Everything is named by the SHA-256 of its bytes, so history cannot be mistaken."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter

DTYPES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float32)}
BITS = {2: torch.int16, 4: torch.int32}  # by the size of an element


class Unavailable(Exception):
    """A version cannot be put together just now."""


class Piece(NamedTuple):
    """A run of a flattened tensor."""

    name: str
    start: int
    stop: int


class Delta(NamedTuple):
    base: str  # the digest of the contents that it applies to
    digest: str  # its own
    size: int


@dataclass(frozen=True)
class Chunk:
    """Pieces laid end to end. The same pieces make a chunk in each version that has the same tensors."""

    pieces: tuple[Piece, ...]
    origin: int  # the rank that serves its blobs
    digest: str  # of its contents in this version
    dense: str  # contents that are served whole: these, or the base of one of the deltas
    deltas: tuple[
        Delta, ...
    ]  # oldest first, each on the result of the one before, and the last ending here

    def deltas_from(self, contents: str | None) -> Sequence[Delta] | None:
        if contents == self.digest:
            return ()
        starts = [index for index, delta in enumerate(self.deltas) if delta.base == contents]
        return self.deltas[starts[-1] :] if starts else None


@dataclass(frozen=True)
class Manifest:
    step: int
    dtype: torch.dtype
    shapes: Mapping[str, tuple[int, ...]]
    chunks: tuple[Chunk, ...]
    update_bytes: int  # what a worker that has the version before needs

    @classmethod
    def joined(cls, by_rank: Sequence["Manifest"]) -> "Manifest":
        first, chunks = by_rank[0], tuple(chunk for part in by_rank for chunk in part.chunks)
        return cls(
            first.step,
            first.dtype,
            first.shapes,
            chunks,
            sum(part.update_bytes for part in by_rank),
        )

    def to_json(self) -> Any:
        return _WIRE.dump_python(
            (self.step, str(self.dtype), dict(self.shapes), self.chunks), mode="json"
        )

    @classmethod
    def from_json(cls, value: Any) -> "Manifest":
        step, dtype, shapes, chunks = _WIRE.validate_python(value)
        return cls(step, DTYPES[dtype], shapes, chunks, 0)


_WIRE = TypeAdapter(tuple[int, str, dict[str, tuple[int, ...]], tuple[Chunk, ...]])


def blobs_of(manifests: Iterable[Manifest]) -> dict[str, int]:
    """Each one's origin."""
    chunks = [chunk for manifest in manifests for chunk in manifest.chunks]
    return {
        blob: chunk.origin
        for chunk in chunks
        for blob in (chunk.dense, *(own.digest for own in chunk.deltas))
    }


def digest_of(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def bits_of(values: torch.Tensor) -> np.ndarray:
    """A view as integers. Comparing or subtracting floats would lose NaNs, signed zeros and last bits."""
    return values.view(BITS[values.itemsize]).view(-1).numpy()
