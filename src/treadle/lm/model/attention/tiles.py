"""Tree attention on any device.

Neighbouring tokens form tiles that gather their shared keys once, and tiles of a similar shape run as one masked batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.attention.spans import TokenSpan, round_up, shared_length
from treadle.runtime.machine import to_device

TILE_QUERIES = (
    128  # near the root; deep tiles are twice as long, so that their path is gathered less often
)
# Costs are counted in query-key pairs.
KEY_COST = 24  # of gathering one key
CALL_COST = {"cpu": 12_000, "cuda": 400_000}  # of one more batch
MAX_BATCH_COST = {"cpu": 2**19, "cuda": 2**24}
# Masks and scores grow with the square of the length. Past both of these, none is kept and each is computed again.
KEPT_PAIRS, KEPT_PAIRS_PER_TOKEN = 2**22, 1024
# Larger scores, as some layers have in every row, lose too much in bfloat16. One row in so many is looked at.
MAX_ROUNDED_SCORE, SAMPLED_ROWS = 64, 13
MAX_PLAIN_KEYS = 4096  # beyond, short-lived scores of ever new sizes scatter the heap to several times its contents


@dataclass
class _Tile:
    pieces: list[tuple[int, TokenSpan, int]] = field(
        default_factory=list
    )  # first row, span, keys shared with the last
    queries: int = 0
    keys: int = 0


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + KEY_COST)


def _pieces(spans: Sequence[TokenSpan]) -> Iterator[tuple[int, TokenSpan]]:
    """Depth-first, each with its first row."""
    rows = accumulate((span.new for span in spans), initial=0)
    for row, (path, new) in sorted(
        zip(rows, spans, strict=False), key=lambda pair: pair[1].path.tobytes()
    ):
        depth = len(path) - new
        while depth < len(path):
            size = min(len(path) - depth, TILE_QUERIES * (1 if depth < 8 * TILE_QUERIES else 2))
            yield row, TokenSpan(path[: depth + size], size)
            row, depth = row + size, depth + size


def _tiles(spans: Sequence[TokenSpan]) -> list[_Tile]:
    """A piece joins the current tile if that is cheaper than gathering its path anew."""
    tiles: list[_Tile] = []
    for row, span in _pieces(spans):
        tile = tiles[-1] if tiles else _Tile()
        shared = shared_length(tile.pieces[-1][1].path, span.path) if tiles else 0
        joined = _cost(tile.queries + span.new, tile.keys + len(span.path) - shared)
        if not tiles or joined > _cost(tile.queries, tile.keys) + _cost(span.new, len(span.path)):
            tiles.append(tile := _Tile())
            shared = 0
        tile.pieces.append((row, span, shared))
        tile.queries += span.new
        tile.keys += len(span.path) - shared
    return tiles


def _batched(tiles: list[_Tile], device: torch.device) -> list[list[_Tile]]:
    """A tile joins a batch if the padding costs less than a call of its own."""
    batches: list[list[_Tile]] = []
    call_cost, max_cost = CALL_COST.get(device.type, 0), MAX_BATCH_COST.get(device.type, 0)
    queries = keys = count = 0
    for tile in sorted(tiles, key=lambda tile: -_cost(tile.queries, tile.keys)):
        apart = count * _cost(queries, keys) + _cost(tile.queries, tile.keys) + call_cost
        queries, keys, count = max(queries, tile.queries), max(keys, tile.keys), count + 1
        if not batches or count * _cost(queries, keys) > min(apart, max_cost):
            batches.append([])
            queries, keys, count = tile.queries, tile.keys, 1
        batches[-1].append(tile)
    return batches


def by_head(tokens: np.ndarray, key_heads: int) -> np.ndarray:
    """From [tiles, n] tokens to the rows of a [tokens * key heads, ...] tensor, ordered [tiles, key heads, n]."""
    return (tokens[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel()


class _Batch:
    """Tiles padded to one shape. Padding repeats a real token, so that every number stays finite."""

    def __init__(self, tiles: list[_Tile]) -> None:
        self._tiles, self.keys = tiles, round_up(max(tile.keys for tile in tiles), 8)
        self.rows = np.full((len(tiles), max(tile.queries for tile in tiles)), -1)  # -1 is padding
        for rows, tile in zip(self.rows, tiles, strict=True):
            rows[: tile.queries] = [
                row for first, span, _ in tile.pieces for row in range(first, first + span.new)
            ]

    def lay_out(
        self, like: torch.Tensor, heads: int, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Where its keys are in `like` [slots, key heads, dim], and an additive mask [tiles, 1, queries, keys]."""
        slots = np.empty((len(self._tiles), self.keys), np.int64)
        of_queries, of_keys = (
            np.zeros((2, *self.rows.shape), np.int32),
            np.zeros((3, *slots.shape), np.int32),
        )
        for index, tile in enumerate(self._tiles):
            # A key is seen by a run of the tile's pieces: from its first, up to but without its end.
            (piece, query_depth), (first, end, key_depth) = of_queries[:, index], of_keys[:, index]
            slots[index], columns, query, key = (
                tile.pieces[0][1].path[0],
                np.empty(0, np.int64),
                0,
                0,
            )
            for number, (_, (path, new), shared) in enumerate(tile.pieces):
                own, depths = slice(key, key + len(path) - shared), np.arange(len(path))
                columns = np.concatenate([columns[:shared], np.arange(own.start, own.stop)])
                slots[index, own], key_depth[own], first[own] = (
                    path[shared:],
                    depths[shared:],
                    number,
                )
                end[columns], piece[query : query + new] = number + 1, number
                query_depth[query : query + new] = depths[-new:]
                query, key = query + new, own.stop
        pieces, depth = to_device(of_queries.repeat(heads // like.shape[1], 2), like.device)[
            :, :, None, :, None
        ]
        firsts, ends, back = to_device(of_keys, like.device)[:, :, None, None]
        hidden = (pieces < firsts) | (pieces >= ends) | (back > depth)
        if window:
            hidden |= back <= depth - window
        mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return to_device(by_head(slots, like.shape[1]), like.device), mask


class Tiles:
    def __init__(self, spans: Sequence[TokenSpan], device: torch.device) -> None:
        self._batches, self._device = (
            [_Batch(tiles) for tiles in _batched(_tiles(spans), device)],
            device,
        )
        pairs, tokens = (
            sum(batch.rows.size * batch.keys for batch in self._batches),
            sum(span.new for span in spans),
        )
        self._is_long = pairs > max(KEPT_PAIRS, KEPT_PAIRS_PER_TOKEN * tokens)
        # Built once for all the layers that are alike.
        self._orders: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._layouts: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
    ) -> torch.Tensor:
        (tokens, heads, dim), key_heads = queries.shape, keys.shape[1]
        to_tiles, to_row = self._order(key_heads)
        flat_keys, flat_values = keys.flatten(0, 1), values.flatten(0, 1)

        def attend_batch(batch: _Batch, q: torch.Tensor) -> torch.Tensor:
            slots, mask = self._layout(batch, keys, heads, window)
            shape = (len(mask), key_heads, batch.keys, -1)
            k, v = (
                flat_keys.index_select(0, slots).view(shape),
                flat_values.index_select(0, slots).view(shape),
            )
            return _masked(
                q.view(len(mask), key_heads, -1, dim), k, v, mask, scale, softcap
            ).reshape(len(q), -1)

        # The heads that share a key head become more queries of it.
        tiled = queries.reshape(tokens * key_heads, -1).index_select(0, to_tiles)
        parts = zip(
            self._batches,
            tiled.split([batch.rows.size * key_heads for batch in self._batches]),
            strict=True,
        )
        if self._is_long and torch.is_grad_enabled():
            outputs = [checkpoint(attend_batch, *part, use_reentrant=False) for part in parts]
        else:
            outputs = [attend_batch(*part) for part in parts]
        return torch.cat(outputs).index_select(0, to_row).view(tokens, heads, -1)

    def _order(self, key_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        if key_heads not in self._orders:
            rows = np.concatenate([by_head(batch.rows, key_heads) for batch in self._batches])
            real = np.flatnonzero(rows >= 0)
            there, back = rows.clip(min=0), real[np.argsort(rows[real])]
            self._orders[key_heads] = to_device(there, self._device), to_device(back, self._device)
        return self._orders[key_heads]

    def _layout(
        self, batch: _Batch, keys: torch.Tensor, heads: int, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        kind = (batch, keys.shape[1], heads, window)
        layout = self._layouts.get(kind) or batch.lay_out(keys, heads, window)
        if not self._is_long:
            self._layouts[kind] = layout
        return layout


def are_precise(scores: torch.Tensor) -> bool:
    if scores.dtype != torch.bfloat16:
        return True
    return scores.detach()[..., ::SAMPLED_ROWS, :].abs().amax().item() < MAX_ROUNDED_SCORE


def _masked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    if softcap:
        scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap + mask
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
    # Two products in oneDNN take half the time of the fused kernel.
    is_plain = q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= MAX_PLAIN_KEYS
    if is_plain and are_precise(scores := (q * scale) @ k.mT):
        return scores.add_(mask).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
