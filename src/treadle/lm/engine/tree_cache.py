"""The KV cache as a tree, in which any prefix that generations share is computed once.

A `SlotTrie` gives each distinct token one slot, and holds only these numbers. The keys and values
themselves are in a `KVStore`, by slot.
"""

from collections.abc import Sequence

import numpy as np
import torch

from treadle.lm.engine.engine import LEAST_BUDGET, SHRINKING
from treadle.lm.engine.requests import Generation, Request
from treadle.lm.engine.runner import TreeBatch
from treadle.lm.engine.trie import SlotTrie
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.routing import identities
from treadle.runtime.system.machine import to_device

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
        allocates_once: bool,
        records_routes: bool,
        decode_buffer_dtype: torch.dtype | None,
    ) -> None:
        """Hold up to `budget` tokens, and put up to `prefill_tokens` of prompts into one pass.

        With `allocates_once`, the first pass takes the memory of the whole budget.
        Without a `decode_buffer_dtype`, batches come with no `DecodeKVBuffer`.
        """
        self._store = store
        self._budget = budget
        self._prefill_tokens = prefill_tokens
        self._allocates_once = allocates_once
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
        builder = BatchBuilder(self._trie, self._pass_limit(generations))
        return self._extend_with(builder, generations)

    def _pass_limit(self, generations: Sequence[Generation]) -> int:
        return self._prefill_tokens + len(generations)

    def _extend_with(
        self, builder: "BatchBuilder", generations: Sequence[Generation]
    ) -> tuple[list[Generation], TreeBatch]:
        for generation in generations:
            if len(builder.tokens) >= builder.limit:
                break
            path = self._paths.get(generation, EMPTY_PATH)
            self._paths[generation] = builder.add(generation, path)
        self._reserve_store()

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
            requests=builder.requests,
            logit_rows=np.array(list(builder.due.values()), np.int64),
            only_decodes=only_decodes,
            recorded_routes=builder.recorded_routes,
            images=images,
            decode_buffer=self._decode_buffers.advance(builder.spans, builder.due, only_decodes),
        )
        return list(builder.due), batch

    def set_next_slots_aside(self, generations: Sequence[Generation]) -> list[np.ndarray]:
        """Return the paths that generations with distinct ends will have after one more token."""
        paths = [self._paths[generation] for generation in generations]
        slots = self._trie.set_aside([int(path[-1]) for path in paths])
        self._reserve_store()
        return [np.append(path, slot) for path, slot in zip(paths, slots, strict=True)]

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

    def shrink(self) -> bool:
        """Forget every token after a pass has failed, and do with less memory if that can be."""
        self._budget = int(SHRINKING * self._budget)
        self._prefill_tokens = int(SHRINKING**2 * self._prefill_tokens) + 1
        # The failed pass has left no routes that could be recorded.
        self._paths = dict.fromkeys(self._paths, EMPTY_PATH)
        self.clear()
        return self._budget >= LEAST_BUDGET

    def _reserve_store(self) -> None:
        least = self._budget if self._allocates_once else 0
        self._store.reserve(max(least, self._trie.capacity))

    def _record_routes(self, generation: Generation, path: np.ndarray) -> None:
        """Copy routes out of the store. Doing that only at the end saves a wait in every pass."""
        slots = path[len(generation.routes) :]
        if len(slots):
            routes = self._store.read("routes")
            generation.add_routes(routes[to_device(slots, routes.device)].cpu().numpy())


class BatchBuilder:
    """Collects the tokens of one forward pass, up to a limit."""

    def __init__(self, trie: SlotTrie, limit: int) -> None:
        self._trie = trie
        self.limit = limit
        self.tokens: list[int] = []
        self.spans: list[TokenSpan] = []
        self.requests: list[Request] = []  # for each span
        self.recorded_routes: list[np.ndarray] = []  # for each span
        self.due: dict[Generation, int] = {}  # with the row whose logits give the next token
        self.row_of_slot: dict[int, int] = {}

    def add(self, generation: Generation, path: np.ndarray) -> np.ndarray:
        """Add those of a generation's unread tokens that the trie lacks. Return its longer path."""
        context = generation.request.context
        replied = max(0, len(path) - len(context))
        unread = context[len(path) :] + generation.tokens[replied:]
        keys = unread
        if len(generation.routes):
            keys = identities(unread, generation.routes[len(path) :])

        longer_path, new = self._trie.extend(path, keys, self.limit - len(self.tokens))
        followed = len(longer_path) - len(path)
        is_due = followed == len(unread)
        if is_due and longer_path[-1] not in self.row_of_slot:
            # The cache may have the last token's keys, but it never has its logits.
            new = max(new, 1)

        if new:
            self._add_span(generation, longer_path, unread[followed - new : followed])
        if is_due:
            # Generations that agree so far end in the same slot, and so share a row.
            self.due[generation] = self.row_of_slot[longer_path[-1]]
        return longer_path

    def _add_span(self, generation: Generation, path: np.ndarray, tokens: list[int]) -> None:
        """Put the tokens at the end of a path into the pass."""
        new = len(tokens)
        for row, slot in enumerate(path[-new:].tolist(), len(self.tokens)):
            self.row_of_slot[slot] = row
        self.tokens += tokens
        self.spans.append(TokenSpan(path, new))
        self.requests.append(generation.request)
        self.recorded_routes.append(generation.routes[len(path) - new :])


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
