"""The KV cache: a trie with one slot for each distinct token, so that any common prefix is computed once."""

from collections.abc import Hashable

import numpy as np
import torch

ROOT = -1
FIRST_CAPACITY = 4096  # tokens


class TreeCache:
    """It grows up to `budget` slots, and past that only when every slot is in use."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._users = np.zeros(
            0, np.int32
        )  # by slot: the paths through it; unused slots stay findable until evicted
        self._released = np.zeros(0, np.int64)  # by slot: when a path last left it
        self._clock = 0
        self._free: list[int] = []
        self._stores: dict[Hashable, torch.Tensor] = {}  # [capacity, ...]
        self.writes = torch.empty(0)  # the slots of the next forward pass's tokens

    @property
    def capacity(self) -> int:
        return len(self._users)

    def extend(self, path: np.ndarray, tokens: list[int], limit: int) -> tuple[np.ndarray, int]:
        """Follow tokens from the end of a path, adding at most `limit` slots. Return the path and how many are new."""
        slot, slots, new = int(path[-1]) if len(path) else ROOT, [], 0
        for token in tokens:
            child = self._children.get((slot, token))
            if child is None:
                if new == limit:
                    break
                child = self._allocate()
                self._children[slot, token] = child
                new += 1
            self._users[child] += 1
            slots.append(slot := child)
        return np.concatenate([path, np.array(slots, np.int64)]), new

    def release(self, path: np.ndarray) -> None:
        self._clock += 1
        self._users[path] -= 1
        self._released[path] = self._clock

    def _allocate(self) -> int:
        if not self._free:
            unused = np.flatnonzero(self._users == 0)
            if len(unused) > (self.capacity // 2 if self.capacity < self._budget else 0):
                self._evict(unused)
            else:
                self._grow()
        return self._free.pop()

    def _evict(self, unused: np.ndarray) -> None:
        """The older half. A slot's descendants are unused too, and were left no later, so whole subtrees go."""
        self._free = unused[self._released[unused] <= np.median(self._released[unused])][
            ::-1
        ].tolist()
        gone = set(self._free)
        self._children = {key: slot for key, slot in self._children.items() if slot not in gone}

    def _grow(self) -> None:
        old, more = self.capacity, max(FIRST_CAPACITY, self.capacity // 2)
        more = min(more, self._budget - old) if old < self._budget else FIRST_CAPACITY
        self._users, self._released = (
            np.pad(self._users, (0, more)),
            np.pad(self._released, (0, more)),
        )
        self._free = list(reversed(range(old, old + more)))

    def keep(self, name: Hashable, new: torch.Tensor) -> torch.Tensor:
        """Store a row for each of this pass's tokens. Return all that stands under the name, by slot."""
        old = self._stores.get(name)
        if old is None or len(old) < self.capacity:
            self._stores[name] = new.new_empty(self.capacity, *new.shape[1:])
            if old is not None:
                self._stores[name][: len(old)] = old
        return self._stores[name].index_copy_(0, self.writes, new)

    def kept(self, name: Hashable) -> torch.Tensor:
        return self._stores[name]

    def exchange(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keep(("keys", layer), keys), self.keep(("values", layer), values)
