"""Sampling that another machine can check, although it rounds differently.

Add Gumbel noise to the log-probabilities, and the largest sum is an exact sample. The noise follows
from the seed, so a verifier can compute the same sums. An honest token then falls short of the
largest by no more than a rounding error.

The vocabulary is laid out as a square. A block, which is one row of it, is drawn first, and then a
token within that block. This needs only about the square root as much noise as a single draw.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from treadle.runtime.system.machine import to_device

CHECKS_PER_TOKEN = 4
MIN_CHECK_LOGPROB = -100.0


class GumbelMaxSampler:
    """Draws tokens by the Gumbel-max trick, and measures how well given tokens fit the draws."""

    def __init__(
        self,
        logits: torch.Tensor,
        temperature: float,
        draws: Sequence[float],
        rows: np.ndarray | None = None,
    ) -> None:
        """Prepare one sample for each draw, from the row of logits that `rows` names for it.

        The logits are [rows, vocabulary]. At temperature 0 there is no noise.
        """
        device = logits.device
        vocabulary = logits.shape[1]
        side = math.isqrt(vocabulary - 1) + 1
        if rows is None:
            rows = np.arange(len(draws))
        self._side = side
        self._rows = to_device(rows, device)

        is_greedy = temperature == 0
        logprobs = (logits.float() / (1 if is_greedy else temperature)).log_softmax(-1)
        padded = F.pad(logprobs, (0, side**2 - vocabulary), value=-torch.inf)
        self._blocks = padded.view(-1, side, side)  # [rows, blocks, tokens in a block]
        self._block_logprobs = self._blocks.logsumexp(-1)[self._rows]  # [draws, blocks]

        integers = _random_integers(draws, CHECKS_PER_TOKEN + 2 * side)
        whole_blocks = vocabulary // side
        checked_blocks = integers[:, :CHECKS_PER_TOKEN].astype(np.int64) % whole_blocks
        self._checked_blocks = to_device(checked_blocks, device)

        # `block_scores` [draws, blocks] decide the block, and the token noise the token in it.
        if is_greedy:
            self.block_scores = self._blocks.amax(-1)[self._rows]
            self._token_noise = torch.zeros_like(self.block_scores)
        else:
            uniform = (integers[:, CHECKS_PER_TOKEN:] + 0.5) / 2**32
            noise = to_device((-np.log(-np.log(uniform))).astype(np.float32), device)
            block_noise, self._token_noise = noise.split(side, dim=1)
            self.block_scores = self._block_logprobs + block_noise

    def sample(self) -> torch.Tensor:
        """Return the token that each draw gives: [draws]."""
        return self.sample_within(self.block_scores.argmax(-1))

    def sample_within(self, blocks: torch.Tensor) -> torch.Tensor:
        """Return the token that each draw gives within a given block: [draws]."""
        return blocks * self._side + self._token_scores(blocks).argmax(-1)

    def logprobs(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the log-probability of one token for each draw: [draws]."""
        return self._blocks.flatten(1)[self._rows, tokens]

    def deficits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return how far each token, or its block, falls short of the largest score: [draws]."""
        blocks = tokens // self._side
        block_deficits = _shortfall(self.block_scores, blocks)
        token_deficits = _shortfall(self._token_scores(blocks), tokens % self._side)
        return torch.maximum(block_deficits, token_deficits)

    def check_logprobs(self) -> torch.Tensor:
        """Return the log-probabilities of a few random blocks: [draws, CHECKS_PER_TOKEN].

        They tell one model from another even where both are certain of the token.
        """
        return self._block_logprobs.gather(1, self._checked_blocks).clamp(min=MIN_CHECK_LOGPROB)

    def _token_scores(self, blocks: torch.Tensor) -> torch.Tensor:
        return self._blocks[self._rows, blocks] + self._token_noise


def draw_checkably(
    logits: torch.Tensor, temperature: float, draws: Sequence[float]
) -> torch.Tensor:
    """Return [2 + CHECKS_PER_TOKEN, rows]: tokens, their probabilities and the values to check."""
    sampler = GumbelMaxSampler(logits, temperature, draws)
    tokens = sampler.sample()
    probabilities = sampler.logprobs(tokens).exp()
    return torch.cat([tokens.float()[None], probabilities[None], sampler.check_logprobs().T])


def _random_integers(draws: Sequence[float], count: int) -> np.ndarray:
    """Return uint32 [draws, count], each row decided by its draw.

    They come from a hash, since no generator promises the same numbers on every device and in
    every release.
    """
    digests = [hashlib.shake_128(struct.pack("<d", draw)).digest(4 * count) for draw in draws]
    return np.frombuffer(b"".join(digests), "<u4").reshape(len(draws), count)


def _shortfall(scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return scores.amax(-1) - scores.gather(1, chosen[:, None])[:, 0]
