"""Lets a model that computes in bfloat16 feel small updates from the first step."""

from collections.abc import Iterable

import torch

HALF_STEP = 0x8000  # half the way from one bfloat16 value to the next, in float32's bits


def dither(weights: Iterable[torch.Tensor]) -> None:
    """Move each float32 weight that is exactly a bfloat16 value to a random place that rounds to the same value.

    A model that was saved in bfloat16 starts with every weight as far from the next value as it can be, so most
    ignore tens or hundreds of updates. Spread out, a matching share of them rounds anew after any update.
    """
    generators: dict[torch.device, torch.Generator] = {}
    for weight in weights:
        if weight.ndim > 1:  # the learner uses norms and biases unrounded
            generator = generators.setdefault(weight.device, torch.Generator(weight.device).manual_seed(0))
            bits = weight.detach().view(torch.int32)
            offsets = torch.empty_like(bits).random_(1 - HALF_STEP, HALF_STEP, generator=generator)
            bits += offsets * ((bits & 0xFFFF == 0) & (weight != 0))
