"""The KV cache: a trie with one slot for each distinct token, so that any common prefix is computed once."""

import numpy as np
import torch

ROOT = -1
FIRST_CAPACITY = 4096  # tokens


class TreeCache:
    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._users = np.zeros(0, np.int32)  # by slot: the paths through it; unused slots stay findable for a while
        self._free: list[int] = []
        self._layers: list[list[torch.Tensor]] = []  # keys and values [capacity, heads, dim]
        self._writes = torch.empty(0)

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
        self._users[path] -= 1

    def _allocate(self) -> int:
        if not self._free:
            unused = np.flatnonzero(self._users == 0)
            if len(unused) > len(self._users) // 4:
                # A slot's descendants have no more users than it has, so whole subtrees go.
                self._children = {key: slot for key, slot in self._children.items() if self._users[slot]}
                self._free = unused[::-1].tolist()
            else:
                old, more = len(self._users), max(FIRST_CAPACITY, len(self._users) // 2)
                self._users = np.concatenate([self._users, np.zeros(more, np.int32)])
                self._free = list(reversed(range(old, old + more)))
        return self._free.pop()

    def write_to(self, slots: torch.Tensor) -> None:
        """Say where the next forward pass's tokens belong."""
        self._writes = slots

    def exchange(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if layer == len(self._layers):
            self._layers.append([keys[:0], values[:0]])
        stored = self._layers[layer]
        for index, new in enumerate((keys, values)):
            if len(old := stored[index]) < len(self._users):
                stored[index] = old.new_empty(len(self._users), *old.shape[1:])
                stored[index][: len(old)] = old
            stored[index].index_copy_(0, self._writes, new)
        return stored[0], stored[1]
