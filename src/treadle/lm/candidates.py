"""A token's candidates are the sampler's likeliest tokens at its position.

They are recorded in a call's `extras`, and only in a run that needs them:

- With `top_p` or `top_k` they are exactly the tokens that the sampler kept. The learner then
  renormalises over the same set, so that the two have the same distribution.
- A loss can ask for them, to know more of the two distributions than the sampled token.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# For each token of a call, the ids of its candidates, and the sampler's log-probability of each.
CANDIDATE_TOKENS = "candidate_tokens"
CANDIDATE_LOGPROBS = "candidate_logprobs"
# True if the sampler drew from the candidates alone.
RENORMALISED = "renormalised"
CANDIDATE_EXTRAS = (CANDIDATE_TOKENS, CANDIDATE_LOGPROBS, RENORMALISED)

# They are stored as JSON, where further digits would only take room.
DECIMALS = 6
# How far rounding can take a sum of probabilities, or one log-probability, from its true value.
TOLERANCE = 1e-2


class Candidates(NamedTuple):
    """The candidates at one position, with the likeliest first."""

    tokens: list[int]
    # Under the distribution that the position's token was drawn from.
    logprobs: list[float]


def record_candidates(
    extras: dict[str, Any], candidates: Candidates, *, renormalised: bool
) -> None:
    """Add the candidates of a generation's next token to its extras."""
    logprobs = [round(logprob, DECIMALS) for logprob in candidates.logprobs]
    extras.setdefault(CANDIDATE_TOKENS, []).append(candidates.tokens)
    extras.setdefault(CANDIDATE_LOGPROBS, []).append(logprobs)
    if renormalised:
        extras[RENORMALISED] = True


def recorded_candidates(extras: Mapping[str, Any]) -> list[Candidates]:
    """Return the candidates of each of a call's tokens, or an empty list if it has none."""
    pairs = zip(extras.get(CANDIDATE_TOKENS, []), extras.get(CANDIDATE_LOGPROBS, []), strict=True)
    return [Candidates(tokens, logprobs) for tokens, logprobs in pairs]


def is_distribution(candidates: Candidates, *, is_whole: bool) -> bool:
    """Say whether these are distinct tokens whose probabilities add up to 1, or to a part of it."""
    tokens, logprobs = candidates
    if not len(tokens) == len(set(tokens)) == len(logprobs):
        return False
    if not all(logprob <= TOLERANCE for logprob in logprobs):
        return False
    total = sum(math.exp(logprob) for logprob in logprobs)
    least = 1 - TOLERANCE if is_whole else 0
    return least <= total <= 1 + TOLERANCE
