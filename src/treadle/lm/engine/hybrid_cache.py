"""The cache of a hybrid model: the tree of keys and values, and a few recurrent states.

A state is as large as the keys of hundreds of tokens, so only the last token of each generation
has one. A generation that branches off elsewhere reads its tokens again from the nearest state
before that. Within one pass, any token can be branched from.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treadle.lm.engine.engine import SHRINKING
from treadle.lm.engine.requests import Generation
from treadle.lm.engine.runner import TreeBatch
from treadle.lm.engine.tree_cache import BatchBuilder, TreeCache
from treadle.lm.engine.trie import SlotTrie
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.recurrent.layout import EMPTY_STATE, stored
from treadle.lm.model.recurrent.recurrence import Recurrence, StateStore, TreeRecurrence
from treadle.lm.model.recurrent.step import StepRecurrence
from treadle.lm.model.routing import identities
from treadle.runtime.system.machine import to_device

# The store grows by this factor, since each growth copies it.
GROWTH = 1.5
# States take up to half of the budget, but more than so many are of no use.
MAX_STATES = 1024


class HybridCache(TreeCache):
    """A `TreeCache` whose batches also say where their recurrent states are."""

    def __init__(
        self,
        store: KVStore,
        *,
        budget: int,
        state_tokens: int,
        device: torch.device,
        **options: Any,
    ) -> None:
        """A state takes as much of the budget as the keys and values of `state_tokens` tokens."""
        self._most_states = min(MAX_STATES, budget // 2 // state_tokens)
        super().__init__(store, budget=budget - self._most_states * state_tokens, **options)
        self._device = device
        self._states = _StateTable()

    def can_allocate(self, generations: Sequence[Generation], ahead: int) -> bool:
        """Each generation needs a state too."""
        return len(generations) <= self._most_states and super().can_allocate(generations, ahead)

    def extend(self, generations: Sequence[Generation]) -> tuple[list[Generation], TreeBatch]:
        """Add to the batch where its tokens' states come from, and which are to be kept."""
        old_ends = self._end_slots()
        builder = _HybridBatchBuilder(self._trie, self._pass_limit(generations), self._states)
        due, batch = self._extend_with(builder, generations)

        # A pass reads all its stored states before it writes any, so their room is free already.
        ends = self._end_slots()
        for slot in old_ends - ends:
            self._states.drop(slot)
        rows = {slot: builder.row_of_slot[slot] for slot in ends if slot in builder.row_of_slot}
        # The states of ended generations stay while they leave room, for an agent's next turn.
        if self._allocates_once:
            self._states.reserve(self._most_states)
        self._states.drop_oldest(down_to=self._most_states - len(rows), sparing=ends)
        kept = {row: self._states.state_for(slot) for slot, row in rows.items()}
        return due, batch._replace(recurrence=self._recurrence(builder.parents, kept))

    def shrink(self) -> bool:
        """Do with fewer states too."""
        self._most_states = int(SHRINKING * self._most_states)
        return super().shrink()

    def clear(self) -> None:
        """Forget every token and every state, and give the memory back."""
        super().clear()
        self._states = _StateTable()

    def _recurrence(self, parents: list[int], kept: dict[int, int]) -> Recurrence:
        store = self._states.store
        if max(parents) >= 0 or len(kept) < len(parents):
            return TreeRecurrence(parents, kept, store, self._device)
        states = [(stored(parent), kept[row]) for row, parent in enumerate(parents)]
        return StepRecurrence(store, *to_device(np.array(states).T.copy(), self._device))

    def _end_slots(self) -> set[int]:
        return {int(path[-1]) for path in self._paths.values() if len(path)}


class _StateTable:
    """Knows which row of a `StateStore` holds the state after which slot's token."""

    def __init__(self) -> None:
        self.store = StateStore()
        self.by_slot: dict[int, int] = {}  # the oldest first
        self._free: list[int] = []

    def reserve(self, count: int) -> None:
        """Provide rows for so many states."""
        added = max(0, count - len(self.by_slot) - len(self._free))
        self._free += range(self.store.capacity, self.store.capacity + added)
        self.store.capacity += added

    def state_for(self, slot: int) -> int:
        """Return the row for a slot's state, which is a new one unless the slot has one."""
        if slot not in self.by_slot:
            if not self._free:
                self.reserve(int(GROWTH * len(self.by_slot)) + 1)
            self.by_slot[slot] = self._free.pop()
        return self.by_slot[slot]

    def drop(self, slot: int) -> None:
        """Forget a slot's state, if it has one."""
        if slot in self.by_slot:
            self._free.append(self.by_slot.pop(slot))

    def drop_oldest(self, down_to: int, sparing: set[int]) -> None:
        """Forget states until so many are left, but not those of the spared slots."""
        excess = len(self.by_slot) - down_to
        if excess > 0:
            for slot in [slot for slot in self.by_slot if slot not in sparing][:excess]:
                self.drop(slot)


class _HybridBatchBuilder(BatchBuilder):
    """Starts each span at a token whose parent's state is stored, or is computed in this pass."""

    def __init__(self, trie: SlotTrie, limit: int, states: _StateTable) -> None:
        super().__init__(trie, limit)
        self._states = states
        self.parents: list[int] = []  # of each row, as `recurrent.layout` describes them

    def add(self, generation: Generation, path: np.ndarray) -> np.ndarray:
        """Add the tokens that follow a generation's latest state. Return its path to their end."""
        tokens = generation.request.context + generation.tokens
        keys = tokens
        if len(generation.routes):
            keys = identities(tokens, generation.routes)

        # First follow what the trie has, without adding to it.
        path, _ = self._trie.extend(path, keys[len(path) :], limit=0)
        start = self._known_length(path, is_whole=len(path) == len(tokens))
        end = min(len(tokens), start + self.limit - len(self.tokens))
        if end < len(path):
            self._trie.release(path[end:])
            path = path[:end]
        path, added = self._trie.extend(path, keys[len(path) : end], limit=len(keys))
        # The trie may have handed out the slot of an evicted token.
        for slot in path[len(path) - added :].tolist():
            self._states.drop(slot)

        if start < end:
            first_row = len(self.tokens)
            self.parents.append(self._parent_after(path[:start]))
            self.parents += range(first_row, first_row + end - start - 1)
            self._add_span(generation, path, tokens[start:end])
        if end == len(tokens):
            self.due[generation] = self.row_of_slot[path[-1]]
        return path

    def _known_length(self, path: np.ndarray, is_whole: bool) -> int:
        """Return how many of a path's tokens need not be read."""
        for length in range(len(path), 0, -1):
            slot = int(path[length - 1])
            # A stored state comes without logits, which a generation's last token has to give.
            needs_logits = is_whole and length == len(path)
            if slot in self.row_of_slot or (slot in self._states.by_slot and not needs_logits):
                return length
        return 0

    def _parent_after(self, path: np.ndarray) -> int:
        """Return the parent of a token that follows this path."""
        if not len(path):
            return stored(EMPTY_STATE)
        slot = int(path[-1])
        if slot in self.row_of_slot:
            return self.row_of_slot[slot]
        return stored(self._states.by_slot[slot])
