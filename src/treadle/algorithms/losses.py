"""Losses of each token or action. Every argument is flat, and holds trained ones only, so there are no masks.

`logprobs` are the learner's, and alone carry a gradient. `old_logprobs` are its own before the batch's first optimiser
step, and `sampler_logprobs` those that the tokens were drawn with.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.algorithms.returns import discounted_sums
from treadle.algorithms.sequences import goes_on, sequence_means
from treadle.runtime.settings import Share

MAX_LOG_RATIO = 20.0  # clamped before exp, whose overflow would turn gradients into NaN
MAX_KL = 10.0


def ratio(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratios: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: Share = 0.2,
    high: NonNegativeFloat = 0.2,
    cap: Annotated[float, Field(gt=1)] | None = None,
) -> torch.Tensor:
    """PPO. `cap` bounds the ratio where the advantage is negative too (INTELLECT-2's two-sided clip)."""
    ratios = ratio(logprobs - old_logprobs)
    losses = clipped_surrogate(ratios, advantages, low, high)
    return (
        torch.where((advantages < 0) & (ratios > cap), -cap * advantages, losses) if cap else losses
    )


def sequence_clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequences: torch.Tensor,
    *,
    low: Share = 3e-4,
    high: NonNegativeFloat = 4e-4,
) -> torch.Tensor:
    """GSPO, in its token form: each token has its sequence's mean log-ratio, and its own gradient."""
    mean = sequence_means(logprobs.detach() - old_logprobs, sequences)
    return clipped_surrogate(ratio(mean + (logprobs - logprobs.detach())), advantages, low, high)


def cispo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    cap: PositiveFloat = 5.0,
) -> torch.Tensor:
    """The ratio is a capped weight, so that no token loses its gradient."""
    return -ratio(logprobs.detach() - old_logprobs).clamp(max=cap) * advantages * logprobs


def window(
    logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: Share = 0.3,
    high: NonNegativeFloat = 5.0,
) -> torch.Tensor:
    """SAO: weighted by the ratio to the sampler while that is inside a window, whatever the advantage's sign."""
    ratios = ratio(logprobs.detach() - sampler_logprobs)
    return -ratios * ((ratios > 1 - low) & (ratios < 1 + high)) * advantages * logprobs


LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "clip": clip,
    "clip_higher": partial(clip, high=0.28),
    "two_sided": partial(clip, cap=4.0),
    "sequence_clip": sequence_clip,
    "cispo": cispo,
    "window": window,
}


def k1(
    logprobs: torch.Tensor, reference_logprobs: torch.Tensor, sequences: torch.Tensor
) -> torch.Tensor:
    """The log-ratio, whose own gradient averages zero. It has that of a penalty in the reward instead."""
    log_ratio = (logprobs.detach() - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    from_here_on = discounted_sums(log_ratio, goes_on(sequences).to(log_ratio.dtype))
    return log_ratio + from_here_on * (logprobs - logprobs.detach())


def k2(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Its gradient is that of each token's KL(policy, reference)."""
    return torch.nn.functional.huber_loss(
        logprobs, reference_logprobs, reduction="none", delta=MAX_LOG_RATIO
    )


def k3(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Never negative, and an unbiased value. Its gradient is that of KL(reference, policy)."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)


KL_ESTIMATORS: dict[str, Callable[..., torch.Tensor]] = {"k1": k1, "k2": k2, "k3": k3}
