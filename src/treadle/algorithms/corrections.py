"""Importance weights, for tokens from a sampler that lags behind the learner or rounds differently.

A policy gradient is an average over the learner's own distribution. Tokens from another one give
the right average if each is weighted by the learner's probability over the sampler's. The variance
of that exact ratio would swamp the gradient, so each entry bounds it.

The inputs are those of `treadle.algorithms.losses`, and each entry returns weights [tokens].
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
    """Return each token's ratio, up to a cap (truncated importance sampling)."""
    return ratio(old_logprobs - sampler_logprobs).clamp(max=cap)


def mask(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    *,
    floor: Share = 0.0,
    cap: Cap = 2.0,
) -> torch.Tensor:
    """Return each token's ratio, or 0 where that is out of bounds."""
    ratios = ratio(old_logprobs - sampler_logprobs)
    return ratios * _within(ratios, floor, cap)


def sequence_truncate(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sequences: torch.Tensor,
    *,
    cap: Cap = 2.0,
) -> torch.Tensor:
    """Give each token the ratio of its whole sequence, up to a cap."""
    return ratio(sequence_sums(old_logprobs - sampler_logprobs, sequences)).clamp(max=cap)


def sequence_mask(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sequences: torch.Tensor,
    *,
    floor: Share = 0.5,
    cap: Cap = 2.0,
) -> torch.Tensor:
    """Give each token the ratio of its whole sequence, or 0 where that is out of bounds."""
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
    """Return each token's ratio, or 0 where its sequence's geometric mean ratio is far from 1."""
    log_ratios = old_logprobs - sampler_logprobs
    mean_ratios = ratio(sequence_means(log_ratios, sequences))
    return ratio(log_ratios) * _within(mean_ratios, floor, cap)


def f_tis(
    old_logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequences: torch.Tensor,
    *,
    cap: Cap = 2.0,
    max_kl: PositiveFloat = 50.0,
) -> torch.Tensor:
    """Truncate, and drop the bad sequences that the learner would hardly produce anyway (F-TIS)."""
    log_ratios = old_logprobs - sampler_logprobs
    ratios = ratio(log_ratios)
    sequence_kl = sequence_sums(ratios - 1 - log_ratios, sequences)
    is_dropped = (sequence_kl > max_kl) & (advantages < 0)
    return ratios.clamp(max=cap) * ~is_dropped


def no_correction(old_logprobs: torch.Tensor) -> torch.Tensor:
    """Treat every token as if the learner had sampled it."""
    return torch.ones_like(old_logprobs)


def _within(ratios: torch.Tensor, floor: float, cap: float) -> torch.Tensor:
    return (ratios >= floor) & (ratios <= cap)


CORRECTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "truncate": truncate,
    "mask": mask,
    "sequence_truncate": sequence_truncate,
    "sequence_mask": sequence_mask,
    "geometric_mask": geometric_mask,
    "f_tis": f_tis,
    "none": no_correction,
}
