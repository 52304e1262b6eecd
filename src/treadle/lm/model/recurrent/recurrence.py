"""Computes the recurrent layers of one forward pass over a tree."""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.recurrent.layout import (
    EMPTY_STATE,
    SCRATCH_STATE,
    ScanLayout,
    WindowLayout,
    lay_out_scan,
    lay_out_windows,
    stored,
)
from treadle.lm.model.recurrent.scan import ScanInputs, scan_level


class StateStore:
    """The memory of the states that outlive a pass: named tensors with a row for each state."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self.capacity = SCRATCH_STATE + 1  # states. Each tensor grows when it is next used

    @property
    def bytes_per_state(self) -> int:
        """Return the size of one state, over all layers that have run."""
        return sum(tensor[EMPTY_STATE].nbytes for tensor in self._tensors.values())

    def provide(self, name: Hashable, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        """Return the tensor [capacity, *shape] of that name."""
        tensor = self._tensors.get(name)
        if tensor is None or len(tensor) < self.capacity:
            larger = like.new_zeros(self.capacity, *shape)
            if tensor is not None:
                larger[: len(tensor)] = tensor
            tensor = larger
            self._tensors[name] = tensor
        return tensor


class Recurrence(Protocol):
    """Knows which token of a pass follows which. Every recurrent layer uses the same."""

    def convolve(self, conv: nn.Conv1d, x: torch.Tensor) -> torch.Tensor:
        """Apply a causal convolution with one filter for each channel to x [tokens, channels]."""

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> torch.Tensor:
        """Return a layer's linear attention: [tokens, heads, value dim]."""


class TreeRecurrence:
    """The `Recurrence` for any tree, whose roots may go on from stored states."""

    def __init__(
        self,
        parents: Sequence[int],  # of each row, as `layout` describes them
        kept: dict[int, int],  # for some rows, the state that is to hold theirs
        store: StateStore,
        device: torch.device,
    ) -> None:
        self._parents = parents
        self._kept = kept
        self._store = store
        self._device = device
        self._window_layouts: dict[int, WindowLayout] = {}

    @classmethod
    def of_whole_tree(
        cls,
        spans: Sequence[tuple[np.ndarray, int]],  # each a path, and its number of new tokens
        device: torch.device,
        store: StateStore | None = None,
    ) -> "TreeRecurrence":
        """Return it for a pass whose spans point into its own row, and which keeps no state."""
        parents = []
        for path, new in spans:
            parents += [stored(EMPTY_STATE), *path[-new - 1 : -1].tolist()][-new:]
        return cls(parents, {}, store or StateStore(), device)

    def convolve(self, conv: nn.Conv1d, x: torch.Tensor) -> torch.Tensor:
        """Apply a causal convolution with one filter for each channel to x [tokens, channels]."""
        filters = conv.weight.squeeze(1).T.float()  # [width, channels]
        width, channels = filters.shape
        if width not in self._window_layouts:
            layout = lay_out_windows(self._parents, self._kept, width, self._device)
            self._window_layouts[width] = layout
        layout = self._window_layouts[width]

        states = self._store.provide(conv, (width - 1, channels), like=x)
        inputs = torch.cat([x, states.index_select(0, layout.states).flatten(0, 1)])
        if self._kept:
            states.index_copy_(0, layout.kept_states, inputs[layout.kept_windows])

        def weighted_sum(inputs: torch.Tensor) -> torch.Tensor:
            # In float32, an input's gradients from all its descendants add up exactly enough.
            inputs = inputs.float()
            total = inputs.new_zeros(channels) if conv.bias is None else conv.bias.float()
            for window, weights in zip(layout.windows, filters, strict=True):
                total = torch.addcmul(total, inputs.index_select(0, window), weights)
            return total.to(x.dtype)

        if torch.is_grad_enabled():
            return checkpoint(weighted_sum, inputs, use_reentrant=False)
        return weighted_sum(inputs)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> torch.Tensor:
        """Return a layer's linear attention, [tokens, heads, value dim]. See `scan`."""
        layout = self._scan_layout
        shape = (*inputs.keys.shape[1:], inputs.values.shape[2])
        store = self._store.provide(layer, shape, like=inputs.log_decays.float())
        run_level = scan_level
        if torch.is_grad_enabled():
            # A level's intermediate results are several times the size of its inputs.
            run_level = partial(checkpoint, scan_level, use_reentrant=False)

        # All levels' tokens are gathered at once, so that their gradients are scattered once.
        rows = torch.cat([level.rows.flatten() for level in layout.levels])
        sizes = [level.rows.numel() for level in layout.levels]
        parts = [x.index_select(0, rows).split(sizes) for x in inputs if x is not None]

        outputs = []
        kept = []
        states = store
        for level, *level_inputs in zip(layout.levels, *parts, strict=True):
            entry_states = (store if level.reads_store else states).index_select(0, level.entries)
            output, states = run_level(level, ScanInputs(*level_inputs), entry_states)
            outputs.append(output)
            if len(level.kept_states):
                kept.append((level.kept_states, states[: len(level.kept_states)]))
        # A new state may take the place of one that this pass reads, so these come last.
        for places, new_states in kept:
            store.index_copy_(0, places, new_states)
        return torch.cat(outputs).index_select(0, layout.places)

    @cached_property
    def _scan_layout(self) -> ScanLayout:
        return lay_out_scan(self._parents, self._kept, self._device)
