"""Losses that tolerate a lagging sampler. Each takes the place of the `correction` too."""

import torch
from pydantic import PositiveFloat

from treadle.runtime.settings import Share


def dppo(
    logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    sampler_ratios: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: Share = 0.2,
    high: Share = 0.2,
    cap: PositiveFloat = 20.0,
) -> torch.Tensor:
    """Stop pushing a token once its probability has moved far from the sampler's (DPPO).

    The bounds are on the difference of the probabilities, and not on their ratio. So a rare token
    may grow many times over, and a likely one is held. See arXiv 2602.04879.
    """
    moved = logprobs.detach().exp() - sampler_logprobs.exp()
    may_move = torch.where(advantages > 0, moved <= high, moved >= -low)
    return -sampler_ratios.clamp(max=cap) * may_move * advantages * logprobs
