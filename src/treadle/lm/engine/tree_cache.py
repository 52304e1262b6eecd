"""The KV cache as a tree, in which any prefix that generations share is computed once.

A trie gives each distinct token one slot, so a sequence of tokens is a path of slots from the root.
The trie holds only these numbers. The keys and values themselves are in a `KVStore`, by slot.
"""

from collections.abc import Sequence

import numpy as np
import torch

from treadle.lm.engine.requests import Generation
from treadle.lm.engine.runner import TreeBatch
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.routing import identities
from treadle.runtime.system.machine import to_device

ROOT = -1  # in place of a slot
FIRST_CAPACITY = 4096  # slots
EMPTY_PATH = np.empty(0, np.int64)
NO_ROW = -1


class TreeCache:
    """The `KVCache` for a `TreeRunner`. Each generation is a path of slots in one trie."""

    def __init__(
        self,
        store: KVStore,
        *,
        budget: int,
        prefill_tokens: int,
        records_routes: bool,
        decode_buffer_dtype: torch.dtype | None,
    ) -> None:
        """Hold up to `budget` tokens, and put up to `prefill_tokens` of prompts into one pass.

        Without a `decode_buffer_dtype`, batches come with no `DecodeKVBuffer`.
        """
        self._store = store
        self._budget = budget
        self._prefill_tokens = prefill_tokens
        self.records_routes = records_routes
        self._trie = SlotTrie(budget)
        # For each generation, the slots of the tokens that the model has read.
        self._paths: dict[Generation, np.ndarray] = {}
        self._decode_buffers = _DecodeBufferTracker(decode_buffer_dtype, budget)

    def can_allocate(self, generations: Sequence[Generation], ahead: int) -> bool:
        """Return whether these generations fit at once, each with `ahead` more tokens.

        Equal prompts count once. Prompts that only begin alike count in full, to be safe.
        """
        prompt_lengths = {}
        reply_tokens = 0
        for generation in generations:
            request = generation.request
            prompt_lengths[request.context_hash] = len(request.context)
            reply_tokens += min(len(generation.tokens) + ahead, request.max_tokens)
        return sum(prompt_lengths.values()) + reply_tokens <= self._budget

    def extend(self, generations: Sequence[Generation]) -> tuple[list[Generation], TreeBatch]:
        """Add the unread tokens to the trie. Return who is due a token, and the batch to run."""
        builder = _BatchBuilder(self._trie, limit=self._prefill_tokens + len(generations))
        for generation in generations:
            if len(builder.tokens) >= builder.limit:
                break
            path = self._paths.get(generation, EMPTY_PATH)
            self._paths[generation] = builder.add(generation, path)
        self._store.reserve(self._trie.capacity)

        has_images = min(builder.tokens) < 0
        images: list[str] = []
        if has_images:
            for generation in generations:
                images += generation.request.images
        has_routes = any(len(routes) for routes in builder.recorded_routes)
        only_decodes = len(builder.tokens) == len(builder.spans) and not (has_images or has_routes)

        batch = TreeBatch(
            tokens=builder.tokens,
            spans=builder.spans,
            logit_rows=np.array(list(builder.due.values()), np.int64),
            only_decodes=only_decodes,
            recorded_routes=builder.recorded_routes,
            images=images,
            decode_buffer=self._decode_buffers.advance(builder.spans, builder.due, only_decodes),
        )
        return list(builder.due), batch

    def fork(self, parent: Generation, child: Generation) -> None:
        """Start the child on its parent's path. No key is copied."""
        path = self._paths.get(parent, EMPTY_PATH)
        self._trie.retain(path)
        self._paths[child] = path

    def free(self, generation: Generation) -> None:
        """Release a generation's path. Later prompts can reuse its slots until they are evicted."""
        path = self._paths.pop(generation, EMPTY_PATH)
        self._trie.release(path)
        self._decode_buffers.forget(generation)
        if self.records_routes and generation.tokens:
            self._record_routes(generation, path)

    def clear(self) -> None:
        """Forget every token, and give the memory back."""
        for generation in list(self._paths):
            self.free(generation)
        self._trie = SlotTrie(self._budget)
        self._store.clear()

    def _record_routes(self, generation: Generation, path: np.ndarray) -> None:
        """Copy routes out of the store. Doing that only at the end saves a wait in every pass."""
        slots = path[len(generation.routes) :]
        if len(slots):
            routes = self._store.read("routes")
            generation.add_routes(routes[to_device(slots, routes.device)].cpu().numpy())


class SlotTrie:
    """Hands out slots. It grows up to `budget` slots, and past that only when all are in use."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._children: dict[tuple[int, int], int] = {}  # from (parent's slot, token) to a slot
        # By slot, the number of paths through it. A slot with none can be found until evicted.
        self._references = np.zeros(0, np.int32)
        # By slot, when a path last left it.
        self._released_at = np.zeros(0, np.int64)
        self._clock = 0
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        """Return the number of slots, whether in use or not."""
        return len(self._references)

    def extend(self, path: np.ndarray, tokens: list[int], limit: int) -> tuple[np.ndarray, int]:
        """Follow tokens from the end of a path, adding at most `limit` slots to the trie.

        Return the longer path, and how many slots at its end are new.
        """
        slot = int(path[-1]) if len(path) else ROOT
        slots = []
        added = 0
        for token in tokens:
            child = self._children.get((slot, token))
            if child is None:
                if added == limit:
                    break
                child = self._allocate()
                self._children[slot, token] = child
                added += 1
            self._references[child] += 1
            slots.append(child)
            slot = child
        return np.concatenate([path, np.array(slots, np.int64)]), added

    def retain(self, path: np.ndarray) -> None:
        """Count one more user of a path."""
        self._references[path] += 1

    def release(self, path: np.ndarray) -> None:
        """Count one user of a path less."""
        self._clock += 1
        self._references[path] -= 1
        self._released_at[path] = self._clock

    def _allocate(self) -> int:
        if not self._free:
            unused = np.flatnonzero(self._references == 0)
            is_mostly_unused = len(unused) > self.capacity // 2
            is_at_budget = self.capacity >= self._budget
            if is_mostly_unused or (is_at_budget and len(unused) > 0):
                self._evict(unused)
            else:
                self._grow()
        return self._free.pop()

    def _evict(self, unused: np.ndarray) -> None:
        """Free the half of the unused slots that was used longest ago.

        A slot's descendants are unused too, and were left no later, so whole subtrees go.
        """
        times = self._released_at[unused]
        older_half = unused[times <= np.median(times)]
        self._free = older_half[::-1].tolist()
        evicted = set(self._free)
        self._children = {key: slot for key, slot in self._children.items() if slot not in evicted}

    def _grow(self) -> None:
        old_capacity = self.capacity
        if old_capacity < self._budget:
            wanted = max(FIRST_CAPACITY, old_capacity // 2)
            growth = min(wanted, self._budget - old_capacity)
        else:
            growth = FIRST_CAPACITY
        self._references = np.pad(self._references, (0, growth))
        self._released_at = np.pad(self._released_at, (0, growth))
        self._free = list(reversed(range(old_capacity, old_capacity + growth)))


class _BatchBuilder:
    """Collects the tokens of one forward pass, up to a limit."""

    def __init__(self, trie: SlotTrie, limit: int) -> None:
        self._trie = trie
        self.limit = limit
        self.tokens: list[int] = []
        self.spans: list[TokenSpan] = []
        self.recorded_routes: list[np.ndarray] = []  # for each span
        self.due: dict[Generation, int] = {}  # with the row whose logits give the next token
        self._row_of_slot: dict[int, int] = {}

    def add(self, generation: Generation, path: np.ndarray) -> np.ndarray:
        """Add those of a generation's unread tokens that the trie lacks. Return its longer path."""
        context = generation.request.context
        replied = max(0, len(path) - len(context))
        unread = context[len(path) :] + generation.tokens[replied:]
        keys = unread
        if len(generation.routes):
            keys = identities(unread, generation.routes[len(path) :])

        first_row = len(self.tokens)
        longer_path, new = self._trie.extend(path, keys, self.limit - first_row)
        followed = len(longer_path) - len(path)
        is_due = followed == len(unread)
        if is_due and longer_path[-1] not in self._row_of_slot:
            # The cache may have the last token's keys, but it never has its logits.
            new = max(new, 1)

        if new:
            for row, slot in enumerate(longer_path[-new:].tolist(), first_row):
                self._row_of_slot[slot] = row
            self.tokens += unread[followed - new : followed]
            self.spans.append(TokenSpan(longer_path, new))
            self.recorded_routes.append(generation.routes[len(longer_path) - new :])
        if is_due:
            # Generations that agree so far end in the same slot, and so share a row.
            self.due[generation] = self._row_of_slot[longer_path[-1]]
        return longer_path


class _DecodeBufferTracker:
    """Keeps a `DecodeKVBuffer` for as long as each pass continues the rows of the one before."""

    def __init__(self, dtype: torch.dtype | None, budget: int) -> None:
        self._dtype = dtype
        self._budget = budget
        self._buffer: DecodeKVBuffer | None = None
        self._last_rows: dict[Generation, int] = {}

    def forget(self, generation: Generation) -> None:
        """Note that a generation has left. The buffer goes with the last one."""
        self._last_rows.pop(generation, None)
        if not self._last_rows:
            self._buffer = None

    def advance(
        self, spans: list[TokenSpan], rows: dict[Generation, int], only_decodes: bool
    ) -> DecodeKVBuffer | None:
        """Return the buffer for this pass, unless a row is new or has split, or it is too large."""
        if self._dtype is None:
            return None
        previous_rows = self._previous_rows(rows, len(spans))
        self._last_rows = dict(rows)
        if previous_rows is None or not only_decodes:
            self._buffer = None
            return None

        if self._buffer is not None:
            self._buffer.keep_rows(previous_rows)
        if self._buffer is None or self._buffer.is_full:
            by_row = {row: len(generation.request.context) for generation, row in rows.items()}
            prompt_lengths = [by_row[row] for row in range(len(spans))]
            filled_paths = [span.path[:-1] for span in spans]
            self._buffer = DecodeKVBuffer(filled_paths, prompt_lengths, self._dtype)
        self._buffer.advance(np.array([span.path[-1] for span in spans]))

        attended_keys = sum(len(span.path) for span in spans)
        if self._buffer.size > min(self._budget, 2 * attended_keys):
            self._buffer.drop_copies()
            return None
        return self._buffer

    def _previous_rows(self, rows: dict[Generation, int], count: int) -> list[int] | None:
        """Return where each of `count` rows was in the last pass, if each had a row of its own."""
        moves = {(row, self._last_rows.get(generation, NO_ROW)) for generation, row in rows.items()}
        previous_rows = [previous for _, previous in sorted(moves)]
        distinct_rows = set(previous_rows) - {NO_ROW}
        if len(previous_rows) == len(distinct_rows) == count:
            return previous_rows
        return None
