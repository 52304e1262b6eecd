"""The sampler's attention on a GPU, where a Triton kernel reads the trie in place.

Engines such as vLLM call this paged attention. Here a page is one token, which is one slot.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.plan import AttentionPlan
from treadle.lm.model.attention.spans import AttentionKind, DecodingRows, TokenSpan, round_up
from treadle.lm.model.attention.tiles import TiledAttention
from treadle.runtime.system.machine import to_device

FIRST_TABLE_WIDTH = 4096  # slots
PROBE_TOLERANCE = 0.03  # as a share of the right result's norm


class SlotTable:
    """The paths of the decoding rows, on the device. A row that goes on gains only one entry."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.table = torch.zeros(rows, FIRST_TABLE_WIDTH, dtype=torch.int32, device=device)
        # For the last two slots of each path of the last pass, a row whose path has that slot. The
        # one before the last serves a pass that is run again. Any other row is free for a new path.
        self._rows_by_slot: dict[int, int] = {}

    def write(self, paths: Sequence[np.ndarray], new_slots: set[int]) -> np.ndarray:
        """Put one pass's paths into the table, and return the row of each. Call it for every pass.

        The pass's `new_slots` may have held other tokens before.
        """
        longest = max(map(len, paths), default=0)
        height, width = self.table.shape
        if len(paths) > height or longest > width:
            shape = [round_up(size, 1) for size in (max(len(paths), height), max(longest, width))]
            self.table = self.table.new_zeros(shape)
            self._rows_by_slot = {}

        continued: dict[int, int] = {}  # from a row to the number of the path that goes on in it
        for number, path in enumerate(paths):
            parent = int(path[-2]) if len(path) > 1 else None
            if parent in self._rows_by_slot and parent not in new_slots:
                continued.setdefault(self._rows_by_slot[parent], number)
        rows = np.full(len(paths), -1)
        rows[list(continued.values())] = list(continued)
        fresh = np.flatnonzero(rows < 0)
        rows[fresh] = np.setdiff1d(np.arange(len(self.table)), rows)[: len(fresh)]

        # An entry is a row, a depth and a slot.
        last_entries = [rows, [len(path) - 1 for path in paths], [path[-1] for path in paths]]
        entries = [np.array(last_entries, np.int64)]
        for number in fresh.tolist():
            earlier = paths[number][:-1]
            row = np.full_like(earlier, rows[number])
            entries.append(np.stack([row, np.arange(len(earlier)), earlier]))
        table_rows, depths, slots = to_device(np.hstack(entries), self.table.device)
        self.table[table_rows, depths] = slots.int()

        self._rows_by_slot = {}
        for path, row in zip(paths, rows.tolist(), strict=True):
            self._rows_by_slot.update(dict.fromkeys(path[-2:].tolist(), row))
        return rows


class PagedCache:
    """A `KVStore` as the kernels see it: the address of each layer's keys and values."""

    def __init__(
        self,
        store: KVStore,
        kinds: Sequence[AttentionKind],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.store = store
        self.kinds = kinds
        self.dtype = dtype
        self.addresses = torch.zeros(len(kinds), 2, dtype=torch.int64, device=device)
        self._allocation: int | None = None

    def allocate(self) -> None:
        """Make the store's tensors if it has been cleared or has grown. Call it before a pass."""
        if self._allocation == self.store.allocation:
            return
        addresses = []
        for layer, kind in enumerate(self.kinds):
            for name, dim in (("keys", kind.key_dim), ("values", kind.value_dim)):
                like = self.addresses.new_empty(0, kind.key_heads, dim, dtype=self.dtype)
                addresses.append(self.store.provide((name, layer), like).data_ptr())
        pairs = np.array(addresses, np.int64).reshape(-1, 2)
        self.addresses.copy_(to_device(pairs, self.addresses.device))
        self._allocation = self.store.allocation


class PromptRows(NamedTuple):
    """The part of a pass whose spans have several new tokens. Other kernels compute it."""

    plan: AttentionPlan
    rows: torch.Tensor  # its tokens' places in the pass
    other_rows: torch.Tensor  # those of the decoding rows


class PagedAttention:
    """The `TreeAttention` of one pass of the sampler. It stores each layer's keys, then attends."""

    def __init__(
        self,
        cache: PagedCache,
        slots: torch.Tensor,  # [tokens]: where the pass's keys belong, or -1 for padding
        decoding: DecodingRows,
        prompts: PromptRows | None = None,
    ) -> None:
        self._cache = cache
        self._slots = slots
        self._decoding = decoding
        self._prompts = prompts
        self._calls = 0

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [tokens, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the next layer's output: [tokens, heads, dim]."""
        # Triton may be missing, so this is imported only where it is used.
        from treadle.lm.model.attention import triton_kernels as kernels

        layer = self._calls
        self._calls += 1
        cache = self._cache
        kind = cache.kinds[layer]
        addresses = cache.addresses[layer]
        queries = queries.to(cache.dtype)
        kernels.store(keys.to(cache.dtype), values.to(cache.dtype), addresses, self._slots)
        if self._prompts is None:
            return kernels.attend(queries, addresses, self._decoding, kind, scale, sinks)

        plan, prompt_rows, decoding_rows = self._prompts
        all_keys = cache.store.read(("keys", layer))
        all_values = cache.store.read(("values", layer))
        output = queries.new_empty(len(queries), kind.heads, kind.value_dim)
        output[prompt_rows] = plan.attend(
            queries[prompt_rows], all_keys, all_values, scale, window, softcap, sinks
        )
        if len(decoding_rows):
            output[decoding_rows] = kernels.attend(
                queries[decoding_rows], addresses, self._decoding, kind, scale, sinks
            )
        return output


def runs_triton(device: torch.device) -> bool:
    """Return whether Triton is installed, and is for this kind of device."""
    return device.type == "cuda" and find_spec("triton") is not None


@cache
def why_unusable(kind: AttentionKind, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the kernel cannot compute such a layer. It is compared with tiles to find out."""
    if not runs_triton(device):
        return "it needs Triton and a GPU"
    try:
        result, reference = _probe(kind, device, dtype)
    except Exception as error:  # Triton's compiler and its launcher share no base class
        return f"it does not run here: {error!r:.200}"
    if not (result - reference).norm() < PROBE_TOLERANCE * reference.norm():
        return "it failed a probe on this GPU"
    return None


@torch.no_grad()
def _probe(
    kind: AttentionKind, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what the kernel and the tiles make of two rows of random numbers."""
    paths = [np.arange(70), np.r_[:5, 70:73]]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    queries = random(len(paths), kind.heads, kind.key_dim)
    keys = random(73, kind.key_heads, kind.key_dim)
    values = random(73, kind.key_heads, kind.value_dim)
    sinks = random(kind.heads) if kind.has_sinks else None
    options = (kind.key_dim**-0.5, kind.window, kind.softcap, sinks)

    cache = PagedCache(KVStore(), [kind], device, dtype)
    cache.store.reserve(len(keys))
    cache.allocate()
    table = SlotTable(len(paths), device)
    table_rows = to_device(table.write(paths, set()), device)
    lengths = to_device(np.array([len(path) for path in paths]), device)
    slots = torch.arange(len(keys), device=device)
    attention = PagedAttention(cache, slots, DecodingRows(table.table, table_rows, lengths))
    tiles = TiledAttention([TokenSpan(path, 1) for path in paths], device)
    result = attention.attend(queries, keys, values, *options)
    return result.float(), tiles.attend(queries, keys, values, *options).float()
