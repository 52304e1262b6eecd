"""Runs a model over a set of calls, a pack at a time, with each rank taking its share."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from treadle.errors import RunFailed
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import ByToken, Pack, by_call, pack_for_ranks
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.trajectory import Call


@dataclass
class MicrobatchRunner:
    ranks: ShardingRanks
    pack_tokens: int
    activation_tokens: int  # a larger pack recomputes its activations in the backward pass
    branches: bool = True  # every model that sees the packs can take them as trees
    packed: int = 0  # tokens so far

    def run(
        self,
        scorer: LogprobModel,
        calls: Collection[Call],
        work: Callable[[Pack], torch.Tensor],
        *,
        learn: bool = False,
    ) -> ByToken:
        """`work` gives float32 [targets, columns] for a pack. Every rank gets all of it, in one wait for the device."""
        if not calls:
            return {}
        packs, results = (
            pack_for_ranks(calls, self.pack_tokens, self.ranks.size, branching=self.branches),
            {},
        )
        for index in range(self.ranks.rank, len(packs), self.ranks.size):
            size = len(packs[index].tokens)
            within_memory = scorer.recomputing() if size > self.activation_tokens else nullcontext()
            try:
                with torch.set_grad_enabled(learn), within_memory:
                    results[index] = like = work(packs[index]).detach()
            except torch.OutOfMemoryError:
                raise RunFailed(
                    f"Out of memory while learning from {size} tokens at once. "
                    "Lower pack_tokens or max_tokens, or train an adapter with --lora-rank."
                ) from None
        self.packed += sum(len(pack.tokens) for pack in packs)
        parts = [
            results.get(index, like.new_zeros(len(pack.rows), like.shape[1]))
            for index, pack in enumerate(packs)
        ]
        whole = np.array(self.ranks.add_up(torch.cat(parts)).tolist(), np.float32)
        found = by_call(whole, [call for pack in packs for call in pack.calls])
        return {call: found[call] for call in calls}
