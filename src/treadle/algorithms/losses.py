"""Losses of each token or action. Every argument is flat, and holds trained ones only, so there are no masks."""

from collections.abc import Callable

import torch

MAX_LOG_RATIO = 20.0  # clamped before exp, whose overflow would turn gradients into NaN
MAX_KL = 10.0


# What becomes of importance ratios above a cap, whose variance would swamp the gradient.
CORRECTIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "truncate": lambda ratios, cap: ratios.clamp(max=cap),
    "mask": lambda ratios, cap: ratios.masked_fill(ratios > cap, 0),
}


def importance_ratios(logprobs: torch.Tensor, sampler_logprobs: torch.Tensor) -> torch.Tensor:
    """They correct for a sampler that lags behind the learner or rounds differently, and carry no gradient."""
    return (logprobs.detach() - sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def policy_gradient(logprobs: torch.Tensor, advantages: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Decoupled PPO with one optimiser step a batch: the ratio to the proximal policy is 1, so the clip never acts."""
    return -weights * advantages * logprobs


def clipped_surrogate(ratios: torch.Tensor, advantages: torch.Tensor, clip_range: float) -> torch.Tensor:
    """PPO's loss. The ratios are to the policy as it was before this batch's first optimiser step."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)


def kl_to_reference(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """The k3 estimator: never negative, and zero where the two agree."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)
