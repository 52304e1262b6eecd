"""The cache and the runner for models that fail the parity check.

Such a model runs with its own attention and its own cache. Generations of equal length run
together as a decode group. Nothing is padded, since not every model ignores padding.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from treadle.lm.engine.engine import LEAST_BUDGET, SHRINKING
from treadle.lm.engine.requests import Generation
from treadle.lm.engine.runner import BaseRunner
from treadle.lm.model.compute_paths import ComputePaths
from treadle.lm.model.loading import Model
from treadle.lm.model.routing import Experts, identities
from treadle.lm.model.vision import ImageEncoder, inject_image_features


@dataclass
class DecodeGroup:
    """Generations of equal length, and the model's own cache for them."""

    # Each member's row of the cache. Members with the same tokens share a row for one pass.
    rows: dict[Generation, int] = field(default_factory=dict)
    # The model's caches, under the names that its forward takes them by.
    caches: dict[str, transformers.Cache] = field(default_factory=dict)

    def record_routes(self, routes: np.ndarray) -> None:
        """Give the members the routes [rows, tokens, layers, experts per token] of a pass."""
        for generation, row in self.rows.items():
            unrecorded = _length(generation) - len(generation.routes)
            generation.add_routes(routes[row, -unrecorded:])


class DecodeBatch(NamedTuple):
    """One forward pass for one group."""

    tokens: list[list[int]]  # [rows, new tokens]
    logit_rows: list[int]  # for each member
    cache_rows: list[int]  # the row of the group's caches that each row continues, if it has any
    recorded_routes: list[np.ndarray]  # for each row, if the group has no caches yet
    images: list[str]
    group: DecodeGroup  # where the pass leaves its keys and routes


class StockCache:
    """The `KVCache` for a `StockRunner`."""

    def __init__(self, budget: int) -> None:
        self._budget = budget  # tokens
        self._groups: list[DecodeGroup] = []

    def can_allocate(self, generations: Sequence[Generation], ahead: int) -> bool:
        """Return whether these fit with `ahead` more tokens each. Each holds its whole prompt."""
        needed = 0
        for generation in generations:
            needed += _length(generation) + min(ahead, generation.tokens_left)
        return needed <= self._budget

    def extend(
        self, generations: Sequence[Generation]
    ) -> tuple[list[Generation], list[DecodeBatch]]:
        """Return all generations, group by group, and one batch for each group."""
        # A model that returns no cache has to read all tokens again in every pass.
        self._groups = [group for group in self._groups if group.caches]
        cached = set(self._members())
        newcomers_by_length = defaultdict(list)
        for generation in generations:
            if generation not in cached:
                newcomers_by_length[_length(generation)].append(generation)

        batches = [self._continue_group(group) for group in self._groups]
        for newcomers in newcomers_by_length.values():
            batches.append(self._start_group(newcomers))
        return self._members(), batches

    def fork(self, parent: Generation, child: Generation) -> None:
        """Put the child on its parent's row. A longer child has to start a group of its own."""
        if _length(child) != _length(parent):
            return
        for group in self._groups:
            if parent in group.rows:
                group.rows[child] = group.rows[parent]

    def free(self, generation: Generation) -> None:
        """Take a generation out of its group. The next pass drops its row."""
        for group in self._groups:
            group.rows.pop(generation, None)
        self._groups = [group for group in self._groups if group.rows]

    def shrink(self) -> bool:
        """Forget every token after a pass has failed, and do with less memory if that can be."""
        self._budget = int(SHRINKING * self._budget)
        self.clear()
        return self._budget >= LEAST_BUDGET

    def clear(self) -> None:
        """Forget every token, and give the memory back."""
        self._groups = []

    def _members(self) -> list[Generation]:
        return list(chain.from_iterable(group.rows for group in self._groups))

    def _start_group(self, generations: list[Generation]) -> DecodeBatch:
        """Read all tokens of these generations. Equal ones are read once."""
        group = DecodeGroup()
        self._groups.append(group)
        parents: dict[tuple[int, ...], Generation] = {}
        for generation in generations:
            key = tuple(identities(_all_tokens(generation), generation.routes))
            if key in parents:
                self.fork(parents[key], generation)
            else:
                group.rows[generation] = len(parents)
                parents[key] = generation
        return DecodeBatch(
            tokens=[_all_tokens(parent) for parent in parents.values()],
            logit_rows=list(group.rows.values()),
            cache_rows=[],
            recorded_routes=[parent.routes for parent in parents.values()],
            images=list(chain.from_iterable(parent.request.images for parent in parents.values())),
            group=group,
        )

    def _continue_group(self, group: DecodeGroup) -> DecodeBatch:
        """Read each member's last token, in a row of its own."""
        cache_rows = list(group.rows.values())
        group.rows = {generation: row for row, generation in enumerate(group.rows)}
        return DecodeBatch(
            tokens=[generation.tokens[-1:] for generation in group.rows],
            logit_rows=list(group.rows.values()),
            cache_rows=cache_rows,
            recorded_routes=[],
            images=[],
            group=group,
        )


class StockRunner(BaseRunner):
    """The `ModelRunner` for a `StockCache`. It runs the model once for each group."""

    def __init__(
        self,
        model: Model,
        paths: ComputePaths,
        experts: Experts | None,
        image_encoder: ImageEncoder | None,
    ) -> None:
        super().__init__(model, paths, experts, image_encoder)
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            self._options["logits_to_keep"] = 1

    def run(self, batch: list[DecodeBatch]) -> torch.Tensor:
        """Return the logits [generations, vocabulary] of all groups' members."""
        self.wake()
        return torch.cat([self._run_group(group_batch) for group_batch in batch])

    def _run_group(self, batch: DecodeBatch) -> torch.Tensor:
        group = batch.group
        for cache in group.caches.values():
            cache.reorder_cache(torch.tensor(batch.cache_rows, device=self.device))
        if self.routing:
            length = len(batch.tokens[0])
            self.routing.replay([(routes, length) for routes in batch.recorded_routes], self.device)

        input_ids = torch.tensor(batch.tokens, device=self.device)
        tokens = list(chain.from_iterable(batch.tokens))
        with inject_image_features(self.image_encoder, self.model, tokens, batch.images, {}):
            output = self.model(input_ids=input_ids, **group.caches, **self._options)

        group.caches = {
            name: value for name, value in output.items() if isinstance(value, transformers.Cache)
        }
        if self.routing:
            routes = self.routing.taken().unflatten(0, (len(batch.tokens), -1))
            group.record_routes(routes.cpu().numpy())
        return output.logits[batch.logit_rows, -1]


def _all_tokens(generation: Generation) -> list[int]:
    return generation.request.context + generation.tokens


def _length(generation: Generation) -> int:
    return len(generation.request.context) + len(generation.tokens)
