"""Tree attention on any device.

Neighbouring tokens form a tile, which gathers the keys that they share only once. Tiles of a
similar shape are padded to the same shape, and run as one batch under a mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.attention.spans import TokenSpan, round_up, shared_length
from treadle.runtime.system.machine import device_kind, to_device

# The queries of a tile near the root. Deep tiles have twice as many, so that their long path is
# gathered less often.
TILE_QUERIES = 128

# Costs are counted in query-key pairs.
KEY_COST = 24  # of gathering one key
# For a CPU and for any GPU: the cost of running one more batch, and the most that one may cost.
CALL_COST = {"cpu": 12_000, "gpu": 400_000}
MAX_BATCH_COST = {"cpu": 2**19, "gpu": 2**21}

# Masks and scores grow with the square of the length. Past both of these limits none is kept, and
# each is computed again when it is needed.
KEPT_PAIRS = 2**22
KEPT_PAIRS_PER_TOKEN = 1024

# Larger scores than this, which some layers have in every row, lose too much in bfloat16.
MAX_ROUNDED_SCORE = 64
SCORE_CHECK_STRIDE = 13  # one row in so many is looked at
# With more keys, short-lived scores of ever new sizes scatter the heap to several times its
# contents, so the fused kernel takes over.
MAX_UNFUSED_KEYS = 4096

PADDING = -1  # in place of a row


class _TilePiece(NamedTuple):
    """A span, or a part of a long one, within a tile."""

    first_row: int
    span: TokenSpan
    shared_keys: int  # with the tile's previous piece


@dataclass
class _Tile:
    """Pieces that attend to one gathered set of keys."""

    pieces: list[_TilePiece] = field(default_factory=list)
    queries: int = 0
    keys: int = 0


class _KeyLayout(NamedTuple):
    """Where a batch's keys come from, and which query may see which."""

    key_rows: torch.Tensor  # an index into [slots * key heads, dim]
    mask: torch.Tensor  # additive: [tiles, 1, queries, keys]


class _QueryOrder(NamedTuple):
    """The indices that move queries from the model's row to the tiles, and outputs back."""

    to_tiles: torch.Tensor
    to_row: torch.Tensor


class TiledAttention:
    """The layout of one forward pass in batches of tiles."""

    def __init__(self, spans: Sequence[TokenSpan], device: torch.device) -> None:
        self._device = device
        self._batches = [_TileBatch(tiles) for tiles in _batch_tiles(_make_tiles(spans), device)]
        pairs = sum(batch.rows.size * batch.keys for batch in self._batches)
        tokens = sum(span.new for span in spans)
        self._is_long = pairs > max(KEPT_PAIRS, KEPT_PAIRS_PER_TOKEN * tokens)
        # These are built once for all the layers that are alike.
        self._query_orders: dict[int, _QueryOrder] = {}
        self._key_layouts: dict[tuple[object, ...], _KeyLayout] = {}

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,  # [heads]
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""
        tokens, heads, dim = queries.shape
        key_heads = keys.shape[1]
        flat_keys = keys.flatten(0, 1)
        flat_values = values.flatten(0, 1)

        def attend_batch(batch: _TileBatch, batch_queries: torch.Tensor) -> torch.Tensor:
            key_rows, mask = self._key_layout(batch, keys, heads, window)
            tiles = len(mask)
            k = flat_keys.index_select(0, key_rows).view(tiles, key_heads, batch.keys, -1)
            v = flat_values.index_select(0, key_rows).view(tiles, key_heads, batch.keys, -1)
            q = batch_queries.view(tiles, key_heads, -1, dim)
            output = _masked_attention(q, k, v, mask, scale, softcap, sinks)
            return output.reshape(len(batch_queries), -1)

        # The heads that share a key head become further queries of that key head.
        order = self._query_order(key_heads)
        tiled_queries = queries.reshape(tokens * key_heads, -1).index_select(0, order.to_tiles)
        sizes = [batch.rows.size * key_heads for batch in self._batches]

        # No fused kernel has soft caps or sinks, so their scores would all be kept.
        keeps_scores = bool(softcap) or sinks is not None
        recomputes = (self._is_long or keeps_scores) and torch.is_grad_enabled()
        outputs = []
        for batch, batch_queries in zip(self._batches, tiled_queries.split(sizes), strict=True):
            if recomputes:
                outputs.append(checkpoint(attend_batch, batch, batch_queries, use_reentrant=False))
            else:
                outputs.append(attend_batch(batch, batch_queries))
        return torch.cat(outputs).index_select(0, order.to_row).view(tokens, heads, -1)

    def _query_order(self, key_heads: int) -> _QueryOrder:
        if key_heads not in self._query_orders:
            rows = np.concatenate([by_head(batch.rows, key_heads) for batch in self._batches])
            not_padding = np.flatnonzero(rows >= 0)
            self._query_orders[key_heads] = _QueryOrder(
                to_tiles=to_device(rows.clip(min=0), self._device),
                to_row=to_device(not_padding[np.argsort(rows[not_padding])], self._device),
            )
        return self._query_orders[key_heads]

    def _key_layout(
        self, batch: "_TileBatch", keys: torch.Tensor, heads: int, window: int | None
    ) -> _KeyLayout:
        kind = (batch, keys.shape[1], heads, window)
        layout = self._key_layouts.get(kind)
        if layout is None:
            layout = batch.lay_out_keys(keys, heads, window)
            if not self._is_long:
                self._key_layouts[kind] = layout
        return layout


class _TileBatch:
    """Tiles padded to one shape. Padding repeats a real token, so that all numbers stay finite."""

    def __init__(self, tiles: list[_Tile]) -> None:
        self._tiles = tiles
        self.keys = round_up(max(tile.keys for tile in tiles), steps=8)
        queries = max(tile.queries for tile in tiles)
        # The row of the model that each query comes from: [tiles, queries].
        self.rows = np.full((len(tiles), queries), PADDING)
        for index, tile in enumerate(tiles):
            rows: list[int] = []
            for piece in tile.pieces:
                rows += range(piece.first_row, piece.first_row + piece.span.new)
            self.rows[index, : tile.queries] = rows

    def lay_out_keys(self, keys: torch.Tensor, heads: int, window: int | None) -> _KeyLayout:
        """Return the index and the mask for keys of this shape: [slots, key heads, dim]."""
        key_heads = keys.shape[1]
        slots = np.empty((len(self._tiles), self.keys), np.int64)
        # The labels are stacked, so that each kind reaches the device in one copy.
        query_labels = np.zeros((2, *self.rows.shape), np.int32)
        key_labels = np.zeros((3, *slots.shape), np.int32)
        for index, tile in enumerate(self._tiles):
            _label_tile(tile, slots[index], query_labels[:, index], key_labels[:, index])

        # Queries vary along the mask's third dimension, and keys along its fourth.
        query_labels = query_labels.repeat(heads // key_heads, axis=2)
        query_piece, query_depth = to_device(query_labels, keys.device)[:, :, None, :, None]
        first_piece, end_piece, key_depth = to_device(key_labels, keys.device)[:, :, None, None]
        is_off_path = (query_piece < first_piece) | (query_piece >= end_piece)
        is_hidden = is_off_path | (key_depth > query_depth)
        if window:
            is_hidden |= key_depth <= query_depth - window
        mask = keys.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return _KeyLayout(to_device(by_head(slots, key_heads), keys.device), mask)


def _label_tile(
    tile: _Tile, slots: np.ndarray, query_labels: np.ndarray, key_labels: np.ndarray
) -> None:
    """Fill in a tile's slots [keys], and the labels that its mask is made from.

    A query is labelled with its piece and its depth. Pieces are in depth-first order, so a key is
    seen by a run of them. It is labelled with the start and the end of that run, and its depth.
    """
    query_piece, query_depth = query_labels
    first_piece, end_piece, key_depth = key_labels
    slots[:] = tile.pieces[0].span.path[0]
    path_columns = np.empty(0, np.int64)  # where the keys of the current path are in the tile
    next_query = 0
    next_key = 0
    for number, (_, (path, new), shared) in enumerate(tile.pieces):
        depths = np.arange(len(path))
        added = slice(next_key, next_key + len(path) - shared)
        slots[added] = path[shared:]
        key_depth[added] = depths[shared:]
        first_piece[added] = number
        path_columns = np.concatenate([path_columns[:shared], np.arange(added.start, added.stop)])
        end_piece[path_columns] = number + 1

        query_piece[next_query : next_query + new] = number
        query_depth[next_query : next_query + new] = depths[-new:]
        next_query += new
        next_key = added.stop


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + KEY_COST)


def _cut_spans(spans: Sequence[TokenSpan]) -> Iterator[tuple[int, TokenSpan]]:
    """Yield the spans depth-first, cut to the length of a tile, each with its first row."""
    first_rows = list(accumulate((span.new for span in spans), initial=0))
    # In the order of their paths' bytes, spans with a common prefix are neighbours.
    for index in sorted(range(len(spans)), key=lambda index: spans[index].path.tobytes()):
        path, new = spans[index]
        row = first_rows[index]
        depth = len(path) - new
        while depth < len(path):
            is_deep = depth >= 8 * TILE_QUERIES
            limit = 2 * TILE_QUERIES if is_deep else TILE_QUERIES
            size = min(len(path) - depth, limit)
            yield row, TokenSpan(path[: depth + size], size)
            row += size
            depth += size


def _make_tiles(spans: Sequence[TokenSpan]) -> list[_Tile]:
    """Group pieces. One joins the last tile if that is cheaper than gathering its path anew."""
    tiles: list[_Tile] = []
    for row, span in _cut_spans(spans):
        if tiles:
            tile = tiles[-1]
            shared = shared_length(tile.pieces[-1].span.path, span.path)
            added_keys = len(span.path) - shared
            cost_joined = _cost(tile.queries + span.new, tile.keys + added_keys)
            cost_apart = _cost(tile.queries, tile.keys) + _cost(span.new, len(span.path))
            if cost_joined <= cost_apart:
                tile.pieces.append(_TilePiece(row, span, shared))
                tile.queries += span.new
                tile.keys += added_keys
                continue
        tiles.append(_Tile([_TilePiece(row, span, 0)], queries=span.new, keys=len(span.path)))
    return tiles


def _batch_tiles(tiles: list[_Tile], device: torch.device) -> list[list[_Tile]]:
    """Group tiles. One joins the last batch if its padding costs less than a call of its own."""
    call_cost = CALL_COST[device_kind(device)]
    max_cost = MAX_BATCH_COST[device_kind(device)]
    batches: list[list[_Tile]] = []
    # The padded shape of the last batch.
    queries = 0
    keys = 0
    for tile in sorted(tiles, key=lambda tile: -_cost(tile.queries, tile.keys)):
        if batches:
            count = len(batches[-1])
            cost_apart = count * _cost(queries, keys) + _cost(tile.queries, tile.keys) + call_cost
            queries = max(queries, tile.queries)
            keys = max(keys, tile.keys)
            cost_joined = (count + 1) * _cost(queries, keys)
            if cost_joined <= min(cost_apart, max_cost):
                batches[-1].append(tile)
                continue
        batches.append([tile])
        queries = tile.queries
        keys = tile.keys
    return batches


def by_head(tokens: np.ndarray, key_heads: int) -> np.ndarray:
    """Turn tokens [tiles, n] into the rows of a tensor [tokens * key heads, ...].

    The result is flat, in the order [tiles, key heads, n].
    """
    return (tokens[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel()


def are_precise(scores: torch.Tensor) -> bool:
    """Return whether attention scores are small enough for their dtype to hold them well."""
    if scores.dtype != torch.bfloat16:
        return True
    some_rows = scores.detach()[..., ::SCORE_CHECK_STRIDE, :]
    return some_rows.abs().amax().item() < MAX_ROUNDED_SCORE


def _masked_attention(
    q: torch.Tensor,  # [tiles, key heads, queries, dim]
    k: torch.Tensor,  # [tiles, key heads, keys, dim]
    v: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    if softcap or sinks is not None:
        scores = q @ k.mT * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        return _softmax(scores + mask, sinks).to(v.dtype) @ v
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= MAX_UNFUSED_KEYS:
        # Two products in oneDNN take half the time of the fused kernel.
        scores = (q * scale) @ k.mT
        if are_precise(scores):
            return scores.add_(mask).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Return the keys' weights in float32. With sinks they add up to less than 1."""
    if sinks is None:
        return scores.softmax(-1, dtype=torch.float32)
    # A key head's queries are in the order [tokens, heads that share it].
    by_key_head = sinks.float().view(scores.shape[1], -1)
    by_query = by_key_head.repeat(1, scores.shape[2] // by_key_head.shape[1])[..., None]
    scores = scores.float()
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), by_query)).exp()
