"""Attention for the CPU while rows only decode and none joins, which is most of a long answer.

Keys are gathered once for several passes, each of which adds one column. A prompt's keys meet all its rows' queries in
one product, each row's own keys meet only its own, and one softmax spans both.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from treadle.lm.model.attention.spans import round_up
from treadle.lm.model.attention.tiles import are_precise, by_head

PASSES = 16  # at least, before the keys are gathered anew


class DecodeKVBuffer:
    """Rows stand in a grid [prompts, members]. Padding repeats a real row, and hidden keys repeat a real slot."""

    def __init__(
        self, paths: Sequence[np.ndarray], prompt_lengths: Sequence[int], dtype: torch.dtype
    ) -> None:
        """The paths are those of the pass before the first."""
        by_prompt = defaultdict(list)
        for row, (path, length) in enumerate(zip(paths, prompt_lengths, strict=True)):
            by_prompt[path[length - 1]].append(row)
        self._rows = np.array(
            [np.resize(rows, max(map(len, by_prompt.values()))) for rows in by_prompt.values()]
        )
        self._places = np.unique(self._rows, return_index=True)[
            1
        ]  # of each row, in the flattened grid
        self._shared = round_up(max(prompt_lengths), 8)
        longest = max(
            len(path) - length for path, length in zip(paths, prompt_lengths, strict=True)
        )
        self._column, own = (
            longest - 1,
            -(-longest // PASSES) * PASSES + PASSES,
        )  # rows' own keys end in one column
        self._slots = np.full((*self._rows.shape, self._shared + own), -1)
        for place, row in np.ndenumerate(self._rows):
            prompt, answer = np.split(paths[row], [prompt_lengths[row]])
            self._slots[place][: len(prompt)] = prompt
            self._slots[place][self._shared + longest - len(answer) : self._shared + longest] = (
                answer
            )
        self.size = (
            len(self._rows) * self._shared + self._rows.size * own
        )  # tokens, which it holds a copy of
        self._mask = torch.from_numpy(np.where(self._slots < 0, -np.inf, 0)).to(dtype)[
            :, None, :, None
        ]
        self._slots[self._slots < 0] = paths[0][0]
        self._gathered: dict[int, list[torch.Tensor]] = {}  # by layer
        self._indices: dict[
            int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]
        ] = {}  # by the number of key heads

    @property
    def is_full(self) -> bool:
        return self._shared + self._column + 1 == self._slots.shape[2]

    def keep(self, rows: Sequence[int]) -> None:
        """Only these go on, in this order. The others' places become padding."""
        self._places, self._rows = self._places[list(rows)], np.zeros_like(self._rows)
        self._rows.flat[self._places] = range(len(rows))

    def forget(self) -> None:
        """For a pass that it sits out, after which its copy would lack a column."""
        self._gathered = {}

    def advance(self, slots: np.ndarray) -> None:
        """Each row's new token."""
        self._column += 1
        self._slots[:, :, self._shared + self._column] = slots[self._rows]
        self._mask[..., self._shared + self._column] = 0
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
        """None for a layer that tiles have to compute."""
        if window and window < self._slots.shape[2]:
            return None
        (rows, heads, _), key_heads, (prompts, members) = (
            queries.shape,
            keys.shape[1],
            self._rows.shape,
        )
        to_grid, to_row, newest = self._index(key_heads)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        if layer not in self._gathered:
            self._gathered[layer] = self._gather(keys, key_heads) + self._gather(values, key_heads)
        shared_keys, own_keys, shared_values, own_values = self._gathered[layer]
        own_keys[:, self._column] = keys.index_select(0, newest)
        own_values[:, self._column] = values.index_select(0, newest)

        q = queries.reshape(rows * key_heads, -1).index_select(0, to_grid).mul_(scale)
        together, apart = (
            (len(shared_keys), members * heads // key_heads, -1),
            (len(q), heads // key_heads, -1),
        )
        on_own = q.view(apart).bmm(own_keys.mT).view(together)
        if not are_precise(scores := torch.cat([q.view(together).bmm(shared_keys.mT), on_own], 2)):
            return None
        scores.view(prompts, key_heads, members, heads // key_heads, -1).add_(self._mask)
        weights = scores.softmax(-1)
        out = weights[..., self._shared :].reshape(apart).bmm(own_values).view(together)
        out.baddbmm_(weights[..., : self._shared], shared_values)
        return out.view(len(q), -1).index_select(0, to_row).view(rows, heads, -1)

    def _index(self, key_heads: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if key_heads not in self._indices:
            to_grid = by_head(self._rows, key_heads)
            cells = by_head(np.arange(self._rows.size).reshape(self._rows.shape), key_heads)
            to_row = cells.argsort().reshape(-1, key_heads)[self._places].ravel()
            newest = by_head(self._slots[:, :, self._shared + self._column], key_heads)
            self._indices[key_heads] = (
                torch.from_numpy(to_grid),
                torch.from_numpy(to_row),
                torch.from_numpy(newest),
            )
        return self._indices[key_heads]

    def _gather(self, store: torch.Tensor, key_heads: int) -> list[torch.Tensor]:
        """[prompts * key heads, shared, dim] and [prompts * key heads * members, own, dim]"""
        gathered = []
        for slots in (self._slots[:, :1, : self._shared], self._slots[:, :, self._shared :]):
            index = torch.from_numpy(by_head(slots.reshape(len(slots), -1), key_heads))
            gathered.append(store.index_select(0, index).unflatten(0, (-1, slots.shape[2])))
        return gathered
