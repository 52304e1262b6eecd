"""Losses that tolerate a lagging sampler. Each takes the place of the `correction` too."""

import torch
from pydantic import PositiveFloat

from treadle.algorithms.corrections import Cap
from treadle.algorithms.losses import ratio
from treadle.runtime.settings import Share

# A smaller probability is lost in the rounding of 1 minus a sum.
LEAST_REMAINDER = 1e-6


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


def score_centering(
    logprobs: torch.Tensor,
    sampler_ratios: torch.Tensor,
    advantages: torch.Tensor,
    candidate_logprobs: torch.Tensor,
    sampler_candidate_logprobs: torch.Tensor,
    *,
    floor: Share = 0.5,
    cap: Cap = 5.0,
) -> torch.Tensor:
    """Drop the tokens whose ratio is out of bounds, and subtract the drift that this causes.

    The gradient of a log-probability, its score, averages zero over the learner's distribution.
    Once some tokens are dropped it does not, and even a constant advantage would move the policy.
    So the average over the sampler's distribution is subtracted (arXiv 2609.20807).
    """

    def is_within(ratios: torch.Tensor) -> torch.Tensor:
        return ((ratios >= floor) & (ratios <= cap)).float()

    probabilities = candidate_logprobs.detach().exp()  # [tokens, candidates]
    candidate_counts = is_within(ratio(candidate_logprobs.detach() - sampler_candidate_logprobs))

    # All other tokens count as one, which is kept or dropped by the ratio of the two remainders.
    remainder = _remainder(probabilities)
    rest_counts = is_within(remainder / _remainder(sampler_candidate_logprobs.exp()))

    # Each token that counts adds the learner's probability times its score. All probabilities add
    # up to 1, so the rest's term is minus the sum of all the candidates' terms.
    weights = probabilities * (candidate_counts - rest_counts[:, None])
    average = (weights * candidate_logprobs).sum(1)
    sampled = sampler_ratios * is_within(sampler_ratios) * logprobs
    return -advantages * (sampled - average)


def _remainder(probabilities: torch.Tensor) -> torch.Tensor:
    """Return the probability of all tokens but the candidates: [tokens]."""
    return (1 - probabilities.sum(1)).clamp(min=LEAST_REMAINDER)
