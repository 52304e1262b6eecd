"""A trie that gives each distinct token one slot, so that a sequence is a path of slots."""

import numpy as np

ROOT = -1  # in place of a slot
FIRST_CAPACITY = 4096  # slots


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
        self._set_aside: dict[int, int] = {}  # for the next new child of a slot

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
                child = self._allocate_child(slot)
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

    def set_aside(self, parents: list[int]) -> list[int]:
        """Return the slot that each parent's next new child will get. Earlier offers lapse."""
        lapsed = list(self._set_aside.values())
        self._references[lapsed] = 0
        self._free += lapsed
        self._set_aside = {}
        for parent in parents:
            slot = self._allocate()
            # This keeps it from being evicted.
            self._references[slot] = 1
            self._set_aside[parent] = slot
        return list(self._set_aside.values())

    def _allocate_child(self, parent: int) -> int:
        if parent not in self._set_aside:
            return self._allocate()
        slot = self._set_aside.pop(parent)
        self._references[slot] = 0
        return slot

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
