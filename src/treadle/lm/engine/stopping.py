"""When a generation ends. Every engine decides that here, so that they all agree."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from treadle.lm.engine.requests import Generation


@dataclass(frozen=True)
class StopChecker:
    tokens: Collection[int]
    decode: Callable[[Sequence[int]], str]

    def append(self, generation: Generation, token: int, logprob: float, version: int) -> None:
        """Add a token, and set the `end_reason` if it is the last."""
        if not generation.versions or generation.versions[-1][1] != version:
            generation.versions.append((len(generation.tokens), version))
        generation.tokens.append(token)
        generation.logprobs.append(logprob)
        if token in self.tokens:
            generation.end_reason = "finished"
        elif any(self._ends_in(generation, string) for string in generation.request.stop):
            generation.end_reason = "stop"
        elif not generation.left:
            generation.end_reason = "truncated"

    def _ends_in(self, generation: Generation, string: str) -> bool:
        return string in self.decode(
            generation.tokens[-len(string.encode()) - 1 :]
        )  # a token is at least a byte
