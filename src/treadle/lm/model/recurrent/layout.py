"""Index tables that tell a recurrent layer which token follows which, in one forward pass.

A token's *parent* is the row of the token before it. If that is not in the pass, the parent is the
negative number `stored(state)`, which names a state from an earlier pass. State 0 is the empty one
that every sequence starts from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from treadle.runtime.system.machine import to_device

EMPTY_STATE = 0
SCRATCH_STATE = 1  # rows of padding write to it, and nothing reads it
# A chunk's tokens are computed at once, at a cost that grows with the square of their number.
CHUNK_TOKENS = 64
# Chunks are padded to their level's largest. So those with at most so many tokens that start from a
# stored state, as decoding rows do, get a level of their own.
SHORT_CHUNK_TOKENS = 2


def stored(state: int) -> int:
    """Return the parent that stands for a stored state. It is its own inverse."""
    return -1 - state


class Level(NamedTuple):
    """Chunks that can run as one batch, since they need only the states of the level before.

    A chunk holds tokens that descend from one state. They need not be in one line.
    """

    rows: torch.Tensor  # [chunks, tokens], padded with row 0
    # Boolean [chunks, tokens, tokens]: the second token is the first, or one of its ancestors.
    ancestors: torch.Tensor
    entries: torch.Tensor  # [chunks]: each is a stored state, or an exit of the level before
    reads_store: bool  # which of the two
    # [2, exits]: the chunk and the place of each token whose state is needed later.
    exits: torch.Tensor
    kept_states: torch.Tensor  # where the first so many exits are to be stored


class ScanLayout(NamedTuple):
    """The levels of a pass, from the root."""

    levels: list[Level]
    places: torch.Tensor  # of each row, in all levels' padded tokens end to end


@dataclass
class _Chunk:
    parent: int  # of its first tokens
    level: int
    number: int  # within its level
    rows: list[int] = field(default_factory=list)
    # For each token, its parent's place in this chunk. A token without one here has its own.
    parent_places: list[int] = field(default_factory=list)


def lay_out_scan(parents: Sequence[int], kept: dict[int, int], device: torch.device) -> ScanLayout:
    """Cut a pass into chunks. `kept` names the state that each of some rows is stored as."""
    chunks_by_level = _with_short_chunks_apart(_make_chunks(parents))
    places = np.empty(len(parents), np.int64)
    first_place = 0
    levels: list[Level] = []
    exit_numbers: dict[int, int] = {}  # by row, for the level before

    for chunks, next_chunks in zip(chunks_by_level, [*chunks_by_level[1:], []], strict=True):
        size = max(len(chunk.rows) for chunk in chunks)
        rows = np.zeros((len(chunks), size), np.int64)
        for chunk in chunks:
            rows[chunk.number, : len(chunk.rows)] = chunk.rows
            places[chunk.rows] = first_place + chunk.number * size + np.arange(len(chunk.rows))

        reads_store = chunks[0].parent < 0
        if reads_store:
            entries = [stored(chunk.parent) for chunk in chunks]
        else:
            entries = [exit_numbers[chunk.parent] for chunk in chunks]
        kept_rows = [row for chunk in chunks for row in chunk.rows if row in kept]
        next_parents = [chunk.parent for chunk in next_chunks if chunk.parent >= 0]
        exit_rows = list(dict.fromkeys(kept_rows + next_parents))
        exit_numbers = {row: number for number, row in enumerate(exit_rows)}

        level = Level(
            rows=to_device(rows, device),
            ancestors=to_device(_ancestors(chunks, size), device),
            entries=to_device(np.array(entries), device),
            reads_store=reads_store,
            exits=to_device(np.stack(np.divmod(places[exit_rows] - first_place, size)), device),
            kept_states=to_device(np.array([kept[row] for row in kept_rows], np.int64), device),
        )
        levels.append(level)
        first_place += rows.size
    return ScanLayout(levels, to_device(places, device))


def _make_chunks(parents: Sequence[int]) -> list[list[_Chunk]]:
    """Put each token into its parent's chunk, or if that is full, into one that hangs from it."""
    levels: list[list[_Chunk]] = []
    chunk_of_row: list[_Chunk] = []
    place_of_row: list[int] = []
    latest_chunk_below: dict[int, _Chunk] = {}  # by parent
    for row, parent in enumerate(parents):
        if parent >= 0 and len(chunk_of_row[parent].rows) < CHUNK_TOKENS:
            chunk = chunk_of_row[parent]
            chunk.parent_places.append(place_of_row[parent])
        else:
            sibling_chunk = latest_chunk_below.get(parent)
            if sibling_chunk and len(sibling_chunk.rows) < CHUNK_TOKENS:
                chunk = sibling_chunk
            else:
                level = chunk_of_row[parent].level + 1 if parent >= 0 else 0
                if level == len(levels):
                    levels.append([])
                chunk = _Chunk(parent, level, number=len(levels[level]))
                levels[level].append(chunk)
                latest_chunk_below[parent] = chunk
            chunk.parent_places.append(len(chunk.rows))
        chunk_of_row.append(chunk)
        place_of_row.append(len(chunk.rows))
        chunk.rows.append(row)
    return levels


def _with_short_chunks_apart(levels: list[list[_Chunk]]) -> list[list[_Chunk]]:
    """Only a full chunk has others that hang from it, so the short ones can run before the rest."""
    short = [chunk for chunk in levels[0] if len(chunk.rows) <= SHORT_CHUNK_TOKENS]
    long = [chunk for chunk in levels[0] if len(chunk.rows) > SHORT_CHUNK_TOKENS]
    for chunks in (short, long):
        for number, chunk in enumerate(chunks):
            chunk.number = number
    return [chunks for chunks in (short, long, *levels[1:]) if chunks]


def _ancestors(chunks: list[_Chunk], size: int) -> np.ndarray:
    """Return a level's `ancestors`. Padding is related to nothing but itself."""
    parent_places = np.tile(np.arange(size), (len(chunks), 1))
    for chunk in chunks:
        parent_places[chunk.number, : len(chunk.rows)] = chunk.parent_places
    ancestors = np.tile(np.eye(size, dtype=bool), (len(chunks), 1, 1))
    every_chunk = np.arange(len(chunks))
    for place in range(size):
        ancestors[:, place] |= ancestors[every_chunk, parent_places[:, place]]
    return ancestors


class WindowLayout(NamedTuple):
    """Where a convolution finds each token's latest inputs.

    The indices point into the pass's own inputs, followed by those of `states`.
    """

    states: torch.Tensor  # the stored states that are read. Each has `width - 1` inputs
    windows: torch.Tensor  # [width, tokens], from the oldest input to the token's own
    kept_windows: torch.Tensor  # [kept rows, width - 1]
    kept_states: torch.Tensor  # [kept rows]


def lay_out_windows(
    parents: Sequence[int], kept: dict[int, int], width: int, device: torch.device
) -> WindowLayout:
    """Lay out a causal convolution over `width` tokens."""
    count = len(parents)
    previous = np.array(parents)
    is_stored = previous < 0
    stored_parents, state_numbers = np.unique(previous[is_stored], return_inverse=True)
    # A stored state's inputs are in order, so each follows the one before it.
    previous[is_stored] = count + (state_numbers + 1) * (width - 1) - 1
    stored_inputs = count + np.arange(len(stored_parents) * (width - 1))
    previous = np.concatenate([previous, stored_inputs - 1])

    steps_back = [np.arange(count)]
    for _ in range(width - 1):
        steps_back.append(previous[steps_back[-1]])
    windows = np.stack(steps_back[::-1])
    return WindowLayout(
        states=to_device(np.array([stored(parent) for parent in stored_parents]), device),
        windows=to_device(windows, device),
        kept_windows=to_device(windows[1:, list(kept)].T.copy(), device),
        kept_states=to_device(np.array(list(kept.values()), np.int64), device),
    )
