"""A model's log-probabilities for a pack."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.lm.attention import Plan, use_tree_attention
from treadle.lm.hardware import Hardware
from treadle.lm.head import chunked_logprobs, head_logits, hidden_states
from treadle.lm.learner.packing import Pack
from treadle.lm.models import Model, unwrapped
from treadle.lm.parity import Parity


class Scorer(nn.Module):
    """The head runs inside this module's forward, so that sharding the module covers it."""

    def __init__(self, model: Model, parity: Parity, hardware: Hardware, temperature: float) -> None:
        super().__init__()
        self.model, self.parity = unwrapped(model), parity
        self._hardware, self._temperature = hardware, temperature
        if parity.tree:
            use_tree_attention(self.model)

    def forward(self, pack: Pack) -> torch.Tensor:
        """float32 [targets], at the temperature that they were sampled at."""
        device = self._hardware.device
        if self.parity.tree:
            inputs = Plan(pack.spans, device).inputs(pack.tokens)
        else:
            inputs = {"input_ids": torch.tensor([pack.tokens], device=device), "use_cache": False}
        rows, targets = torch.tensor(pack.rows), torch.tensor(pack.targets)
        vocabulary = self.model.config.get_text_config().vocab_size
        with self._hardware.autocast():
            if self.parity.chunked_head:
                to_logits, states = partial(head_logits, self.model), hidden_states(self.model, inputs)
                return chunked_logprobs(to_logits, states, rows, targets, self._temperature, vocabulary)
            logits = self.model(**inputs).logits[0]
            return chunked_logprobs(nn.Identity(), logits, rows, targets, self._temperature, vocabulary)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Activation checkpointing. transformers' own needs training mode, which would turn dropout on."""
        layers = [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
