"""Attention over a tree of tokens, for sampling and for training, inside transformers' own model code.

The model sees one flat row of tokens, each with its depth in the tree as its position. A `Plan` tells the attention
function which keys each token may see: those on its path from the root. Neighbouring tokens form tiles that gather
their shared keys once, and tiles of a similar shape run as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from treadle.lm.models import Model, unwrapped

NAME = "treadle_tree"
TILE_QUERIES = 128  # near the root; deep tiles are longer, so that their path is gathered less often
MAX_TILE_QUERIES = 1024
# Costs are counted in query-key pairs.
KEY_COST = 16  # of gathering one key
CALL_COST = {"cpu": 4_000, "cuda": 400_000}  # of one more batch
MAX_BATCH_KEYS = {"cpu": 8_192, "cuda": 262_144}


class Span(NamedTuple):
    """New tokens that follow each other in the row, and in the tree."""

    path: np.ndarray  # where the keys are, from the root to the last new token
    new: int


class KeyStore(Protocol):
    def exchange(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keep the row's keys and values [tokens, heads, dim], and return the tensors that paths point into."""


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass
class _Tile:
    pieces: list[tuple[int, Span, int]] = field(default_factory=list)  # first row, span, keys shared with the last
    queries: int = 0
    keys: int = 0


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + KEY_COST)


def _pieces(spans: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    row = 0
    for path, new in spans:
        depth = len(path) - new
        while depth < len(path):
            size = min(len(path) - depth, max(TILE_QUERIES, min(depth // 2, MAX_TILE_QUERIES)))
            yield row, Span(path[: depth + size], size)
            row, depth = row + size, depth + size


def _tiles(spans: Sequence[Span]) -> list[_Tile]:
    """Walk the tree depth-first. A piece joins the current tile if that is cheaper than gathering its path anew."""
    tiles: list[_Tile] = []
    for row, span in sorted(_pieces(spans), key=lambda piece: piece[1].path.tobytes()):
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
    call_cost, max_keys = CALL_COST.get(device.type, 0), MAX_BATCH_KEYS.get(device.type, 0)
    queries = keys = count = 0
    for tile in sorted(tiles, key=lambda tile: -_cost(tile.queries, tile.keys)):
        apart = count * _cost(queries, keys) + _cost(tile.queries, tile.keys) + call_cost
        queries, keys, count = max(queries, tile.queries), max(keys, tile.keys), count + 1
        if not batches or count * _cost(queries, keys) > apart or count * keys > max_keys:
            batches.append([])
            queries, keys, count = tile.queries, tile.keys, 1
        batches[-1].append(tile)
    return batches


class _Batch:
    """Tiles padded to one shape. Padding repeats a real token, so that every number stays finite."""

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        self.shape = count, queries, keys = len(tiles), max(t.queries for t in tiles), max(t.keys for t in tiles)
        self.rows = np.full((count, queries), -1)  # -1 is padding
        slots = np.empty((count, keys), np.int64)
        self._distance = np.full(self.shape, -1, np.int32)  # from a query back to a key; negative: not visible
        for index, tile in enumerate(tiles):
            slots[index] = tile.pieces[0][1].path[0]
            self._distance[index, tile.queries :, 0] = 0
            columns, query, key = np.empty(0, np.int64), 0, 0
            for row, (path, new), shared in tile.pieces:
                columns = np.concatenate([columns[:shared], np.arange(key, key + len(path) - shared)])
                depths = np.arange(len(path), dtype=np.int32)
                slots[index, columns] = path
                self.rows[index, query : query + new] = np.arange(row, row + new)
                self._distance[index, query : query + new][:, columns] = depths[-new:, None] - depths
                query, key = query + new, key + len(path) - shared
        self.slots = torch.from_numpy(slots).flatten().to(device)
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}

    def mask(self, window: int | None, repeats: int, like: torch.Tensor) -> torch.Tensor:
        """Additive [tiles, 1, queries * repeats, keys]; built once for all the layers that are alike."""
        kind = (window, repeats, like.dtype)
        if kind not in self._masks:
            hidden = (self._distance < 0) | (self._distance >= (window or 2**31 - 1))
            mask = like.new_zeros(self.shape).masked_fill(torch.from_numpy(hidden).to(like.device), -torch.inf)
            self._masks[kind] = mask.repeat_interleave(repeats, dim=1)[:, None]
        return self._masks[kind]


class Plan:
    """One forward pass. Without a `store`, paths point into the row itself."""

    def __init__(self, spans: Sequence[Span], device: torch.device, store: KeyStore | None = None) -> None:
        self.store = store
        self.batches = [_Batch(tiles, device) for tiles in _batched(_tiles(spans), device)]
        rows = np.concatenate([batch.rows.ravel() for batch in self.batches])
        real = np.flatnonzero(rows >= 0)
        self.to_tiles = torch.from_numpy(rows.clip(min=0)).to(device)
        self.to_row = torch.from_numpy(real[np.argsort(rows[real])]).to(device)
        depths = np.concatenate([np.arange(len(path) - new, len(path)) for path, new in spans])
        self.positions = torch.from_numpy(depths).to(device)
        self.windows: list[int | None] = []  # one for each attention call so far

    def inputs(self, tokens: Sequence[int] | np.ndarray) -> dict[str, Any]:
        """The keyword arguments for the model's forward."""
        ids = torch.as_tensor(tokens, device=self.positions.device)
        return {"input_ids": ids[None], "position_ids": self.positions[None], "use_cache": False, "tree_plan": self}


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,  # [1, key heads, tokens, dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree_plan: Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask or sinks of its own")
    queries, keys, values = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))  # tokens first
    if tree_plan.store:
        keys, values = tree_plan.store.exchange(len(tree_plan.windows), keys, values)
    tree_plan.windows.append(sliding_window)
    heads, key_heads, dim = query.shape[1], key.shape[1], query.shape[3]
    repeats, scale = heads // key_heads, dim**-0.5 if scaling is None else scaling

    outputs = []
    tiled = queries.index_select(0, tree_plan.to_tiles).split([batch.rows.size for batch in tree_plan.batches])
    for batch, q in zip(tree_plan.batches, tiled, strict=True):
        tiles, length, width = batch.shape
        # The heads that share a key head become more queries of it: [tiles, key heads, length * repeats, dim].
        q = q.view(tiles, length, key_heads, repeats, dim).transpose(1, 2).flatten(2, 3)
        k, v = (x.index_select(0, batch.slots).unflatten(0, (tiles, width)).transpose(1, 2) for x in (keys, values))
        mask = batch.mask(sliding_window, repeats, q)
        if softcap:
            scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap + mask
            out = scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        outputs.append(out.unflatten(2, (length, repeats)).transpose(1, 2).reshape(tiles * length, heads, -1))
    return torch.cat(outputs).index_select(0, tree_plan.to_row)[None], None


def use_tree_attention(model: Model) -> None:
    """From now on the model's forward needs `Plan.inputs`."""
    transformers.AttentionInterface.register(NAME, tree_attention)
    unwrapped(model).set_attn_implementation(NAME)
