"""Losses that are meant to keep a policy's replies varied."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from treadle.algorithms.losses import clipped_surrogate, ratio
from treadle.runtime.settings import Share

# Each of the two factors of MASPO's width is at most this, and at least its inverse.
MAX_WIDENING = 10.0


def maspo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    alpha: NonNegativeFloat = 0.3,
    beta: NonNegativeFloat = 0.03,
) -> torch.Tensor:
    """Fade a token's gradient out as its ratio moves the way that its advantage pushes (MASPO).

    A Gaussian takes the place of PPO's clip. It is wider for a rare token, by `alpha`. By `beta`,
    it is wider for a large positive advantage, and narrower for a large negative one.
    """
    ratios = ratio(logprobs - old_logprobs)
    moved = ratios.detach() - 1

    rarity_factors = ratio(-alpha * old_logprobs).clamp(1, MAX_WIDENING)
    strengths = (1 + beta * advantages.abs()).clamp(max=MAX_WIDENING)
    widths = rarity_factors * torch.where(advantages > 0, strengths, 1 / strengths)

    gaussian = (-0.5 * (moved / widths).square()).exp()
    gates = torch.where(moved * advantages > 0, gaussian, 1.0)
    return -gates * ratios * advantages


def apo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    anchor_logprobs: torch.Tensor,
    reference_anchor_logprobs: torch.Tensor,
    *,
    push: PositiveFloat = 1.05,
    pull: NonNegativeFloat = 0.1,
    low: Share = 0.2,
    high: NonNegativeFloat = 0.2,
) -> torch.Tensor:
    """Give what a bad token loses to the reference's likeliest others (APO, arXiv 2602.05717).

    Under PPO's loss most of it goes to the tokens that the policy favours already.
    """
    ratios = ratio(logprobs - old_logprobs)
    anchor_ratios = ratio(anchor_logprobs.logsumexp(1) - reference_anchor_logprobs.logsumexp(1))
    rectified = torch.where(advantages < 0, push * ratios - pull * anchor_ratios, ratios)
    return clipped_surrogate(rectified, advantages, low, high)
