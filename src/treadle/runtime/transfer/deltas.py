"""Lossless differences between two arrays of bit patterns.

A small update changes few bfloat16 weights, and most of those to a neighbouring value. So a delta
holds the gaps between the changed places, and the integer differences at them. Both are small
numbers, whose high bytes are nearly all zero. They compress best as byte planes: all the first
bytes together, then all the second bytes, and so on.

A delta is one Zstandard frame for each plane, with the frame's length before it. The planes of the
gaps come first, and those of the differences follow.
"""

import struct

import numpy as np
import zstandard

MAX_CHANGED_SHARE = 0.25  # beyond it a delta saves less than it costs to make
COMPRESSION_LEVEL = 1
GAP_DTYPE = np.dtype("<u4")
FRAME_LENGTH = struct.Struct("<I")


def encode(old: np.ndarray, new: np.ndarray) -> bytes | None:
    """Return the delta from `old` to `new`, or None if `new` had better be sent whole.

    Both arrays are flat, equally long, and of one signed integer type.
    """
    is_changed = old != new
    if np.count_nonzero(is_changed) > MAX_CHANGED_SHARE * len(new):
        return None
    places = np.flatnonzero(is_changed)
    gaps = np.diff(places, prepend=0).astype(GAP_DTYPE)
    # The subtraction may wrap around. So does the addition in `apply`, which makes up for it.
    differences = new[places] - old[places]

    parts = []
    for plane in (*_byte_planes(gaps), *_byte_planes(_to_zigzag(differences))):
        frame = zstandard.compress(plane.tobytes(), COMPRESSION_LEVEL)
        parts.append(FRAME_LENGTH.pack(len(frame)))
        parts.append(frame)
    delta = b"".join(parts)
    if len(delta) >= new.nbytes:
        return None
    return delta


def apply(delta: bytes, bits: np.ndarray) -> None:
    """Add a delta to `bits` in place. Raise ValueError if it is no delta of such an array."""
    gap_bytes = GAP_DTYPE.itemsize
    try:
        planes = _read_planes(delta, count=gap_bytes + bits.itemsize, longest=len(bits))
        gaps = _from_byte_planes(planes[:gap_bytes])
        differences = _from_zigzag(_from_byte_planes(planes[gap_bytes:]))
        places = gaps.cumsum()
        bits[places] += differences.view(bits.dtype)
    except (struct.error, zstandard.ZstdError, IndexError) as error:
        raise ValueError(str(error)) from None


def _to_zigzag(signed: np.ndarray) -> np.ndarray:
    """Map -1, 1, -2, 2 to 1, 2, 3, 4, so that a small negative number has zero high bytes too."""
    sign_bit = 8 * signed.itemsize - 1
    return (signed << 1) ^ (signed >> sign_bit)


def _from_zigzag(unsigned: np.ndarray) -> np.ndarray:
    return (unsigned >> 1) ^ -(unsigned & 1)


def _byte_planes(numbers: np.ndarray) -> np.ndarray:
    """Return the bytes of the numbers as [bytes of a number, numbers]."""
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T


def _from_byte_planes(planes: list[np.ndarray]) -> np.ndarray:
    """Return the unsigned numbers that have one byte in each plane."""
    by_number = np.stack(planes, axis=1)  # [numbers, bytes of a number]
    return by_number.view(f"<u{len(planes)}")[:, 0]


def _read_planes(delta: bytes, count: int, longest: int) -> list[np.ndarray]:
    """Decompress `count` planes. None may have more than `longest` bytes, whoever sent it."""
    planes = []
    offset = 0
    for _ in range(count):
        (length,) = FRAME_LENGTH.unpack_from(delta, offset)
        offset += FRAME_LENGTH.size
        frame = delta[offset : offset + length]
        offset += length
        if zstandard.frame_content_size(frame) > longest:
            raise ValueError("it is larger than what it changes")
        planes.append(np.frombuffer(zstandard.decompress(frame), np.uint8))
    return planes
