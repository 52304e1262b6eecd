"""Constraints with which the engine gives the probability of a reply that it did not choose."""

from collections import deque
from collections.abc import Sequence

import torch

from treadle.lm.engine.requests import Constraint, Generation


class FixedTokens:
    """Allows only one reply."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._remaining = deque(tokens)

    def take(self, token: int) -> bool:
        """Move past the token if it is the reply's next, and return whether it is."""
        if token != self._remaining[0]:
            return False
        self._remaining.popleft()
        return True

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return logits [vocabulary] that leave only the reply's next token."""
        narrowed = torch.full_like(logits, -torch.inf)
        narrowed[self._remaining[0]] = 0
        return narrowed


class MeasuredConstraint:
    """Stands around a constraint, and notes how likely the model found each token that it forced.

    The engine records 0 as the log-probability of those, which suits training.
    """

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        # The model's own log-probabilities [vocabulary], while a token is being forced.
        self._logprobs: torch.Tensor | None = None
        self.forced_logprobs: list[float] = []

    def take(self, token: int) -> bool:
        """Move past the token if it is allowed, and return whether it was."""
        if self._logprobs is not None:
            self.forced_logprobs.append(self._logprobs[token].item())
            self._logprobs = None
        return self._constraint.take(token)

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits [vocabulary] with minus infinity for every forbidden token."""
        self._logprobs = logits.float().log_softmax(-1)
        return self._constraint.narrowed(logits)


def model_logprobs(generation: Generation) -> list[float]:
    """Return the log-probability that the model gave to each token, forced ones included."""
    logprobs = list(generation.logprobs)
    constraint = generation.request.constraint
    if isinstance(constraint, MeasuredConstraint):
        for position, logprob in zip(generation.forced, constraint.forced_logprobs, strict=True):
            logprobs[position] = logprob
    return logprobs
