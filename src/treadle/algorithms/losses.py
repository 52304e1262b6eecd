"""Per-token losses. Every argument is [tokens], and holds trained tokens only, so there are no masks."""

import torch

MAX_LOG_RATIO = 20.0  # clamped before exp, whose overflow would turn gradients into NaN
MAX_KL = 10.0


def importance_weights(logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, cap: float) -> torch.Tensor:
    """Truncated importance sampling: corrects for a sampler that differs from the learner."""
    return (logprobs.detach() - sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp().clamp(max=cap)


def policy_gradient(logprobs: torch.Tensor, advantages: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """With one optimiser step a batch PPO's ratio is 1 and its clip never acts, which leaves this."""
    return -weights * advantages * logprobs


def kl_to_reference(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """The k3 estimator: never negative, and zero where the two agree."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)
