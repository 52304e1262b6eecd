"""Lossless differences between two arrays of bit patterns.

A small update changes few bfloat16 weights, and most of those to a neighbouring value. So a delta holds the gaps
between the changed places and the integer differences. Both are small numbers, whose bytes compress well when each
byte position is compressed apart.
"""

import struct
from collections.abc import Iterator

import numpy as np
import zstandard

MAX_CHANGED_SHARE = 0.25  # beyond it a delta saves less than it costs to make
GAP = np.dtype("<u4")
LENGTH = struct.Struct("<I")


def encode(old: np.ndarray, new: np.ndarray) -> bytes | None:
    """None where the new array should be sent as it is."""
    changed = old != new
    if np.count_nonzero(changed) > MAX_CHANGED_SHARE * len(new):
        return None
    places = np.flatnonzero(changed)
    steps = new[places] - old[places]  # wraps around, and so does adding it
    zigzag = (steps << 1) ^ (steps >> (8 * steps.itemsize - 1))  # -1, 1, -2 become 1, 2, 3
    numbers = (np.diff(places, prepend=0).astype(GAP), zigzag)
    planes = [
        plane for array in numbers for plane in array.view(np.uint8).reshape(-1, array.itemsize).T
    ]
    frames = [zstandard.compress(plane.tobytes(), 1) for plane in planes]
    delta = b"".join(LENGTH.pack(len(frame)) + frame for frame in frames)
    return delta if len(delta) < new.nbytes else None


def apply(delta: bytes, bits: np.ndarray) -> None:
    """In place. Raises ValueError for what is no delta of such an array."""
    try:
        planes = [
            np.frombuffer(zstandard.decompress(frame), np.uint8) for frame in _frames(delta, bits)
        ]
        gaps = np.stack(planes[: GAP.itemsize], axis=1).view(GAP)[:, 0]
        zigzag = np.stack(planes[GAP.itemsize :], axis=1).view(f"<u{bits.itemsize}")[:, 0]
        bits[gaps.cumsum()] += ((zigzag >> 1) ^ -(zigzag & 1)).view(bits.dtype)
    except (struct.error, zstandard.ZstdError, IndexError) as error:
        raise ValueError(str(error)) from None


def _frames(delta: bytes, bits: np.ndarray) -> Iterator[bytes]:
    at = 0
    for _ in range(GAP.itemsize + bits.itemsize):
        (length,), at = LENGTH.unpack_from(delta, at), at + LENGTH.size
        if zstandard.frame_content_size(frame := delta[at : at + length]) > len(bits):
            raise ValueError("it is larger than what it changes")
        yield frame
        at += length
