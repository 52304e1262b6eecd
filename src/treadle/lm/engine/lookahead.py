"""An engine that keeps a GPU busy while the host does its bookkeeping.

An ordinary step waits for its tokens, appends them, and only then lays out the next pass. Here the
next pass is launched first, on tokens that are still on the device and on slots that are set aside
for them. The next step then usually finds its logits computed. If a new request has come, it runs
the pass again, which writes the same keys to the same slots.
"""

from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.gpu_runner import GpuRunner
from treadle.lm.engine.requests import Generation
from treadle.lm.engine.runner import TreeBatch
from treadle.lm.engine.sampling import (
    SampledToken,
    draw_next_tokens,
    read_samples,
    sample_next_tokens,
)
from treadle.lm.engine.tree_cache import TreeCache
from treadle.lm.engine.trie import ROOT
from treadle.runtime.system.machine import start_copy_to_host, to_device


class _EarlyPass(NamedTuple):
    """A decoding pass that was launched before its step."""

    logits: torch.Tensor  # [rows, vocabulary]
    rows: dict[tuple[int, int], int]  # by the token that each read, and the slot before it


class LookaheadEngine(LocalEngine[TreeBatch]):
    """A `LocalEngine` that runs one pass ahead. A hybrid cannot, since it overwrites its states."""

    runner: GpuRunner
    cache: TreeCache
    _early_pass: _EarlyPass | None = None

    def flush(self) -> None:
        """Empty the KV cache."""
        self._early_pass = None
        super().flush()

    def sleep(self) -> None:
        """Make room for a learner on the same device: free what the next step can rebuild."""
        self._early_pass = None
        super().sleep()

    def _next_tokens(self, due: list[Generation], batch: TreeBatch) -> list[SampledToken]:
        logits = self._take_early_logits(batch)
        if logits is None:
            logits = self.runner.run(batch)
        if not _may_run_ahead(due, batch):
            return sample_next_tokens(due, logits)

        drawn = draw_next_tokens(due, logits)
        wait_for_drawn = start_copy_to_host(drawn)
        paths = self.cache.set_next_slots_aside(due)
        requests = [generation.request for generation in due]
        next_logits = self.runner.decode(drawn[0].long(), paths, requests)

        samplings = [request.sampling for request in requests]
        samples = read_samples(wait_for_drawn(), samplings, vocabulary=logits.shape[1])
        inputs = [(int(path[-2]), each.token) for path, each in zip(paths, samples, strict=True)]
        self._early_pass = _EarlyPass(next_logits, {key: row for row, key in enumerate(inputs)})
        return samples

    def _take_early_logits(self, batch: TreeBatch) -> torch.Tensor | None:
        """Return the batch's logits, if the early pass read all of its tokens."""
        early = self._early_pass
        self._early_pass = None
        if early is None or not batch.only_decodes:
            return None
        # A token that the trie had already keeps its old slot, so rows go by the slot before.
        new_slots = {int(span.path[-1]) for span in batch.spans}
        parents = [int(path[-2]) if len(path) > 1 else ROOT for path, _ in batch.spans]
        if not new_slots.isdisjoint(parents):
            return None
        rows = [early.rows.get(key) for key in zip(parents, batch.tokens, strict=True)]
        if None in rows:
            return None
        due_rows = np.array(rows)[batch.logit_rows]
        if np.array_equal(due_rows, np.arange(len(early.logits))):
            return early.logits
        return early.logits.index_select(0, to_device(due_rows, early.logits.device))


def _may_run_ahead(due: list[Generation], batch: TreeBatch) -> bool:
    """Generations that share a row may part at the next token, and a constraint may overrule it."""
    if not batch.only_decodes or len(due) != len(batch.spans):
        return False
    if any(generation.request.constraint for generation in due):
        return False
    # A ranking needs the logits of its own step.
    if any(generation.request.top_logprobs is not None for generation in due):
        return False
    return any(generation.tokens_left > 1 for generation in due)
