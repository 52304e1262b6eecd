"""The contract of an engine: what it is asked, what it returns, and when a reply ends."""

import copy
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from treadle.runtime.weights import Version

# This many generations, or fewer, leave most of the device idle.
STRAGGLERS = 16
# This many tokens, or fewer, cost less to finish than to compute again under new weights.
LAST_TOKENS = 16


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn from the model's distribution."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    is_checkable: bool = False  # another machine can verify the draws; see `gumbel`
    # How many of the likeliest tokens are recorded at each position; see `treadle.lm.candidates`.
    candidates: int = 0

    @property
    def draws_from_candidates(self) -> bool:
        """Say whether top-k or top-p leave only tokens that are recorded."""
        return self.candidates > 0 and (self.top_k > 0 or self.top_p < 1)

    @property
    def draws_from_all_tokens(self) -> bool:
        """Say whether a token is a plain draw from the whole vocabulary."""
        is_limited = self.top_k > 0 or self.top_p < 1
        return self.temperature > 0 and not is_limited and not self.is_checkable


class Constraint(Protocol):
    """Limits what one generation may say next, for example to JSON of some schema."""

    def take(self, token: int) -> bool:
        """Move past the token if it is allowed, and return whether it was."""

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits [vocabulary] with minus infinity for every forbidden token."""


class Ranking(NamedTuple):
    """What a client is told about one position. The learner never sees it."""

    # Of the token that stands there. A forced one has the value that the model gave it.
    logprob: float
    # The likeliest tokens' ids and log-probabilities, in falling order.
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class Request:
    """A prompt to continue, and how to continue it."""

    context: list[int]
    max_tokens: int
    seed: int | str
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    images: Sequence[str] = ()  # the data URLs that the context's negative ids stand for
    # The reply's first tokens, if it has some already. The engine goes on from them.
    beginning: "Generation | None" = None
    # Inputs of optional methods, by name. An engine ignores those that it does not know.
    extras: dict[str, Any] = field(default_factory=dict)
    # With a number, each position gets a `Ranking` of that many tokens.
    top_logprobs: int | None = None

    @cached_property
    def context_hash(self) -> int:
        """Return a number that requests with the same prompt share."""
        return hash(tuple(self.context))


@dataclass(eq=False)
class Generation:
    """A request's result so far. It is finished when it has an `end_reason`."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    # Of each token, under the distribution that it was sampled from.
    logprobs: list[float] = field(default_factory=list)
    # Weights can change within a reply: (first token, version) for each stretch.
    versions: list[tuple[int, int]] = field(default_factory=list)
    end_reason: str | None = None  # "finished", "stop" or "truncated"
    # The positions at which the constraint overruled the model.
    forced: list[int] = field(default_factory=list)
    # The experts that each token was sent to: [tokens read, layers, experts per token].
    routes: np.ndarray = field(default_factory=lambda: np.empty(0))
    rankings: list[Ranking] = field(default_factory=list)  # if the request has `top_logprobs`
    notices: list[str] = field(default_factory=list)  # for the user
    extras: dict[str, Any] = field(default_factory=dict)  # results of optional methods, by name

    def __post_init__(self) -> None:
        # Each generation has a generator of its own, so that its neighbours do not change it.
        self.random = random.Random(self.request.seed)
        self._draws: list[float] = []
        beginning = self.request.beginning
        if beginning is not None:
            self.tokens = list(beginning.tokens)
            self.logprobs = list(beginning.logprobs)
            self.versions = list(beginning.versions)
            self.extras = copy.deepcopy(beginning.extras)

    @property
    def tokens_left(self) -> int:
        """Return how many more tokens the request allows."""
        return self.request.max_tokens - len(self.tokens)

    def next_draw(self) -> float:
        """Return the uniform number that decides the next token. Asking again gives the same."""
        position = len(self.tokens)
        while len(self._draws) <= position:
            self._draws.append(self.random.random())
        return self._draws[position]

    def add_routes(self, routes: np.ndarray) -> None:
        """Record the routes of further tokens. Earlier ones keep theirs, even if computed again."""
        if len(self.routes):
            routes = np.concatenate([self.routes, routes])
        self.routes = routes


@dataclass(frozen=True)
class StopChecker:
    """Decides when a generation ends. Every engine uses it, so that they all agree."""

    end_tokens: Collection[int]
    decode: Callable[[Sequence[int]], str]

    def append(self, generation: Generation, token: int, logprob: float, version: int) -> None:
        """Add a token that this version of the weights sampled, and set any `end_reason`."""
        if not generation.versions or generation.versions[-1][1] != version:
            generation.versions.append((len(generation.tokens), version))
        generation.tokens.append(token)
        generation.logprobs.append(logprob)

        if token in self.end_tokens:
            generation.end_reason = "finished"
        elif self._has_stop_string(generation):
            generation.end_reason = "stop"
        elif generation.tokens_left == 0:
            generation.end_reason = "truncated"

    def _has_stop_string(self, generation: Generation) -> bool:
        for string in generation.request.stop:
            # A token is at least one byte long, so the string cannot begin any further back.
            tail = generation.tokens[-len(string.encode()) - 1 :]
            if string in self.decode(tail):
                return True
        return False


class Engine(Protocol):
    """Samples replies to many requests at once, under one version of the weights at a time."""

    version: Version | None
    takes_constraints: bool

    @property
    def busy(self) -> bool:
        """Return whether any generation is unfinished."""

    @property
    def saturated(self) -> bool:
        """Return whether there is more to do than a few long stragglers."""

    def generate(self, request: Request) -> Generation:
        """Queue a request. Its result fills as the engine steps."""

    def step(self) -> list[Generation]:
        """Do a little work, and return the generations that it finished."""

    def abort(self, generation: Generation) -> None:
        """Stop working on a generation."""

    def load(self, version: Version) -> None:
        """Switch to new weights. Running generations go on under them."""

    def flush(self) -> None:
        """Empty the KV cache."""

    def sleep(self) -> None:
        """Make room for a learner on the same device: free what the next step can rebuild."""


def is_saturating(running: Collection[Generation]) -> bool:
    """Return whether these generations are many, or are all about to end."""
    if len(running) > STRAGGLERS:
        return True
    most_left = max((generation.tokens_left for generation in running), default=0)
    return 0 < most_left <= LAST_TOKENS
