"""Runs the model for the engine: one forward pass for new prompts and next tokens alike."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.engine.requests import Request
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.model.attention.cached import CachedAttention, KVStore
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.attention.plan import AttentionPlan, TreeAttention
from treadle.lm.model.attention.spans import TokenSpan, depths_of
from treadle.lm.model.compute_paths import ComputePaths
from treadle.lm.model.dense.step import DenseStep
from treadle.lm.model.head import logits_at
from treadle.lm.model.kernels.prepack import prepacked
from treadle.lm.model.loading import Model, unwrapped
from treadle.lm.model.recurrent.recurrence import Recurrence
from treadle.lm.model.routing import Experts, Routing
from treadle.lm.model.vision import Features, ImageEncoder, inject_image_features
from treadle.runtime.system.machine import release_gpu_memory, to_device
from treadle.runtime.weights import Version


class TreeBatch(NamedTuple):
    """One forward pass over a tree: all new tokens in one row, and where their keys belong."""

    tokens: list[int]
    spans: list[TokenSpan]  # they divide `tokens`, and give each part's path of cache slots
    requests: list[Request]  # for each span
    logit_rows: np.ndarray  # [due]: the token whose logits each due generation samples from
    only_decodes: bool  # each span is one token of text, with no routes to replay
    recorded_routes: list[np.ndarray]  # for each span; empty unless routes are replayed
    images: list[str]  # the data URLs that negative tokens stand for
    decode_buffer: DecodeKVBuffer | None  # a faster copy of the keys, on the CPU
    recurrence: Recurrence | None = None  # of a hybrid model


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
            # The cache's large blocks and the learner's small ones cannot stand in for each other.
            release_gpu_memory()
            self._awake.callback(release_gpu_memory)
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
        self._image_features: Features = {}

    def run(self, batch: TreeBatch) -> torch.Tensor:
        """Write the batch's keys and values to the cache, and return logits [due, vocabulary]."""
        self.wake()
        if self.routing:
            lengths = [span.new for span in batch.spans]
            self.routing.replay(list(zip(batch.recorded_routes, lengths, strict=True)), self.device)

        # Generations that agree so far share a row, whose logits are computed once.
        distinct_rows, rows = np.unique(batch.logit_rows, return_inverse=True)
        logits = self._logits(batch, distinct_rows)
        if np.array_equal(rows, np.arange(len(logits))):
            return logits
        return logits.index_select(0, to_device(rows, self.device))

    def sleep(self) -> None:
        """Free whatever the next pass can rebuild."""
        self._dense_step = None
        self._image_features = {}
        super().sleep()

    def _logits(self, batch: TreeBatch, rows: np.ndarray) -> torch.Tensor:
        """Return the logits at these rows of the batch."""
        if not self._paths.dense_step.is_on or batch.images:
            return self._run_eagerly(batch, rows)
        if self._dense_step is None:
            self._dense_step = DenseStep(self.model, self._paths.attention_kinds, self._store)
        return self._dense_step.logits(batch.tokens, batch.spans, torch.from_numpy(rows))

    def _run_eagerly(self, batch: TreeBatch, rows: np.ndarray) -> torch.Tensor:
        """Return the logits at these rows of the batch, from transformers' own layers."""
        plan = AttentionPlan(
            batch.tokens,
            batch.spans,
            self.device,
            use_flash=self._paths.flash.is_on,
            use_compiled=self._paths.compiled.is_on,
            recurrence=batch.recurrence,
            positions=self._positions(batch.spans, batch.requests),
        )
        slots = to_device(np.concatenate([path[-new:] for path, new in batch.spans]), self.device)
        inputs = plan.inputs(self._attention(batch, plan, slots))
        with inject_image_features(
            self.image_encoder, self.model, batch.tokens, batch.images, self._image_features
        ):
            logits = logits_at(self.model, inputs, to_device(rows, self.device))
        if self.routing:
            self._store.write("routes", slots, self.routing.taken())
        return logits

    def _attention(
        self, batch: TreeBatch, plan: AttentionPlan, slots: torch.Tensor
    ) -> TreeAttention:
        """Return what stores the pass's keys in their `slots` [tokens], and attends."""
        return CachedAttention(plan, self._store, slots, batch.decode_buffer)

    def _positions(self, spans: Sequence[TokenSpan], requests: Sequence[Request]) -> np.ndarray:
        """Return the new tokens' positions: [axes, tokens]."""
        if self.image_encoder is None:
            return depths_of(spans)[None]
        return self.image_encoder.positions(spans, requests)
