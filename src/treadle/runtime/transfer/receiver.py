"""The worker's side of a transfer: manifests become versions, from as few blobs as will do."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch

from treadle.runtime.transfer import deltas
from treadle.runtime.transfer.manifest import (
    Chunk,
    Delta,
    Manifest,
    Piece,
    VersionUnavailable,
    bits_of,
    digest_of,
)
from treadle.runtime.weights import Version

# Returns a blob, given the rank that serves it and its digest. It checks the blob against that.
Fetch = Callable[[int, str], bytes]


class _HeldVersion(NamedTuple):
    """A version that has been built, with the manifest that it was built from."""

    manifest: Manifest
    version: Version


class _Route(NamedTuple):
    """The way to a chunk's contents: where to start, and which deltas to apply there."""

    dense: str | None  # the blob to start from, or None to start from the contents that are held
    deltas: Sequence[Delta]


class WeightReceiver:
    """Builds each new version from the newest one that it holds.

    `start` is the weights that the worker loaded by itself. Chunks of the first version that still
    equal them are not fetched.
    """

    def __init__(self, start: Mapping[str, torch.Tensor] | None = None) -> None:
        self._start = start
        self._held: list[_HeldVersion] = []  # oldest first

    def receive(self, manifests: Sequence[Manifest], fetch: Fetch) -> list[Version]:
        """Return the version of each manifest, and forget all others.

        A version that was returned is never changed, so a sampler can go on using it meanwhile.
        """
        self._hold_start(manifests[0])
        wanted = []
        for manifest in manifests:
            held = self._find(manifest)
            if held is None:
                held = _HeldVersion(manifest, self._build_version(manifest, fetch))
                self._held.append(held)
            wanted.append(held)
        self._held = wanted
        return [held.version for held in wanted]

    def needed(self, manifests: Sequence[Manifest]) -> list[str]:
        """Return the digests of the blobs that `receive` will fetch, in its order."""
        self._hold_start(manifests[0])
        digests = []
        held_digests = self._newest_digests()
        for manifest in manifests:
            if self._find(manifest) is not None:
                continue
            for chunk in manifest.chunks:
                route = _find_route(chunk, held_digests.get(chunk.pieces))
                if route.dense is not None:
                    digests.append(route.dense)
                digests.extend(delta.digest for delta in route.deltas)
            held_digests = _chunk_digests(manifest)
        return list(dict.fromkeys(digests))

    def _build_version(self, manifest: Manifest, fetch: Fetch) -> Version:
        """Fill new tensors chunk by chunk, and check that no element was left out."""
        tensors = {}
        unfilled = {}  # elements, by tensor
        for name, shape in manifest.shapes.items():
            tensors[name] = torch.empty(shape, dtype=manifest.dtype)
            unfilled[name] = tensors[name].numel()

        held_digests = self._newest_digests()
        for chunk in manifest.chunks:
            targets = _views(tensors, chunk.pieces)
            bits = self._build_chunk(chunk, held_digests.get(chunk.pieces), targets[0].dtype, fetch)
            offset = 0
            for piece, target in zip(chunk.pieces, targets, strict=True):
                target[:] = bits[offset : offset + len(target)]
                offset += len(target)
                unfilled[piece.name] -= len(target)

        for name, count in unfilled.items():
            if count != 0:
                raise VersionUnavailable(
                    f"the manifest of version {manifest.step} does not cover {name}"
                )
        return Version(manifest.step, MappingProxyType(tensors))

    def _build_chunk(
        self, chunk: Chunk, held_digest: str | None, dtype: np.dtype, fetch: Fetch
    ) -> np.ndarray:
        """Return a chunk's contents, checked against its digest."""
        route = _find_route(chunk, held_digest)
        if route.dense is None:
            bits = np.concatenate(_views(self._held[-1].version.tensors, chunk.pieces))
        else:
            bits = np.frombuffer(fetch(chunk.origin, route.dense), dtype)
            if route.dense == chunk.digest:
                # The blob is the contents, and `fetch` has checked it.
                return bits
            # The fetched bytes are read-only.
            bits = bits.copy()

        for delta in route.deltas:
            encoded = fetch(chunk.origin, delta.digest)
            # A delta that does not fit shows in the checksum below.
            with suppress(ValueError):
                deltas.apply(encoded, bits)

        if digest_of(bits) == chunk.digest:
            return bits
        if held_digest:
            # What this process held may be what is wrong, so try again without it.
            return self._build_chunk(chunk, None, dtype, fetch)
        raise VersionUnavailable(
            f"the chunk that begins with {chunk.pieces[0].name} fails its checksum"
        )

    def _hold_start(self, first: Manifest) -> None:
        """Hold `start` as a version before the first, cut into the same chunks as that one."""
        start = self._start
        self._start = None
        if not start:
            return
        shapes = {name: tuple(tensor.shape) for name, tensor in start.items()}
        if shapes != first.shapes:
            return
        tensors = {}
        for name, tensor in start.items():
            tensors[name] = tensor.detach().to("cpu", first.dtype).contiguous()
        chunks = []
        for chunk in first.chunks:
            bits = np.concatenate(_views(tensors, chunk.pieces))
            chunks.append(replace(chunk, digest=digest_of(bits)))
        manifest = replace(first, step=-1, chunks=tuple(chunks))
        self._held = [_HeldVersion(manifest, Version(-1, tensors))]

    def _find(self, manifest: Manifest) -> _HeldVersion | None:
        for held in self._held:
            if held.manifest == manifest:
                return held
        return None

    def _newest_digests(self) -> dict[tuple[Piece, ...], str]:
        """Return the digest of each chunk of the newest version that is held."""
        if not self._held:
            return {}
        return _chunk_digests(self._held[-1].manifest)


def _find_route(chunk: Chunk, held_digest: str | None) -> _Route:
    """Start from the contents that are held if deltas lead on from them, or else from a blob."""
    from_held = chunk.deltas_from(held_digest)
    if from_held is not None:
        return _Route(dense=None, deltas=from_held)
    from_dense = chunk.deltas_from(chunk.dense)
    if from_dense is None:
        # The manifest is faulty, which the chunk's checksum will show.
        return _Route(dense=chunk.dense, deltas=())
    return _Route(dense=chunk.dense, deltas=from_dense)


def _chunk_digests(manifest: Manifest) -> dict[tuple[Piece, ...], str]:
    return {chunk.pieces: chunk.digest for chunk in manifest.chunks}


def _views(tensors: Mapping[str, torch.Tensor], pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Return each piece as integers that share their memory with its tensor."""
    return [bits_of(tensors[piece.name])[piece.start : piece.stop] for piece in pieces]
