"""Tree attention for the sampler, whose keys and values outlive a forward pass."""

from collections.abc import Hashable

import torch

from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.plan import AttentionPlan


class KVStore:
    """The memory of the KV cache: named tensors that have one row for each slot."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self.capacity = 0  # slots
        # This number changes whenever the tensors move.
        self.allocation = 0

    def reserve(self, capacity: int) -> None:
        """Provide this many slots. Each tensor grows when it is next written to."""
        if capacity > self.capacity:
            self.capacity = capacity
            self.allocation += 1

    def write(self, name: Hashable, slots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Put rows [tokens, ...] into their slots, and return the whole tensor [capacity, ...]."""
        return self.provide(name, like=rows).index_copy_(0, slots, rows)

    def provide(self, name: Hashable, like: torch.Tensor) -> torch.Tensor:
        """Return the tensor [capacity, ...] of that name, whose rows are `like` these."""
        tensor = self._tensors.get(name)
        if tensor is None or len(tensor) < self.capacity:
            larger = like.new_empty(self.capacity, *like.shape[1:])
            if tensor is not None:
                larger[: len(tensor)] = tensor
            tensor = larger
            self._tensors[name] = tensor
        return tensor

    def read(self, name: Hashable) -> torch.Tensor:
        """Return the tensor [capacity, ...] of that name."""
        return self._tensors[name]

    def clear(self) -> None:
        """Give the memory back."""
        self._tensors = {}
        self.capacity = 0
        self.allocation += 1


class CachedAttention:
    """The `TreeAttention` of one pass of the sampler. It stores each layer's keys, then attends."""

    def __init__(
        self,
        plan: AttentionPlan,
        store: KVStore,
        slots: torch.Tensor,  # [tokens]: where the pass's keys belong
        decode_buffer: DecodeKVBuffer | None,
    ) -> None:
        self._plan = plan
        self._store = store
        self._slots = slots
        self._decode_buffer = decode_buffer
        # Layers are told apart by the order of their calls, since one module may attend twice.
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
        layer = self._calls
        self._calls += 1
        all_keys = self._store.write(("keys", layer), self._slots, keys)
        all_values = self._store.write(("values", layer), self._slots, values)

        if self._decode_buffer is not None and not softcap and sinks is None:
            output = self._decode_buffer.attend(layer, queries, all_keys, all_values, scale, window)
            if output is not None:
                return output
        return self._plan.attend(queries, all_keys, all_values, scale, window, softcap, sinks)
