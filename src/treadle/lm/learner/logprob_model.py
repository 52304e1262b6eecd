"""A model's log-probabilities for a pack."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.lm.learner.packing import Pack
from treadle.lm.learner.precision import sum_lookups_in_float32
from treadle.lm.model.attention.plan import AttentionPlan, use_tree_attention
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.head import chunked_logprobs, head_logits, hidden_states
from treadle.lm.model.kernels.linear import use_onednn
from treadle.lm.model.kernels.norm import use_fused_norms
from treadle.lm.model.loading import Model, unwrapped
from treadle.lm.model.parity import Parity
from treadle.lm.model.routing import Routing
from treadle.lm.model.vision import inject_image_features
from treadle.runtime.machine import to_device


class LogprobModel(nn.Module):
    """The head runs inside this module's forward, so that sharding the module covers it."""

    def __init__(
        self, model: Model, parity: Parity, hardware: Hardware, *, replays: bool = False
    ) -> None:
        super().__init__()
        self.model, self.parity, self._device = unwrapped(model), parity, hardware.device
        if parity.tree:
            use_tree_attention(self.model)
        if (
            hardware.device.type == "cpu"
        ):  # with several ranks, a GPU's model is still on the CPU here
            use_onednn(self.model)
            if hardware.dtype != torch.float32:
                sum_lookups_in_float32(self.model)
        use_fused_norms(self.model)
        self._routing = Routing(self.model, parity.experts) if replays and parity.experts else None

    def forward(self, pack: Pack, entropies: bool = False) -> torch.Tensor:
        """float32 [targets, 1], or with `entropies` beside them, at the temperature that they were sampled at."""
        inputs, vocabulary = self._inputs(pack), self.model.config.get_text_config().vocab_size
        asked = np.array(pack.rows), np.array(pack.targets), pack.temperature, vocabulary, entropies
        with self._showing(pack):
            if self.parity.chunked_head:
                return chunked_logprobs(
                    partial(head_logits, self.model), hidden_states(self.model, inputs), *asked
                )
            return chunked_logprobs(torch.clone, self.model(**inputs).logits[0], *asked)

    def logits(self, pack: Pack, rows: Iterable[np.ndarray]) -> Iterator[torch.Tensor]:
        """Of each set of the pack's tokens in turn, from one pass."""
        inputs, is_chunked = self._inputs(pack), self.parity.chunked_head
        with self._showing(pack):
            states = (
                hidden_states(self.model, inputs) if is_chunked else self.model(**inputs).logits[0]
            )
        for own in rows:
            chosen = states.index_select(0, to_device(own, states.device))
            yield head_logits(self.model, chosen) if is_chunked else chosen

    def _showing(self, pack: Pack) -> AbstractContextManager[None]:
        return inject_image_features(
            self.parity.image_encoder,
            self.model,
            pack.tokens,
            (own for c in pack.calls for own in c.images),
            {},
        )

    def _inputs(self, pack: Pack) -> dict[str, Any]:
        if self._routing:
            self._routing.replay(pack.routes(self._routing.experts), self._device)
        if self.parity.tree:
            return AttentionPlan(pack.tokens, pack.spans, self._device).inputs()
        return {"input_ids": to_device(np.array([pack.tokens]), self._device), "use_cache": False}

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Activation checkpointing. transformers' own needs training mode, which would turn dropout on."""
        forwards = {
            each: each.forward
            for each in self.modules()
            if isinstance(each, GradientCheckpointingLayer)
        }
        for layer, forward in forwards.items():
            layer.forward = partial(checkpoint, forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in forwards.items():
                layer.forward = forward
