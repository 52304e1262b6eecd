"""Runs the model on a GPU: decoding reads the trie in place, and is replayed from CUDA graphs.

A graph depends on the number of rows, and not on their lengths or on where the cache is. So it
outlives a sleep, and also a new version whose weights are where the last one's were.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.lm.engine.graphs import GraphCache, Outputs
from treadle.lm.engine.requests import Request
from treadle.lm.engine.runner import TreeBatch, TreeRunner
from treadle.lm.model.attention.paged import PagedAttention, PagedCache, PromptRows, SlotTable
from treadle.lm.model.attention.plan import AttentionPlan, TreeAttention, model_inputs
from treadle.lm.model.attention.spans import DecodingRows, TokenSpan, round_up
from treadle.lm.model.experts import use_grouped_kernel
from treadle.lm.model.head import logits_at
from treadle.lm.model.recurrent.layout import EMPTY_STATE, SCRATCH_STATE
from treadle.lm.model.recurrent.recurrence import StateStore
from treadle.lm.model.recurrent.step import StepRecurrence
from treadle.runtime.system.machine import to_device

MIN_GRAPH_ROWS = 16


class _DecodingInputs(NamedTuple):
    """The fields of the one tensor [fields, rows] that a decoding pass reads."""

    tokens: Any
    positions: Any
    slots: Any
    table_rows: Any
    lengths: Any
    source_states: Any
    target_states: Any


# A row of padding reads no key, and writes to no slot.
PADDING = _DecodingInputs(
    tokens=0,
    positions=0,
    slots=-1,
    table_rows=0,
    lengths=0,
    source_states=EMPTY_STATE,
    target_states=SCRATCH_STATE,
)


class GpuRunner(TreeRunner):
    """The `ModelRunner` for a `TreeCache`, where Triton's kernels run."""

    def __init__(self, *arguments: Any, max_running: int) -> None:
        """It takes the arguments of a `TreeRunner`, and the most generations in a pass."""
        super().__init__(*arguments)
        paths = self._paths
        self._cache = PagedCache(self._store, paths.attention_kinds, self.device, paths.dtype)
        self._table = SlotTable(max_running, self.device)
        self._graphs = GraphCache(self.device)
        self._addresses_in_graphs: tuple[object, ...] = ()
        self._notices: list[str] = []
        why_not = use_grouped_kernel(self.model, self.device, paths.dtype)
        if why_not:
            self._notices.append(f"This model's experts decode slowly, because {why_not}.")

    def decode(
        self,
        tokens: torch.Tensor,  # [rows], on the device, where they need not have been computed yet
        paths: Sequence[np.ndarray],  # of slots, each ending with its token's
        requests: Sequence[Request],
        recurrence: StepRecurrence | None = None,
    ) -> torch.Tensor:
        """Read a token in each row. Return logits [rows, vocabulary], valid until the next pass."""
        count = len(paths)
        slots = [int(path[-1]) for path in paths]
        lengths = np.array([len(path) for path in paths])
        self._cache.allocate()

        array = np.tile(np.array(PADDING)[:, None], _graph_rows(count))
        fields = _DecodingInputs(*array[:, :count])
        fields.positions[:] = self._positions([TokenSpan(path, 1) for path in paths], requests)[0]
        fields.slots[:] = slots
        fields.table_rows[:] = self._table.write(paths, set(slots))
        fields.lengths[:] = lengths
        inputs = to_device(array, self.device)
        device_fields = _DecodingInputs(*inputs[:, :count])
        device_fields.tokens.copy_(tokens)
        states = None
        if recurrence is not None:
            device_fields.source_states.copy_(recurrence.sources)
            device_fields.target_states.copy_(recurrence.targets)
            states = recurrence.store

        self._drop_stale_graphs(states)
        if self.routing:
            self.routing.replay([], self.device)
        logits, *routes = self._graphs.run(partial(self._forward_decoding, states), inputs)
        if routes:
            self._store.write("routes", device_fields.slots, routes[0][:count])
        return logits[:count]

    def sleep(self) -> None:
        """Free whatever the next pass can rebuild. Only a hybrid's graphs go, with its states."""
        if self._paths.state_tokens:
            self._graphs.clear()
            self._addresses_in_graphs = ()
        super().sleep()

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""
        notices = self._notices + self._graphs.take_notices()
        self._notices = []
        return notices

    def _logits(self, batch: TreeBatch, rows: np.ndarray) -> torch.Tensor:
        recurrence = batch.recurrence
        if not (batch.only_decodes and isinstance(recurrence, StepRecurrence | None)):
            return self._run_eagerly(batch, rows)
        tokens = to_device(np.array(batch.tokens), self.device)
        paths = [span.path for span in batch.spans]
        logits = self.decode(tokens, paths, batch.requests, recurrence)
        if len(rows) == len(logits):
            return logits
        return logits.index_select(0, to_device(rows, self.device))

    def _attention(
        self, batch: TreeBatch, plan: AttentionPlan, slots: torch.Tensor
    ) -> TreeAttention:
        """Let the kernel serve the decoding rows of a pass that has prompts too."""
        self._cache.allocate()
        paths = [span.path for span in batch.spans if span.new == 1]
        new_slots = {slot for path, new in batch.spans for slot in path[-new:].tolist()}
        table_rows = self._table.write(paths, new_slots)
        lengths = np.array([len(path) for path in paths], np.int64)
        decoding = DecodingRows(
            self._table.table, *to_device(np.stack([table_rows, lengths]), self.device)
        )
        prompt_spans = [span for span in batch.spans if span.new > 1]
        if not prompt_spans:
            return PagedAttention(self._cache, slots, decoding)

        counts = np.array([span.new for span in batch.spans])
        is_prompt = np.repeat(counts > 1, counts)
        prompt_tokens = np.array(batch.tokens)[is_prompt].tolist()
        prompts = PromptRows(
            AttentionPlan(prompt_tokens, prompt_spans, self.device, use_flash=plan.uses_flash),
            rows=to_device(np.flatnonzero(is_prompt), self.device),
            other_rows=to_device(np.flatnonzero(~is_prompt), self.device),
        )
        return PagedAttention(self._cache, slots, decoding, prompts)

    def _drop_stale_graphs(self, states: StateStore | None) -> None:
        addresses: tuple[object, ...] = (self._weights.allocation, self._table.table.shape)
        if states is not None:
            addresses += (weakref.ref(states), states.capacity)
        if addresses != self._addresses_in_graphs:
            self._graphs.clear()
            self._addresses_in_graphs = addresses

    def _forward_decoding(self, states: StateStore | None, inputs: torch.Tensor) -> Outputs:
        """Return every row's logits, and any routes. A graph holds all that this launches."""
        fields = _DecodingInputs(*inputs)
        rows = DecodingRows(self._table.table, fields.table_rows, fields.lengths)

        def recurrence() -> StepRecurrence:
            assert states is not None
            return StepRecurrence(states, fields.source_states, fields.target_states)

        attention = PagedAttention(self._cache, fields.slots, rows)
        arguments = model_inputs(fields.tokens, fields.positions[None], attention, recurrence)
        logits = logits_at(self.model, arguments, torch.arange(inputs.shape[1], device=self.device))
        if self.routing:
            return logits, self.routing.taken()
        return (logits,)


def _graph_rows(rows: int) -> int:
    """Round up to a power of two, so that few shapes need a graph."""
    return round_up(max(MIN_GRAPH_ROWS, rows), steps=1)
