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
    """Notes the log-probability that the model itself gives to each token of a reply.

    The engine's own figures are those after any temperature and truncation, and 0 for a forced
    token. It shows a constraint the logits only after a refused draw. So this refuses each first
    draw, and accepts the second, which has the same distribution.
    """

    def __init__(self, constraint: Constraint | None) -> None:
        """Take the constraint that limits the reply, if there is one."""
        self._constraint = constraint
        # The model's log-probabilities [vocabulary], between the two draws of a token.
        self._current: torch.Tensor | None = None
        self.logprobs: list[float] = []

    def take(self, token: int) -> bool:
        """Refuse a first draw. Note a second, and move past it."""
        if self._current is None:
            return False
        self.logprobs.append(self._current[token].item())
        self._current = None
        return self._constraint is None or self._constraint.take(token)

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits [vocabulary] with minus infinity for every forbidden token."""
        self._current = logits.float().log_softmax(-1)
        if self._constraint is None:
            return logits
        return self._constraint.narrowed(logits)


def model_logprobs(generation: Generation) -> list[float]:
    """Return the log-probability that the model gave to each of a generation's tokens."""
    constraint = generation.request.constraint
    if isinstance(constraint, MeasuredConstraint):
        return constraint.logprobs
    return generation.logprobs
