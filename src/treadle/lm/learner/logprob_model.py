"""Wraps a transformers model, so that it takes a pack and gives its tokens' log-probabilities."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.lm.learner.candidates import ScorePairs, kept_tokens, log_masses, score_with_table
from treadle.lm.learner.packing import Pack
from treadle.lm.learner.precision import sum_lookups_in_float32
from treadle.lm.model.attention.plan import AttentionPlan
from treadle.lm.model.compiled.head import fused_logprobs
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.head import (
    KEPT_CHUNKS,
    NO_TOKEN,
    chunked_logprobs,
    has_plain_head,
    head_logits,
    hidden_states,
    likeliest_tokens,
)
from treadle.lm.model.loading import Model, unwrapped
from treadle.lm.model.parity import Parity
from treadle.lm.model.routing import Routing
from treadle.lm.model.vision import inject_image_features
from treadle.runtime.system.machine import to_device

# The columns of a pack's scores. The second is there only if it was asked for.
LOGPROB = 0
ENTROPY = 1


class LogprobModel(nn.Module):
    """Scores packs. The output head runs inside `forward`, so sharding this module covers it."""

    def __init__(
        self, model: Model, parity: Parity, hardware: Hardware, *, replays: bool = False
    ) -> None:
        """With `replays`, a mixture of experts sends each token where the sampler sent it."""
        super().__init__()
        self.model = unwrapped(model)
        self.parity = parity
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        # With several ranks, a model for a GPU is still on the CPU here, so it cannot be asked.
        self.device = hardware.device
        self.paths = choose_paths(self.model, parity, hardware)
        self.paths.install(self.model)
        has_exact_logits = hardware.dtype == torch.float32 or self.paths.float32_head.is_on
        is_one_product = parity.chunked_head and has_plain_head(self.model)
        self._fuses_head = self.paths.compiled.is_on and has_exact_logits and is_one_product
        self._kept_chunks = KEPT_CHUNKS
        if self.paths.float32_head.is_on:
            # Each chunk of logits takes twice the memory.
            self._kept_chunks //= 2
        if self.device.type == "cpu" and hardware.dtype != torch.float32:
            sum_lookups_in_float32(self.model)
        self._routing = None
        if replays and parity.experts:
            self._routing = Routing(self.model, parity.experts)

    def forward(
        self, pack: Pack, entropies: bool = False, others: np.ndarray | int | None = None
    ) -> torch.Tensor:
        """Return the sampled tokens' scores at the temperature that they were sampled at.

        They are float32 [tokens, 1], or [tokens, 2] with `entropies`. Where the sampler kept only
        some tokens, the log-probability is renormalised over those.

        `others` adds columns for other tokens at each position, which are not renormalised. For a
        table of ids, these are their log-probabilities. For a number, they are the ids of that many
        likeliest tokens, followed by the log-probabilities of those.
        """
        states = self._states(pack)
        rows = np.array(pack.rows)
        targets = np.array(pack.targets)
        score_pairs = self._scorer(states, pack.temperature, entropies)
        kept = kept_tokens(pack.calls)
        if kept is None and others is None:
            # FSDP2 warns of a result that is a view.
            return score_pairs(rows, targets).clone()

        no_table = np.empty((len(rows), 0), np.int64)
        shown_ids = no_table
        if isinstance(others, int):
            others = likeliest_tokens(self._to_logits, states, rows, others, self.vocabulary)
            shown_ids = others
        if others is None:
            others = no_table
        if kept is None:
            kept = no_table

        scores, table = score_with_table(score_pairs, rows, targets, np.hstack([kept, others]))
        kept_logprobs, other_logprobs = table.split([kept.shape[1], others.shape[1]], dim=1)
        logprobs = scores[:, :ENTROPY]
        if kept.size:
            logprobs = logprobs - log_masses(kept_logprobs, kept[:, 0] != NO_TOKEN)
        ids = to_device(shown_ids, scores.device).float()
        return torch.cat([logprobs, scores[:, ENTROPY:], ids, other_logprobs], dim=1)

    def logits(self, pack: Pack, rows: Iterable[np.ndarray]) -> Iterator[torch.Tensor]:
        """Run the pack once, and yield the logits [rows, vocabulary] of each array of `rows`."""
        states = self._states(pack)
        for chunk_rows in rows:
            yield self._to_logits(states.index_select(0, to_device(chunk_rows, states.device)))

    def hidden_states(self, pack: Pack) -> torch.Tensor:
        """Return the last layer's output, as [the pack's tokens, width]."""
        inputs = self._model_inputs(pack)
        with self._image_features(pack):
            return hidden_states(self.model, inputs)

    def added_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters that a subclass has beside the model's, by name."""
        return {}

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Save memory within this context, by recomputing each layer in the backward pass.

        The activation checkpointing of transformers needs training mode, which turns dropout on.
        """
        layers = [
            layer for layer in self.modules() if isinstance(layer, GradientCheckpointingLayer)
        ]
        plain_forwards = {layer: layer.forward for layer in layers}
        for layer, forward in plain_forwards.items():
            layer.forward = partial(checkpoint, forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in plain_forwards.items():
                layer.forward = forward

    def _scorer(self, states: torch.Tensor, temperature: float, entropies: bool) -> ScorePairs:
        """Return the function that scores pairs of a row of `states` and a token."""
        if self._fuses_head and not entropies:
            head = self.model.get_output_embeddings()
            return partial(fused_logprobs, head, states, temperature=temperature)
        return partial(
            chunked_logprobs,
            self._to_logits,
            states,
            temperature=temperature,
            vocabulary=self.vocabulary,
            entropies=entropies,
            kept_chunks=self._kept_chunks,
        )

    def _states(self, pack: Pack) -> torch.Tensor:
        """Return hidden states if the head can run apart from the model, and otherwise logits."""
        if self.parity.chunked_head:
            return self.hidden_states(pack)
        inputs = self._model_inputs(pack)
        with self._image_features(pack):
            return self.model(**inputs).logits[0]

    def _to_logits(self, states: torch.Tensor) -> torch.Tensor:
        """Return the logits of some rows of `_states`, as a new tensor that may be overwritten."""
        if self.parity.chunked_head:
            return head_logits(self.model, states)
        return states.clone()

    def _model_inputs(self, pack: Pack) -> dict[str, Any]:
        """Return the model's arguments for a pack, and tell its routers what to replay."""
        if self._routing:
            self._routing.replay(pack.routes(self._routing.experts), self.device)
        if self.parity.tree:
            encoder = self.parity.image_encoder
            plan = AttentionPlan(
                pack.tokens,
                pack.spans,
                self.device,
                use_flash=self.paths.flash.is_on,
                use_compiled=self.paths.compiled.is_on,
                positions=encoder.positions(pack.spans, pack.span_calls) if encoder else None,
            )
            return plan.inputs()
        return {"input_ids": to_device(np.array([pack.tokens]), self.device), "use_cache": False}

    def _image_features(self, pack: Pack) -> AbstractContextManager[None]:
        if self.parity.image_encoder is None:
            return nullcontext()
        images = (image for call in pack.calls for image in call.images)
        return inject_image_features(self.parity.image_encoder, self.model, pack.tokens, images, {})
