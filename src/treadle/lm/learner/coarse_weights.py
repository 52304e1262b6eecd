"""Makes a float32 model's weights change rarely, so that updates to its workers are small.

An optimiser step changes every float32 weight a little, and so a worker would need all of them
again. Here the optimiser steps exact copies. The model's own weights keep their low 16 bits, and
follow the copies in steps as coarse as bfloat16's. Sampler, learner and export all have those
weights, so they agree as closely as in any float32 run.

Each weight is rounded at a threshold of its own. So the model starts unchanged, and even the
smallest update moves it by the right amount on average.
"""

from collections.abc import Mapping

import torch
from torch import nn

from treadle.lm.model.rounding import BFLOAT16_STEP, DITHER_PERIOD
from treadle.runtime.storage.shards import local_shard

SIGN_BIT = -(2**31)
LOW_BITS = BFLOAT16_STEP - 1


class CoarseWeights:
    """Holds the exact copies of a model's trained weights."""

    def __init__(self, weights: Mapping[str, nn.Parameter]) -> None:
        self._weights = weights
        self.exact = {
            name: nn.Parameter(weight.detach().clone()) for name, weight in weights.items()
        }
        generator = torch.Generator().manual_seed(0)
        self._thresholds = torch.randint(
            BFLOAT16_STEP, (DITHER_PERIOD,), generator=generator, dtype=torch.int32
        )

    def take_gradients(self) -> None:
        """Move the model's gradients to the exact copies."""
        for name, weight in self._weights.items():
            self.exact[name].grad = weight.grad
            weight.grad = None

    def follow(self) -> None:
        """Round the model's weights from the exact copies.

        The result depends only on those and on the starting model, so a checkpoint needs no more.
        """
        for name, weight in self._weights.items():
            shard = local_shard(weight)
            exact = local_shard(self.exact[name])
            self._thresholds = self._thresholds.to(shard.values.device)
            # Thresholds go by the place in the whole tensor, whichever rank holds that.
            first = shard.start
            while first < shard.stop:
                phase = first % DITHER_PERIOD
                stop = min(shard.stop, first - phase + DITHER_PERIOD)
                thresholds = self._thresholds[phase : phase + stop - first]
                _round_into(shard.between(first, stop), exact.between(first, stop), thresholds)
                first = stop


def _round_into(weights: torch.Tensor, exact: torch.Tensor, thresholds: torch.Tensor) -> None:
    """Give `weights` the value next below or above `exact` that has their own low bits."""
    bits = weights.view(torch.int32)
    exact_bits = exact.view(torch.int32)
    bits &= LOW_BITS
    # A float's bits without its sign are in the same order as its size.
    high_bits = (exact_bits & ~SIGN_BIT).sub_(bits).add_(thresholds).clamp_(min=0)
    bits |= high_bits.bitwise_and_(~LOW_BITS)
    bits |= exact_bits & SIGN_BIT
