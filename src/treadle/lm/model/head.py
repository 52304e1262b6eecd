"""Runs the output head only where it is needed: its logits are by far a model's largest tensor."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.loading import Model
from treadle.runtime.system.machine import to_device

CHUNK_LOGITS = 2**25  # 64 MB in bfloat16
KEPT_CHUNKS = 8  # for the backward pass; any more are computed again there
CPU_BLOCK_LOGITS = 2**19  # in float32 at once, so that they stay in the processor's cache
LEAST_LOGPROB = -1e4  # some heads rule tokens out with minus infinity
NO_TOKEN = -1  # pads a table of token ids
# The entries of a config that `head_logits` follows.
AFTER_THE_HEAD = ("logit_scale", "logits_scaling", "final_logit_softcapping")


def logits_at(model: Model, inputs: dict[str, Any], rows: torch.Tensor) -> torch.Tensor:
    """Return the model's own logits [rows, vocabulary] at some tokens of its single sequence."""

    def select_rows(head: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return args[0].index_select(1, rows)

    with model.get_output_embeddings().register_forward_pre_hook(select_rows):
        return model(**inputs).logits[0]


def hidden_states(model: Model, inputs: dict[str, Any]) -> torch.Tensor:
    """Return what the model gives to its head: [tokens, width]. The head runs on no token."""
    captured = []

    def capture(head: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden = args[0]
        captured.append(hidden.squeeze(0))
        return hidden[:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        model(**inputs)
    return captured[0]


def head_logits(model: Model, hidden: torch.Tensor) -> torch.Tensor:
    """Apply the head, and what models are known to do after it.

    The parity check catches any model that does something else.
    """
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(hidden)
    if getattr(config, "logit_scale", None):
        logits = logits * config.logit_scale
    if getattr(config, "logits_scaling", None):
        logits = logits / config.logits_scaling
    cap = getattr(config, "final_logit_softcapping", None)
    if cap:
        logits = torch.tanh(logits / cap) * cap
    return logits


def has_plain_head(model: Model) -> bool:
    """Return whether `head_logits` is one matrix product and nothing else."""
    config = model.config.get_text_config()
    head = model.get_output_embeddings()
    is_changed = any(getattr(config, name, None) for name in AFTER_THE_HEAD)
    return type(head) is nn.Linear and head.bias is None and not is_changed


class DistinctPairs(NamedTuple):
    """Pairs of a row and a target, without repetitions."""

    rows: np.ndarray  # the distinct rows, in order
    pairs: np.ndarray  # [2, distinct pairs]: an index into `rows`, and a target
    pair_of_target: np.ndarray  # [targets]


def distinct_pairs(rows: np.ndarray, targets: np.ndarray) -> DistinctPairs:
    """Find what has to be scored only once.

    A branching token predicts several targets, and equal answers repeat a target.
    """
    distinct_rows, row_numbers = np.unique(rows, return_inverse=True)
    # A pair is sorted much faster as one number.
    stride = np.max(targets) + 1
    pair_numbers, pair_of_target = np.unique(row_numbers * stride + targets, return_inverse=True)
    return DistinctPairs(distinct_rows, np.stack(np.divmod(pair_numbers, stride)), pair_of_target)


def chunked_logprobs(
    to_logits: Callable[[torch.Tensor], torch.Tensor],  # gives a new tensor, which is overwritten
    states: torch.Tensor,  # [tokens, width]
    rows: np.ndarray,  # [targets]: the token that predicts each target
    targets: np.ndarray,
    temperature: float,
    vocabulary: int,
    entropies: bool = False,
    kept_chunks: int = KEPT_CHUNKS,
) -> torch.Tensor:
    """Return the targets' log-probabilities [targets, 1], or [targets, 2] with `entropies`.

    The logits are computed a chunk at a time, so their memory is bounded in both directions.
    """

    def score(chunk: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        chunk_rows, tokens = pairs
        logits = to_logits(chunk)
        if entropies:
            return _logprobs_and_entropies(logits, chunk_rows, tokens, temperature)
        return _Logprobs.apply(logits, chunk_rows, tokens, temperature)[:, None]

    distinct_rows, pairs, pair_of_target = distinct_pairs(rows, targets)
    distinct_states = states.index_select(0, to_device(distinct_rows, states.device))

    max_chunk_rows = max(1, CHUNK_LOGITS // vocabulary)
    chunk_count = math.ceil(len(distinct_rows) / max_chunk_rows)
    chunk_size = math.ceil(len(distinct_rows) / chunk_count)
    scores = []
    for index, chunk in enumerate(distinct_states.split(chunk_size)):
        is_in_chunk = pairs[0] // chunk_size == index
        offset = [[index * chunk_size], [0]]
        chunk_pairs = to_device(pairs[:, is_in_chunk] - offset, states.device)
        # The last chunks keep their logits, since their backward passes come first.
        if index >= chunk_count - kept_chunks and not entropies:
            scores.append(score(chunk, chunk_pairs))
        else:
            scores.append(checkpoint(score, chunk, chunk_pairs, use_reentrant=False))
    return torch.cat(scores).index_select(0, to_device(pair_of_target, states.device))


@torch.no_grad()
def likeliest_tokens(
    to_logits: Callable[[torch.Tensor], torch.Tensor],
    states: torch.Tensor,  # [tokens, width]
    rows: np.ndarray,
    count: int,
    vocabulary: int,
) -> np.ndarray:
    """Return the ids of the `count` likeliest tokens after each of the rows: [rows, count]."""
    distinct_rows, row_numbers = np.unique(rows, return_inverse=True)
    distinct_states = states.index_select(0, to_device(distinct_rows, states.device))
    chunks = distinct_states.split(max(1, CHUNK_LOGITS // vocabulary))
    ids = [to_logits(chunk).topk(min(count, vocabulary)).indices for chunk in chunks]
    return torch.cat(ids).cpu().numpy()[row_numbers]


def _logprobs_and_entropies(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float
) -> torch.Tensor:
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs.clamp(min=LEAST_LOGPROB)).sum(-1)
    return torch.stack([logprobs[rows, tokens], entropies[rows]], dim=1)


class _Logprobs(torch.autograd.Function):
    """Computes `log_softmax(logits / temperature)[rows, tokens]` in float32.

    It needs no second tensor of the logits' size: their memory comes to hold the probabilities,
    and then the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        """Return the log-probabilities, and overwrite the logits."""
        token_logits = logits[rows, tokens].float() / temperature
        block_rows = len(logits)
        if logits.is_cpu:
            block_rows = max(1, CPU_BLOCK_LOGITS // logits.shape[1])

        probabilities = logits.data
        log_sums = []
        for block in probabilities.split(block_rows):
            scaled = block.float()
            if temperature != 1:
                scaled = scaled / temperature
            exact = scaled.softmax(-1)
            # The likeliest token gives the logarithm of the softmax's denominator.
            log_sums.append(scaled.amax(-1) - exact.amax(-1).log())
            block.copy_(exact)

        logprobs = token_logits - torch.cat(log_sums)[rows]
        ctx.save_for_backward(probabilities, logprobs, rows, tokens)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        """Return the gradient of the logits."""
        probabilities, logprobs, rows, tokens = ctx.saved_tensors
        grad_output = grad_output / ctx.temperature
        row_sums = grad_output.new_zeros(len(probabilities)).index_add_(0, rows, grad_output)
        gradient = probabilities.mul_(-row_sums.to(probabilities.dtype)[:, None])
        # For a likely token this is a small difference of large numbers, so it is in float32.
        token_gradient = grad_output - row_sums[rows] * logprobs.exp()
        gradient[rows, tokens] = token_gradient.to(gradient.dtype)
        return gradient, None, None, None
