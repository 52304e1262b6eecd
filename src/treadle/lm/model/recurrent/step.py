"""Computes the recurrent layers of a decoding pass, where each row is one token after a state."""

import torch
from torch import nn

from treadle.lm.model.recurrent.recurrence import StateStore
from treadle.lm.model.recurrent.scan import ScanInputs


class StepRecurrence:
    """A `Recurrence` whose shapes follow from the number of rows, so a CUDA graph can hold it."""

    def __init__(self, store: StateStore, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Each row reads one of the `sources` [rows], and leaves its state in one of `targets`."""
        self.store = store
        self.sources = sources
        self.targets = targets

    def convolve(self, conv: nn.Conv1d, x: torch.Tensor) -> torch.Tensor:
        """Apply a causal convolution with one filter for each channel to x [rows, channels]."""
        filters = conv.weight.squeeze(1).T.float()  # [width, channels]
        states = self.store.provide(conv, (len(filters) - 1, x.shape[1]), like=x)
        windows = torch.cat([states.index_select(0, self.sources), x[:, None]], dim=1)
        states.index_copy_(0, self.targets, windows[:, 1:])
        total = (windows * filters).sum(1)
        if conv.bias is not None:
            total += conv.bias
        return total.to(x.dtype)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> torch.Tensor:
        """Return a layer's linear attention, [rows, heads, value dim], by the formula in `scan`."""
        shape = (*inputs.keys.shape[1:], inputs.values.shape[2])
        store = self.store.provide(layer, shape, like=inputs.log_decays.float())
        # All vectors become matrices of one row: [rows, heads, 1, dim].
        queries = inputs.queries.float()[:, :, None]
        keys = inputs.keys.float()[:, :, None]
        updates = inputs.values.float()[:, :, None]

        states = store.index_select(0, self.sources)  # [rows, heads, key dim, value dim]
        states *= inputs.log_decays.float().exp()[..., None, None]
        if inputs.strengths is not None:
            updates = inputs.strengths[..., None, None] * (updates - keys @ states)
        states.addcmul_(keys.mT, updates)
        store.index_copy_(0, self.targets, states)
        return (queries @ states).squeeze(2).to(inputs.values.dtype)
