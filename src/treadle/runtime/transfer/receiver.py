"""A worker's side: manifests become versions, from the fewest blobs that will do."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import torch

from treadle.runtime.transfer import deltas
from treadle.runtime.transfer.manifest import (
    Chunk,
    Manifest,
    Piece,
    Unavailable,
    bits_of,
    digest_of,
)
from treadle.runtime.weights import Version

Fetch = Callable[[int, str], bytes]  # by origin and digest; checked against the digest


class Receiver:
    def __init__(self, start: Mapping[str, torch.Tensor] = {}) -> None:
        """Chunks that are still as in `start` are not fetched."""
        self._held: list[tuple[Manifest, Version]] = []  # oldest first
        self._start = start

    def needed(self, manifests: Sequence[Manifest]) -> list[str]:
        """The blobs that `receive` will fetch, in order."""
        self._begin(manifests[0])
        blobs, before = list[str](), self._held[-1][0] if self._held else None
        for manifest in manifests:
            if all(manifest != held for held, _ in self._held):
                had, before = (
                    {chunk.pieces: chunk.digest for chunk in before.chunks} if before else {},
                    manifest,
                )
                for chunk in manifest.chunks:
                    if (path := chunk.deltas_from(had.get(chunk.pieces))) is None:
                        blobs.append(chunk.dense)
                        path = chunk.deltas_from(chunk.dense)
                    blobs += [delta.digest for delta in path or ()]
        return list(dict.fromkeys(blobs))

    def _begin(self, first: Manifest) -> None:
        """Holds `start` as a version before the first, in that one's chunks."""
        if (
            self._start
            and {name: tuple(own.shape) for name, own in self._start.items()} == first.shapes
        ):
            tensors = {
                name: own.detach().to("cpu", first.dtype).contiguous()
                for name, own in self._start.items()
            }
            chunks = [
                replace(own, digest=digest_of(np.concatenate(_runs(tensors, own.pieces))))
                for own in first.chunks
            ]
            self._held = [(replace(first, step=-1, chunks=tuple(chunks)), Version(-1, tensors))]
        self._start = {}

    def receive(self, manifests: Sequence[Manifest], fetch: Fetch) -> list[Version]:
        """A version for each manifest. Others are forgotten, and none that was returned is ever changed."""
        self._begin(manifests[0])
        for manifest in manifests:
            if all(manifest != held for held, _ in self._held):
                self._held.append((manifest, self._build(manifest, fetch)))
        self._held = [
            next(pair for pair in self._held if pair[0] == manifest) for manifest in manifests
        ]
        return [version for _, version in self._held]

    def _build(self, manifest: Manifest, fetch: Fetch) -> Version:
        tensors = {
            name: torch.empty(shape, dtype=manifest.dtype)
            for name, shape in manifest.shapes.items()
        }
        missing = {name: tensor.numel() for name, tensor in tensors.items()}
        had = (
            {chunk.pieces: chunk.digest for chunk in self._held[-1][0].chunks} if self._held else {}
        )
        for chunk in manifest.chunks:
            runs = _runs(tensors, chunk.pieces)
            bits = self._contents(chunk, had.get(chunk.pieces), runs[0].dtype, fetch)
            for piece, run in zip(chunk.pieces, runs, strict=True):
                run[:], bits = bits[: len(run)], bits[len(run) :]
                missing[piece.name] -= len(run)
        if lacking := [name for name, count in missing.items() if count]:
            raise Unavailable(
                f"the manifest of version {manifest.step} does not cover {lacking[0]}"
            )
        return Version(manifest.step, MappingProxyType(tensors))

    def _contents(self, chunk: Chunk, had: str | None, dtype: np.dtype, fetch: Fetch) -> np.ndarray:
        if (path := chunk.deltas_from(had)) is not None:
            bits = np.concatenate(_runs(self._held[-1][1].tensors, chunk.pieces))
        elif chunk.dense == chunk.digest:
            return np.frombuffer(fetch(chunk.origin, chunk.dense), dtype)
        else:
            bits, path = (
                np.frombuffer(fetch(chunk.origin, chunk.dense), dtype).copy(),
                chunk.deltas_from(chunk.dense),
            )
        for blob in (fetch(chunk.origin, delta.digest) for delta in path or ()):
            with suppress(ValueError):  # the checksum fails then
                deltas.apply(blob, bits)
        if digest_of(bits) == chunk.digest:
            return bits
        if had:  # what this process held may be what is wrong
            return self._contents(chunk, None, dtype, fetch)
        raise Unavailable(f"the chunk that begins with {chunk.pieces[0].name} fails its checksum")


def _runs(tensors: Mapping[str, torch.Tensor], pieces: Sequence[Piece]) -> list[np.ndarray]:
    return [bits_of(tensors[name])[start:stop] for name, start, stop in pieces]
