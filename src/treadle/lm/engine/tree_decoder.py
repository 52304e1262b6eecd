"""Decodes all running generations as one tree: one forward pass for new prompts and next tokens alike."""

from dataclasses import dataclass, field

import numpy as np
import torch

from treadle.lm.engine.cache import TreeCache
from treadle.lm.engine.graphs import Graphs
from treadle.lm.engine.requests import Generation
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.plan import AttentionPlan, use_tree_attention
from treadle.lm.model.attention.spans import TokenSpan, round_up
from treadle.lm.model.head import logits_at
from treadle.lm.model.loading import Model
from treadle.lm.model.routing import Routing, identities
from treadle.lm.model.vision import Features, ImageEncoder, inject_image_features
from treadle.runtime.machine import to_device

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one pass; longer prompts take several
NO_GRAPHS = "This model waits for the GPU within its forward pass, so it decodes without CUDA graphs, more slowly."
NO_PATH = np.empty(0, np.int64)


@dataclass
class _Pass:
    tokens: list[int] = field(default_factory=list)
    spans: list[TokenSpan] = field(default_factory=list)
    routes: list[tuple[np.ndarray, int]] = field(
        default_factory=list
    )  # on record, and tokens, for each span
    due: dict[Generation, int] = field(
        default_factory=dict
    )  # the row whose logits give its next token


class TreeDecoder:
    def __init__(
        self,
        model: Model,
        cache_tokens: int,
        routing: Routing | None,
        image_encoder: ImageEncoder | None,
    ) -> None:
        self._image_encoder, self._features = image_encoder, Features()
        self._model, self._device, self._cache_tokens, self._routing = (
            model,
            model.device,
            cache_tokens,
            routing,
        )
        use_tree_attention(model)
        self._cache, self._graphs = TreeCache(cache_tokens), Graphs(model.device)
        self._paths: dict[
            Generation, np.ndarray
        ] = {}  # the cache slots of the tokens that the model has seen
        self._is_all_flash = False  # only then do the shapes of passes repeat
        self._last_rows: dict[Generation, int] = {}
        self._steady: DecodeKVBuffer | None = None

    def reset(self) -> None:
        for generation in list(self._paths):
            self.release(generation)
        self._cache, self._features = TreeCache(self._cache_tokens), {}
        self._graphs.clear()

    def release(self, generation: Generation) -> None:
        self._last_rows.pop(generation, None)
        self._steady = self._steady if self._last_rows else None
        self._cache.release(path := self._paths.pop(generation, NO_PATH))
        if (
            self._routing
            and generation.tokens
            and len(unrecorded := path[len(generation.routes) :])
        ):
            generation.record(
                self._cache.kept("routes")[to_device(unrecorded, self._device)].cpu().numpy()
            )

    def advance(self, running: list[Generation]) -> tuple[list[Generation], torch.Tensor]:
        capacity, work = self._cache.capacity, self._gather(running)
        if self._cache.capacity != capacity:
            self._graphs.clear()
        rows = np.array(list(work.due.values()), np.int64)
        if self._routing:
            self._routing.replay(work.routes, self._device)
        only_decodes = (
            all(new == 1 and not len(recorded) for recorded, new in work.routes)
            and min(work.tokens) >= 0
        )
        if self._is_all_flash and self._graphs.are_possible and only_decodes:
            logits = self._replay(work.tokens, work.spans)
            running[0].notices += [] if self._graphs.are_possible else [NO_GRAPHS]
        else:
            distinct, rows = np.unique(rows, return_inverse=True)
            plan = self._plan(work.tokens, work.spans)
            plan.steady = self._steady_for(
                work, only_decodes=only_decodes and self._device.type == "cpu"
            )
            images = (image for generation in running for image in generation.request.images)
            with inject_image_features(
                self._image_encoder, self._model, work.tokens, images, self._features
            ):
                logits = self._forward(plan, to_device(distinct, self._device))
            self._is_all_flash = plan.is_all_flash
        is_in_order = np.array_equal(rows, np.arange(len(logits)))
        return list(work.due), logits if is_in_order else logits.index_select(
            0, to_device(rows, self._device)
        )

    def _gather(self, running: list[Generation]) -> _Pass:
        work, budget = _Pass(), PREFILL_TOKENS[self._device.type] + len(running)
        row_of: dict[int, int] = {}  # by slot
        for generation in running:
            if (row := len(work.tokens)) >= budget:
                break
            path, context = self._paths.get(generation, NO_PATH), generation.request.context
            unseen = context[len(path) :] + generation.tokens[max(0, len(path) - len(context)) :]
            longer, new = self._cache.extend(
                path, identities(unseen, generation.routes[len(path) :]), budget - row
            )
            self._paths[generation], followed = longer, len(longer) - len(path)
            if followed == len(unseen) and longer[-1] not in row_of:
                new = max(new, 1)  # the cache has the last token's keys, but not its logits
            if new:
                row_of.update(zip(longer[-new:].tolist(), range(row, row + new), strict=True))
                work.spans.append(TokenSpan(longer, new))
                work.routes.append((generation.routes[len(longer) - new :], new))
                work.tokens += unseen[followed - new : followed]
            if followed == len(unseen):
                work.due[generation] = row_of[
                    longer[-1]
                ]  # generations that agree so far share a row
        return work

    def _steady_for(self, work: _Pass, *, only_decodes: bool) -> DecodeKVBuffer | None:
        """From the second pass in which no row is new or has split, if a copy of their keys is small enough."""
        moves = {(row, self._last_rows.get(generation, -1)) for generation, row in work.due.items()}
        before, self._last_rows = [old for _, old in sorted(moves)], dict(work.due)
        if not (
            only_decodes and before and len(work.spans) == len(before) == len(set(before) - {-1})
        ):
            self._steady = None
            return None
        if self._steady:
            self._steady.keep(before)
        if self._steady is None or self._steady.is_full:
            prompts = {row: len(generation.request.context) for generation, row in work.due.items()}
            paths = [path[:-1] for path, _ in work.spans]
            self._steady = DecodeKVBuffer(
                paths, [prompts[row] for row in range(len(paths))], self._model.dtype
            )
        self._steady.advance(np.array([path[-1] for path, _ in work.spans]))
        if self._steady.size <= min(
            self._cache_tokens, 2 * sum(len(path) for path, _ in work.spans)
        ):
            return self._steady
        self._steady.forget()
        return None

    def _plan(self, tokens: list[int], spans: list[TokenSpan]) -> AttentionPlan:
        self._cache.writes = to_device(
            np.concatenate([path[-new:] for path, new in spans]), self._device
        )
        return AttentionPlan(tokens, spans, self._device, self._cache)

    def _forward(self, plan: AttentionPlan, rows: torch.Tensor) -> torch.Tensor:
        logits = logits_at(self._model, plan.inputs(), rows)
        if self._routing:
            self._cache.keep("routes", self._routing.taken())
        return logits

    def _replay(self, tokens: list[int], spans: list[TokenSpan]) -> torch.Tensor:
        """Logits for each token. The last is repeated up to a round number, so that few shapes occur."""
        padding = round_up(max(8, len(tokens)), 1) - len(tokens)
        plan = self._plan(tokens + tokens[-1:] * padding, spans + spans[-1:] * padding)
        rows, calls = torch.arange(len(tokens) + padding, device=self._device), plan.paths.calls
        inputs = [plan.tokens_and_depths, self._cache.writes, rows]
        inputs += [
            tensor for call in calls for tensor in (call.slots, call.query_starts, call.key_starts)
        ]
        return self._graphs.run(
            lambda: self._forward(plan, rows), inputs, tuple(call.max_keys for call in calls)
        )
