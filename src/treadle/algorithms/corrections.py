"""Each token's weight for having come from a sampler that lags behind the learner, or rounds differently.

The exact weight is the ratio of the two probabilities. Its variance would swamp the gradient, so each entry bounds it.
"""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from treadle.algorithms.losses import ratio
from treadle.algorithms.sequences import sequence_means, sequence_sums
from treadle.runtime.settings import Share

Cap = Annotated[float, Field(ge=1)]


def truncate(
    old_logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, *, cap: Cap = 2.0
) -> torch.Tensor:
    return ratio(old_logprobs - sampler_logprobs).clamp(max=cap)


def mask(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    *,
    floor: Share = 0.0,
    cap: Cap = 2.0,
) -> torch.Tensor:
    ratios = ratio(old_logprobs - sampler_logprobs)
    return ratios * _within(ratios, floor, cap)


def sequence_truncate(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sequences: torch.Tensor,
    *,
    cap: Cap = 2.0,
) -> torch.Tensor:
    return ratio(sequence_sums(old_logprobs - sampler_logprobs, sequences)).clamp(max=cap)


def sequence_mask(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sequences: torch.Tensor,
    *,
    floor: Share = 0.5,
    cap: Cap = 2.0,
) -> torch.Tensor:
    ratios = ratio(sequence_sums(old_logprobs - sampler_logprobs, sequences))
    return ratios * _within(ratios, floor, cap)


def geometric_mask(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sequences: torch.Tensor,
    *,
    floor: Share = 0.95,
    cap: Cap = 1.05,
) -> torch.Tensor:
    """Tokens keep their own ratios, in the sequences whose mean ratio is near 1."""
    log_ratios = old_logprobs - sampler_logprobs
    return ratio(log_ratios) * _within(ratio(sequence_means(log_ratios, sequences)), floor, cap)


def f_tis(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequences: torch.Tensor,
    *,
    cap: Cap = 2.0,
    max_kl: PositiveFloat = 50.0,
) -> torch.Tensor:
    """Truncated, and without the worse sequences that the learner would hardly produce anyway."""
    ratios = ratio(log_ratios := old_logprobs - sampler_logprobs)
    is_far = sequence_sums(ratios - 1 - log_ratios, sequences) > max_kl
    return ratios.clamp(max=cap) * ~(is_far & (advantages < 0))


def _within(ratios: torch.Tensor, floor: float, cap: float) -> torch.Tensor:
    return (ratios >= floor) & (ratios <= cap)


CORRECTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "truncate": truncate,
    "mask": mask,
    "sequence_truncate": sequence_truncate,
    "sequence_mask": sequence_mask,
    "geometric_mask": geometric_mask,
    "f_tis": f_tis,
    "none": lambda old_logprobs: torch.ones_like(old_logprobs),
}
