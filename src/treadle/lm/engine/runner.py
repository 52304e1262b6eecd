"""Runs the model for the engine: one forward pass for new prompts and next tokens alike."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.engine.graphs import GraphCache
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.model.attention.cached import CachedAttention, KVStore
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.plan import AttentionPlan
from treadle.lm.model.attention.spans import TokenSpan, round_up
from treadle.lm.model.compute_paths import ComputePaths
from treadle.lm.model.dense.step import DenseStep
from treadle.lm.model.head import logits_at
from treadle.lm.model.kernels.prepack import prepacked
from treadle.lm.model.loading import Model, unwrapped
from treadle.lm.model.routing import Experts, Routing
from treadle.lm.model.vision import Features, ImageEncoder, inject_image_features
from treadle.runtime.system.machine import to_device
from treadle.runtime.weights import Version

MIN_GRAPH_TOKENS = 8


class TreeBatch(NamedTuple):
    """One forward pass over a tree: all new tokens in one row, and where their keys belong."""

    tokens: list[int]
    spans: list[TokenSpan]  # they divide `tokens`, and give each part's path of cache slots
    logit_rows: np.ndarray  # [due]: the token whose logits each due generation samples from
    only_decodes: bool  # each span is one token of text, with no routes to replay
    recorded_routes: list[np.ndarray]  # for each span; empty unless routes are replayed
    images: list[str]  # the data URLs that negative tokens stand for
    decode_buffer: DecodeKVBuffer | None  # a faster copy of the keys, on the CPU


class BaseRunner:
    """Holds the engine's own copy of the model, and what speeds it up while the engine is awake."""

    def __init__(
        self,
        model: Model,
        paths: ComputePaths,
        experts: Experts | None,
        image_encoder: ImageEncoder | None,
    ) -> None:
        self._weights = VersionedModel(model, paths.dtype)
        self.model = unwrapped(self._weights.model)
        self.device = self.model.device
        paths.install(self.model)
        self._prepacks = paths.prepacking.is_on
        self.routing = Routing(self.model, experts) if experts else None
        self.image_encoder = image_encoder
        self._awake: ExitStack | None = None

    def load(self, version: Version) -> None:
        """Switch to new weights. The runner must be asleep."""
        self._weights.load(version)

    def wake(self) -> None:
        """Prepare for forward passes, unless that is done."""
        if self._awake is not None:
            return
        self._awake = ExitStack()
        if self.device.type == "cuda":
            # CUDA graphs keep a memory pool of their own, which the learner cannot draw on.
            torch.cuda.empty_cache()
            self._awake.callback(torch.cuda.empty_cache)
        if self._prepacks:
            self._awake.enter_context(prepacked(self.model))

    def sleep(self) -> None:
        """Free whatever the next pass can rebuild."""
        if self._awake is not None:
            self._awake.close()
        self._awake = None

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""
        return []


class TreeRunner(BaseRunner):
    """The `ModelRunner` for a `TreeCache`.

    It runs transformers' forward with tree attention, or a compiled step that does the same.
    """

    def __init__(
        self,
        model: Model,
        paths: ComputePaths,
        experts: Experts | None,
        image_encoder: ImageEncoder | None,
        store: KVStore,
    ) -> None:
        super().__init__(model, paths, experts, image_encoder)
        self._store = store
        self._paths = paths
        self._dense_step: DenseStep | None = None
        self._graphs = GraphCache(self.device) if paths.cuda_graphs.is_on else None
        self._image_features: Features = {}

    def run(self, batch: TreeBatch) -> torch.Tensor:
        """Write the batch's keys and values to the cache, and return logits [due, vocabulary]."""
        self.wake()
        if self._graphs:
            self._graphs.follow(self._store.allocation)
        if self.routing:
            lengths = [span.new for span in batch.spans]
            self.routing.replay(list(zip(batch.recorded_routes, lengths, strict=True)), self.device)

        if self._graphs and self._graphs.are_possible and batch.only_decodes:
            logits = self._replay_graph(self._graphs, batch)
            rows = batch.logit_rows
        else:
            # Generations that agree so far share a row, whose logits are computed once.
            distinct_rows, rows = np.unique(batch.logit_rows, return_inverse=True)
            if self._paths.dense_step.is_on and not batch.images:
                logits = self._run_compiled(batch, distinct_rows)
            else:
                logits = self._run_eagerly(batch, distinct_rows)

        if np.array_equal(rows, np.arange(len(logits))):
            return logits
        return logits.index_select(0, to_device(rows, self.device))

    def sleep(self) -> None:
        """Free whatever the next pass can rebuild."""
        if self._graphs:
            self._graphs.clear()
        self._dense_step = None
        self._image_features = {}
        super().sleep()

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""
        if self._graphs:
            return self._graphs.take_notices()
        return []

    def _run_compiled(self, batch: TreeBatch, rows: np.ndarray) -> torch.Tensor:
        """Return the logits at these rows of the batch, without transformers' layers."""
        if self._dense_step is None:
            self._dense_step = DenseStep(self.model, self._paths.attention_kinds, self._store)
        return self._dense_step.logits(batch.tokens, batch.spans, torch.from_numpy(rows))

    def _run_eagerly(self, batch: TreeBatch, rows: np.ndarray) -> torch.Tensor:
        """Return the logits at these rows of the batch."""
        plan = self._plan(batch.tokens, batch.spans)
        slots = self._new_slots(batch.spans)
        device_rows = to_device(rows, self.device)
        if not batch.images:
            return self._forward(plan, slots, device_rows, batch.decode_buffer)
        with inject_image_features(
            self.image_encoder, self.model, batch.tokens, batch.images, self._image_features
        ):
            return self._forward(plan, slots, device_rows, batch.decode_buffer)

    def _replay_graph(self, graphs: GraphCache, batch: TreeBatch) -> torch.Tensor:
        """Return the logits of every token of the batch, followed by those of padding."""
        # The last token is repeated up to a power of two, so that few shapes need a graph.
        size = round_up(max(MIN_GRAPH_TOKENS, len(batch.tokens)), steps=1)
        padding = size - len(batch.tokens)
        spans = batch.spans + batch.spans[-1:] * padding
        plan = self._plan(batch.tokens + batch.tokens[-1:] * padding, spans)
        slots = self._new_slots(spans)
        rows = torch.arange(size, device=self.device)
        return graphs.run(
            lambda: self._forward(plan, slots, rows, decode_buffer=None),
            inputs=[plan.tokens_and_depths, slots, rows, *plan.flash.index_tensors],
            constants=plan.flash.key_limits,
        )

    def _plan(self, tokens: list[int], spans: list[TokenSpan]) -> AttentionPlan:
        return AttentionPlan(
            tokens,
            spans,
            self.device,
            use_flash=self._paths.flash.is_on,
            use_compiled=self._paths.compiled.is_on,
            pad_keys=True,
        )

    def _new_slots(self, spans: list[TokenSpan]) -> torch.Tensor:
        """Return the cache slot of each new token: [tokens]."""
        slots = np.concatenate([path[-new:] for path, new in spans])
        return to_device(slots, self.device)

    def _forward(
        self,
        plan: AttentionPlan,
        slots: torch.Tensor,
        rows: torch.Tensor,
        decode_buffer: DecodeKVBuffer | None,
    ) -> torch.Tensor:
        attention = CachedAttention(plan, self._store, slots, decode_buffer)
        logits = logits_at(self.model, plan.inputs(attention), rows)
        if self.routing:
            self._store.write("routes", slots, self.routing.taken())
        return logits
