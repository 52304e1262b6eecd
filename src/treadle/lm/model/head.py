"""The output head, run only where it is needed: its logits are by far a model's largest tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.loading import Model
from treadle.runtime.machine import to_device

CHUNK_LOGITS = 2**25  # 64 MB in bfloat16
KEPT_CHUNKS = 8  # for the backward pass; any more are computed again there
CPU_BLOCK_LOGITS = 2**19  # in float32 at once, so that they stay in the processor's cache
LEAST_LOGPROB = -1e4  # some heads rule tokens out with minus infinity


def _forward(
    model: Model, inputs: dict[str, Any], select: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, args: (select(args[0]),)
    ):
        return model(**inputs)


def logits_at(model: Model, inputs: dict[str, Any], rows: torch.Tensor) -> torch.Tensor:
    """The model's own logits [rows, vocabulary] at some positions of its single row."""
    return _forward(model, inputs, lambda hidden: hidden.index_select(1, rows)).logits[0]


def hidden_states(model: Model, inputs: dict[str, Any]) -> torch.Tensor:
    """What the model hands to its head: [tokens, width]."""
    seen = []

    def keep(hidden: torch.Tensor) -> torch.Tensor:
        seen.append(hidden.squeeze(0))
        return hidden[:, :0]

    _forward(model, inputs, keep)
    return seen[0]


def head_logits(model: Model, hidden: torch.Tensor) -> torch.Tensor:
    """The head, and what models are known to do after it. The parity check catches any that do something else."""
    logits, config = model.get_output_embeddings()(hidden), model.config.get_text_config()
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


class _Logprobs(torch.autograd.Function):
    """`log_softmax(logits / temperature)[at, tokens]` in float32.

    The logits' memory comes to hold the probabilities, and then the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, at: torch.Tensor, tokens: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        size = max(1, CPU_BLOCK_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        chosen, probabilities, log_sums = logits[at, tokens].float() / temperature, logits.data, []
        for block in probabilities.split(size):
            scaled = block.float() if temperature == 1 else block.float() / temperature
            exact = scaled.softmax(-1)
            log_sums.append(scaled.amax(-1) - exact.amax(-1).log())
            block.copy_(exact)
        logprobs = chosen - torch.cat(log_sums)[at]
        ctx.save_for_backward(probabilities, logprobs, at, tokens)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        probabilities, logprobs, at, tokens = ctx.saved_tensors
        upstream = upstream / ctx.temperature
        by_row = upstream.new_zeros(len(probabilities)).index_add_(0, at, upstream)
        gradient = probabilities.mul_(-by_row.to(probabilities.dtype)[:, None])
        # In float32: for a likely token this is a small difference of large numbers.
        gradient[at, tokens] = (upstream - by_row[at] * logprobs.exp()).to(gradient.dtype)
        return gradient, None, None, None


def _with_entropies(
    logits: torch.Tensor, at: torch.Tensor, tokens: torch.Tensor, temperature: float
) -> torch.Tensor:
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs.clamp(min=LEAST_LOGPROB)).sum(-1)
    return torch.stack([logprobs[at, tokens], entropies[at]], 1)


def chunked_logprobs(
    to_logits: Callable[[torch.Tensor], torch.Tensor],  # gives a new tensor, which is overwritten
    states: torch.Tensor,  # [tokens, width]
    rows: np.ndarray,  # [targets]: the token that predicts each target
    targets: np.ndarray,
    temperature: float,
    vocabulary: int,
    entropies: bool = False,
) -> torch.Tensor:
    """[targets, 1], or with `entropies` beside them. The memory for logits is bounded, in the backward pass too."""

    def score(chunk: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        arguments = to_logits(chunk), pairs[0], pairs[1], temperature
        return _with_entropies(*arguments) if entropies else _Logprobs.apply(*arguments)[:, None]

    # A branching token predicts several targets, and equal answers repeat a target.
    distinct, places = np.unique(rows, return_inverse=True)
    pairs, order = np.unique(np.stack([places, targets]), axis=1, return_inverse=True)
    count = math.ceil(len(distinct) / max(1, CHUNK_LOGITS // vocabulary))
    size, parts = math.ceil(len(distinct) / count), []
    for index, chunk in enumerate(
        states.index_select(0, to_device(distinct, states.device)).split(size)
    ):
        own = to_device(pairs[:, pairs[0] // size == index] - [[index * size], [0]], states.device)
        is_kept = (
            not entropies and index >= count - KEPT_CHUNKS
        )  # the last, whose backward passes come first
        parts.append(
            score(chunk, own) if is_kept else checkpoint(score, chunk, own, use_reentrant=False)
        )
    return torch.cat(parts).index_select(0, to_device(order.ravel(), states.device))
