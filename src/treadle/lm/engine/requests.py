"""The engine's contract."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from treadle.runtime.weights import Version

STRAGGLERS = 16  # so few generations leave most of the device idle
LAST_TOKENS = 16  # so few cost less to finish than to compute again under new weights


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    is_checkable: bool = False  # see `races`


class Constraint(Protocol):
    """What one generation may say next."""

    def take(self, token: int) -> bool:
        """Move on, if the token is allowed."""

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """[vocabulary], with minus infinity for what is not."""


@dataclass(frozen=True)
class Request:
    context: list[int]
    max_tokens: int
    seed: int | str
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    draft: Sequence[
        int
    ] = ()  # a guess at the reply. An engine may save time with it, and the result is the same
    images: Sequence[str] = ()  # for the context's negative ids


@dataclass(eq=False)
class Generation:
    """A request's result so far. It is finished when it has an `end_reason`."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(
        default_factory=list
    )  # under the distribution that was sampled from
    versions: list[tuple[int, int]] = field(
        default_factory=list
    )  # (first token, version) of each stretch
    end_reason: str | None = None  # "finished", "stop" or "truncated"
    forced: list[int] = field(
        default_factory=list
    )  # the places where the constraint overruled the model
    routes: np.ndarray = field(
        default_factory=lambda: np.empty(0)
    )  # [tokens read, layers, experts per token]
    witnesses: list[list[float]] = field(
        default_factory=list
    )  # for each token, if its sampling is checkable
    notices: list[str] = field(default_factory=list)  # for the user
    drafted: int = 0  # tokens that came without a pass of their own

    def __post_init__(self) -> None:
        self.random = random.Random(
            self.request.seed
        )  # its own, so that its neighbours do not change its draws
        self._draws: list[float] = []

    def draw(self, place: int) -> float:
        """The uniform number that decides the token at that place."""
        self._draws += [self.random.random() for _ in range(place + 1 - len(self._draws))]
        return self._draws[place]

    @property
    def left(self) -> int:
        return self.request.max_tokens - len(self.tokens)

    def record(self, routes: np.ndarray) -> None:
        """Of further tokens. The earlier ones keep theirs, also when they are computed again."""
        self.routes = np.concatenate([self.routes, routes]) if len(self.routes) else routes


def are_many(running: Collection[Generation]) -> bool:
    """More than a few long stragglers."""
    return (
        len(running) > STRAGGLERS
        or 0 < max((generation.left for generation in running), default=0) <= LAST_TOKENS
    )


class Engine(Protocol):
    version: Version | None
    takes_constraints: bool

    def generate(self, request: Request) -> Generation:
        """Queue a request. Its result fills as the engine steps."""

    def step(self) -> list[Generation]:
        """Do a little work, and return what it finished."""

    @property
    def busy(self) -> bool: ...

    @property
    def saturated(self) -> bool:
        """It has more to do than a few long stragglers."""

    def abort(self, generation: Generation) -> None: ...

    def load(self, version: Version) -> None:
        """Running generations go on under the new weights."""

    def flush(self) -> None:
        """Empty the cache."""

    def sleep(self) -> None:
        """Make room for a learner on the same device: free what the next step can rebuild."""


class Decoder(Protocol):
    """Runs the model for the engine, and owns the KV cache."""

    def advance(self, running: list[Generation]) -> tuple[list[Generation], torch.Tensor]:
        """Feed the model tokens that it has not seen. Return those that are due a token, and their logits."""

    def release(self, generation: Generation) -> None: ...

    def reset(self) -> None:
        """Forget the whole cache. Running generations are computed again."""
