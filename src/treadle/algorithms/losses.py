"""Policy losses and KL estimators. `treadle.lm.learner.loss` adds them up into one number.

To add a loss, write a function here and enter it in `LOSSES`. It returns a loss for each token, and
asks for its inputs by the names of its parameters. Any other parameter is an option, which users
set as `method_options.NAME.OPTION`, and which is checked against its annotation.

These inputs are flat [tokens], and hold trained tokens only, so there are no masks:

- `logprobs` are the learner's, and alone among these carry a gradient.
- `old_logprobs` are the learner's before the batch's first optimiser step.
- `sampler_logprobs` are those that the tokens were drawn with.
- `sampler_ratios` are the learner's probabilities over the sampler's. A loss that asks for them
  makes up for the sampler's lag itself, so no correction is applied on top of it.
- `reference_logprobs`, for a KL estimator, are the starting model's or the teacher's.
- `advantages` say how much better each token was than its alternatives.
- `sequences` numbers each token's model call.

A loss can also ask about tokens that were not sampled: see `treadle.lm.learner.scoring`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.algorithms.returns import discounted_sums
from treadle.algorithms.sequences import goes_on, sequence_means
from treadle.runtime.extensions import with_extensions
from treadle.runtime.settings import Share

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0


def ratio(log_ratio: torch.Tensor) -> torch.Tensor:
    """Return exp(log_ratio), clamped first, because an overflow would turn gradients into NaN."""
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratios: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """Return PPO's loss, which stops rewarding a ratio for leaving [1 - low, 1 + high]."""
    unclipped = ratios * advantages
    clipped = ratios.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(unclipped, clipped)


def clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: Share = 0.2,
    high: NonNegativeFloat = 0.2,
    cap: Annotated[float, Field(gt=1)] | None = None,
) -> torch.Tensor:
    """Clip each token's ratio to the old policy (PPO and GRPO).

    `cap` also bounds the ratio where the advantage is negative (INTELLECT-2's two-sided clip).
    """
    ratios = ratio(logprobs - old_logprobs)
    losses = clipped_surrogate(ratios, advantages, low, high)
    if cap is None:
        return losses
    is_capped = (advantages < 0) & (ratios > cap)
    return torch.where(is_capped, -cap * advantages, losses)


def sequence_clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequences: torch.Tensor,
    *,
    low: Share = 3e-4,
    high: NonNegativeFloat = 4e-4,
) -> torch.Tensor:
    """Clip whole sequences (GSPO, in its token form).

    Each token has the value of its sequence's mean log-ratio, and the gradient of its own.
    """
    mean_log_ratios = sequence_means(logprobs.detach() - old_logprobs, sequences)
    ratios = ratio(mean_log_ratios + _gradient_only(logprobs))
    return clipped_surrogate(ratios, advantages, low, high)


def cispo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    cap: PositiveFloat = 5.0,
) -> torch.Tensor:
    """Use the ratio as a capped weight, so that no token loses its gradient (CISPO)."""
    weights = ratio(logprobs.detach() - old_logprobs).clamp(max=cap)
    return -weights * advantages * logprobs


LOSSES: Mapping[str, Callable[..., torch.Tensor]] = with_extensions(
    "loss",
    {
        "clip": clip,
        "clip_higher": partial(clip, high=0.28),
        "two_sided": partial(clip, cap=4.0),
        "sequence_clip": sequence_clip,
        "cispo": cispo,
    },
)


def k1(
    logprobs: torch.Tensor, reference_logprobs: torch.Tensor, sequences: torch.Tensor
) -> torch.Tensor:
    """Return the log-ratio, with the gradient that it would have as a penalty in the reward.

    The log-ratio's own gradient averages zero, so it would pull nowhere.
    """
    log_ratio = (logprobs.detach() - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    penalty_to_come = discounted_sums(log_ratio, goes_on(sequences).to(log_ratio.dtype))
    return log_ratio + penalty_to_come * _gradient_only(logprobs)


def k2(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Return half the squared log-ratio. Its gradient is each token's of KL(policy, reference)."""
    return F.huber_loss(logprobs, reference_logprobs, reduction="none", delta=MAX_LOG_RATIO)


def k3(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Return an unbiased estimate of KL(policy, reference) that is never negative.

    Its gradient is that of KL(reference, policy).
    """
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)


KL_ESTIMATORS: dict[str, Callable[..., torch.Tensor]] = {"k1": k1, "k2": k2, "k3": k3}


def _gradient_only(values: torch.Tensor) -> torch.Tensor:
    """Return zeros that have the gradient of `values`."""
    return values - values.detach()
