"""Attention for the CPU while rows only decode and none joins, which is most of a long answer.

The keys are gathered once for several passes, each of which adds one column. A prompt's keys meet
the queries of all its rows in one product. Each reply's keys meet only its own row's queries. One
softmax spans both.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.model.attention.spans import round_up
from treadle.lm.model.attention.tiles import are_precise, by_head

MIN_PASSES = 16  # that a buffer has room for, before the keys are gathered anew
NO_SLOT = -1


class _Gathered(NamedTuple):
    """One layer's keys or values, copied out of the cache."""

    prompts: torch.Tensor  # [prompts * key heads, prompt columns, dim]
    replies: torch.Tensor  # [prompts * key heads * members, reply columns, dim]


class _PassIndices(NamedTuple):
    """The indices that all layers with the same number of key heads use in one pass."""

    to_grid: torch.Tensor  # moves queries from the model's row to the grid
    to_row: torch.Tensor  # moves outputs back
    newest_keys: torch.Tensor  # finds the pass's own keys in the cache


class DecodeKVBuffer:
    """A copy of the decoding rows' keys and values, laid out for two batched products.

    The rows stand in a grid [prompts, members], and each has columns for its prompt's keys and then
    for its reply's. Padding repeats a real row, and a masked column repeats a real slot.
    """

    def __init__(
        self, paths: Sequence[np.ndarray], prompt_lengths: Sequence[int], dtype: torch.dtype
    ) -> None:
        """Lay out rows whose `paths` are the cache slots that were filled before the first pass."""
        rows_by_prompt = defaultdict(list)
        longest_reply = 0
        for row, (path, prompt_length) in enumerate(zip(paths, prompt_lengths, strict=True)):
            last_prompt_slot = path[prompt_length - 1]
            rows_by_prompt[last_prompt_slot].append(row)
            longest_reply = max(longest_reply, len(path) - prompt_length)
        members = max(len(rows) for rows in rows_by_prompt.values())
        self._grid = np.array([np.resize(rows, members) for rows in rows_by_prompt.values()])
        # Where each row is in the flattened grid.
        _, self._cells = np.unique(self._grid, return_index=True)

        self._prompt_columns = round_up(max(prompt_lengths), steps=8)
        reply_columns = (math.ceil(longest_reply / MIN_PASSES) + 1) * MIN_PASSES
        # The number of tokens that the buffer holds a copy of.
        self.size = len(self._grid) * self._prompt_columns + self._grid.size * reply_columns

        # Replies are aligned at their ends, so that all new keys of a pass go into one column.
        self._newest_column = longest_reply - 1
        replies_end = self._prompt_columns + longest_reply
        self._slots = np.full((*self._grid.shape, self._prompt_columns + reply_columns), NO_SLOT)
        for cell, row in np.ndenumerate(self._grid):
            prompt, reply = np.split(paths[row], [prompt_lengths[row]])
            self._slots[cell][: len(prompt)] = prompt
            self._slots[cell][replies_end - len(reply) : replies_end] = reply

        is_empty = self._slots == NO_SLOT
        mask = torch.from_numpy(np.where(is_empty, -np.inf, 0)).to(dtype)
        self._mask = mask[:, None, :, None]  # [prompts, 1, members, 1, columns]
        self._slots[is_empty] = paths[0][0]

        self._keys: dict[int, _Gathered] = {}  # by layer
        self._values: dict[int, _Gathered] = {}
        self._indices: dict[int, _PassIndices] = {}  # by the number of key heads

    @property
    def is_full(self) -> bool:
        """Return whether there is no column left for another pass."""
        return self._prompt_columns + self._newest_column + 1 == self._slots.shape[2]

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Go on with only these rows, in this order. The others' cells become padding."""
        self._cells = self._cells[list(rows)]
        self._grid = np.zeros_like(self._grid)
        self._grid.flat[self._cells] = range(len(rows))

    def drop_copies(self) -> None:
        """Drop the gathered keys. They would lack a column after a pass that does not use them."""
        self._keys = {}
        self._values = {}

    def advance(self, slots: np.ndarray) -> None:
        """Begin a pass, whose new tokens have these slots: [rows]."""
        self._newest_column += 1
        column = self._prompt_columns + self._newest_column
        self._slots[:, :, column] = slots[self._grid]
        self._mask[..., column] = 0
        self._indices = {}

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,  # [rows, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor | None:
        """Return one layer's output [rows, heads, dim], or None if tiles have to compute it."""
        if window and window < self._slots.shape[2]:
            return None
        rows, heads, _ = queries.shape
        key_heads = keys.shape[1]
        prompts, members = self._grid.shape
        indices = self._pass_indices(key_heads)
        prompt_keys, reply_keys = self._update(self._keys, layer, keys, indices)
        prompt_values, reply_values = self._update(self._values, layer, values, indices)

        # The same queries are viewed in two shapes: all of a prompt's together, and row by row.
        q = queries.reshape(rows * key_heads, -1).index_select(0, indices.to_grid).mul_(scale)
        heads_per_key = heads // key_heads
        by_prompt = (len(prompt_keys), members * heads_per_key, -1)
        by_row = (len(q), heads_per_key, -1)

        reply_scores = q.view(by_row).bmm(reply_keys.mT).view(by_prompt)
        prompt_scores = q.view(by_prompt).bmm(prompt_keys.mT)
        scores = torch.cat([prompt_scores, reply_scores], dim=2)
        if not are_precise(scores):
            return None
        scores.view(prompts, key_heads, members, heads_per_key, -1).add_(self._mask)
        weights = scores.softmax(-1)

        reply_weights = weights[..., self._prompt_columns :].reshape(by_row)
        output = reply_weights.bmm(reply_values).view(by_prompt)
        output.baddbmm_(weights[..., : self._prompt_columns], prompt_values)
        return output.view(len(q), -1).index_select(0, indices.to_row).view(rows, heads, -1)

    def _pass_indices(self, key_heads: int) -> _PassIndices:
        if key_heads not in self._indices:
            all_cells = np.arange(self._grid.size).reshape(self._grid.shape)
            outputs_by_cell = by_head(all_cells, key_heads).argsort().reshape(-1, key_heads)
            newest_slots = self._slots[:, :, self._prompt_columns + self._newest_column]
            self._indices[key_heads] = _PassIndices(
                to_grid=torch.from_numpy(by_head(self._grid, key_heads)),
                to_row=torch.from_numpy(outputs_by_cell[self._cells].ravel()),
                newest_keys=torch.from_numpy(by_head(newest_slots, key_heads)),
            )
        return self._indices[key_heads]

    def _update(
        self, copies: dict[int, _Gathered], layer: int, cached: torch.Tensor, indices: _PassIndices
    ) -> _Gathered:
        """Bring a layer's copy of `cached` [slots, key heads, dim] up to date, and return it."""
        flat = cached.flatten(0, 1)
        if layer not in copies:
            key_heads = cached.shape[1]
            copies[layer] = _Gathered(
                prompts=_gather(flat, self._slots[:, :1, : self._prompt_columns], key_heads),
                replies=_gather(flat, self._slots[:, :, self._prompt_columns :], key_heads),
            )
        copy = copies[layer]
        copy.replies[:, self._newest_column] = flat.index_select(0, indices.newest_keys)
        return copy


def _gather(flat: torch.Tensor, slots: np.ndarray, key_heads: int) -> torch.Tensor:
    """Copy slots [prompts, members, columns] into [prompts * key heads * members, columns, dim]."""
    index = torch.from_numpy(by_head(slots.reshape(len(slots), -1), key_heads))
    return flat.index_select(0, index).unflatten(0, (-1, slots.shape[2]))
