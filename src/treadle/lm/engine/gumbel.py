"""Sampling that another machine can check, although it rounds differently.

With Gumbel noise added to the log-probabilities, the largest is an exact sample. The noise follows from the seed, so a
verifier can run the same race, and an honest token loses it by no more than a rounding error. Two races, between
blocks of the vocabulary and then within the winner, need the square root as much noise as one.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch

from treadle.runtime.machine import to_device

WITNESSES = 4  # for each token
LEAST_WITNESS = -100.0


class GumbelMaxSampler:
    def __init__(
        self,
        logits: torch.Tensor,
        temperature: float,
        draws: Sequence[float],
        at: np.ndarray | None = None,
    ) -> None:
        """One for each draw, on the row of [rows, vocabulary] that `at` names. At temperature 0 there is no noise."""
        logprobs, side = (
            (logits.float() / (temperature or 1)).log_softmax(-1),
            math.isqrt(logits.shape[1] - 1) + 1,
        )
        self._at = to_device(np.arange(len(draws)) if at is None else at, logits.device)
        padded = torch.nn.functional.pad(logprobs, (0, side**2 - logits.shape[1]), value=-torch.inf)
        self._blocks = padded.view(-1, side, side)
        self._masses = self._blocks.logsumexp(-1)[self._at]
        # A hash, since no generator promises the same numbers on every device and in every release.
        raw = b"".join(
            hashlib.shake_128(struct.pack("<d", draw)).digest(4 * (2 * side + WITNESSES))
            for draw in draws
        )
        numbers = np.frombuffer(raw, "<u4").reshape(len(draws), -1)
        noise = -np.log(-np.log((numbers[:, WITNESSES:] + 0.5) / 2**32)) * bool(temperature)
        between, self._within = to_device(noise.astype(np.float32), logits.device).split(side, 1)
        self._between = self._masses + between if temperature else self._blocks.amax(-1)[self._at]
        self._witnessed = to_device(
            numbers[:, :WITNESSES].astype(np.int64) % (logits.shape[1] // side), logits.device
        )
        self._side = side

    def winners(self) -> torch.Tensor:
        blocks = self._between.argmax(-1)
        return blocks * self._side + (self._blocks[self._at, blocks] + self._within).argmax(-1)

    def logprobs(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._blocks.flatten(1)[self._at, tokens]

    def deficits(self, tokens: torch.Tensor) -> torch.Tensor:
        """By how much each lost the worse of its two races."""
        blocks, places = tokens // self._side, tokens % self._side
        races = (self._between, blocks), (self._blocks[self._at, blocks] + self._within, places)
        return torch.maximum(
            *(scores.amax(-1) - scores.gather(1, own[:, None])[:, 0] for scores, own in races)
        )

    def witnesses(self) -> torch.Tensor:
        """[draws, WITNESSES]: the log-probabilities of random blocks. They differ even where the token is certain."""
        return self._masses.gather(1, self._witnessed).clamp(min=LEAST_WITNESS)
