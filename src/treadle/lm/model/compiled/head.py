"""The output head and its softmax in one, which holds the logits of only a few tokens of the
vocabulary at a time. The backward pass computes them again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from treadle.lm.model.compiled.library import kernels_for
from treadle.lm.model.head import distinct_pairs
from treadle.native.products import as_left, multiply, transposed, zeros_for_left
from treadle.native.program import as_rows

BLOCK_TOKENS = 1024  # of the vocabulary


def fused_logprobs(
    head: nn.Linear,  # without a bias
    states: torch.Tensor,  # [tokens, width]
    rows: np.ndarray,  # [targets]: the token that predicts each target
    targets: np.ndarray,
    temperature: float,
) -> torch.Tensor:
    """Return the targets' log-probabilities, as float32 [targets, 1]."""
    assert states.dtype == head.weight.dtype
    distinct_rows, pairs, pair_of_target = distinct_pairs(rows, targets)
    distinct_states = states.index_select(0, torch.from_numpy(distinct_rows))
    logprobs = _Logprobs.apply(distinct_states, head.weight, pairs, temperature)
    return logprobs.index_select(0, torch.from_numpy(pair_of_target))[:, None]


class _Block(NamedTuple):
    """Some neighbouring tokens of the vocabulary."""

    tokens: slice
    logits: torch.Tensor  # float32 [rows, these tokens], divided by the temperature
    pairs: torch.Tensor  # the numbers of the pairs whose target is among them
    places: tuple[torch.Tensor, torch.Tensor]  # of those pairs in `logits`


def _blocks(
    states: torch.Tensor, weight: torch.Tensor, pairs: np.ndarray, temperature: float
) -> Iterator[_Block]:
    """Yield the vocabulary block by block. Each block's logits overwrite those of the last."""
    kernels = kernels_for(states.dtype)
    left = as_left(states)
    pair_rows, pair_targets = pairs
    assert 0 <= pair_targets.min() <= pair_targets.max() < len(weight)
    buffer = zeros_for_left(len(states), min(BLOCK_TOKENS, len(weight)), torch.float32)
    for first in range(0, len(weight), BLOCK_TOKENS):
        tokens = slice(first, first + BLOCK_TOKENS)
        part = as_rows(weight[tokens])
        logits = multiply(kernels, left, part.T, buffer[:, : len(part)], scale=1 / temperature)
        numbers = np.flatnonzero((pair_targets >= tokens.start) & (pair_targets < tokens.stop))
        rows = torch.from_numpy(pair_rows[numbers])
        columns = torch.from_numpy(pair_targets[numbers] - first)
        yield _Block(tokens, logits, torch.from_numpy(numbers), (rows, columns))


class _Logprobs(torch.autograd.Function):
    """Computes `log_softmax(states @ weight.T / temperature)[rows, targets]`.

    `pairs` [2, pairs] has the rows and the targets. No pair occurs twice.
    """

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, weight: torch.Tensor, pairs: np.ndarray, temperature: float
    ) -> torch.Tensor:
        """Return the pairs' log-probabilities."""
        target_logits = torch.empty(pairs.shape[1])
        block_log_sums = []
        for block in _blocks(states, weight, pairs, temperature):
            target_logits[block.pairs] = block.logits[block.places]
            block_log_sums.append(torch.empty(len(states), 1))
            kernels_for(states.dtype).call("log_sum_exp", block.logits, block_log_sums[-1])
        log_sums = torch.cat(block_log_sums, dim=1).logsumexp(1)  # [rows]
        logprobs = target_logits - log_sums[torch.from_numpy(pairs[0])]
        ctx.save_for_backward(states, weight, log_sums, logprobs)
        ctx.pairs = pairs
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the states and the weight."""
        states, weight, log_sums, logprobs = ctx.saved_tensors
        kernels = kernels_for(states.dtype)
        pair_rows = torch.from_numpy(ctx.pairs[0])
        grad_output = grad_output / ctx.temperature
        factors = -torch.zeros(len(states)).index_add_(0, pair_rows, grad_output)  # [rows]
        # For a likely token this is a small difference of large numbers, so it is in float32.
        grad_targets = (grad_output + factors[pair_rows] * logprobs.exp()).to(states.dtype)

        grad_states = torch.zeros(states.shape)
        grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        grad_logits = states.new_empty(0)
        for block in _blocks(states, weight, ctx.pairs, ctx.temperature):
            if grad_logits.shape != block.logits.shape:
                grad_logits = zeros_for_left(len(states), block.logits.shape[1], states.dtype)
            kernels.call("scaled_probabilities", block.logits, log_sums, factors, grad_logits)
            grad_logits[block.places] = grad_targets[block.pairs]
            multiply(kernels, grad_logits, as_rows(weight[block.tokens]), grad_states, adds=True)
            if grad_weight is not None:
                by_token = transposed(kernels, grad_logits)
                multiply(kernels, by_token, states, grad_weight[block.tokens])
        return grad_states.to(states.dtype), grad_weight, None, None
