"""What a worker is told about a group, besides its row. Strategies plan by changing this."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.trajectory import Origin
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example

# Given an engine's request and its number within the episode, from 1, adds to its `extras`.
RequestHook = Callable[[Request, int], None]


@dataclass
class PresampledReply:
    """A reply that was sampled elsewhere, or the beginning of one. It is scored like any other."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # As in `Call`. If it is empty, all tokens count as being of the lease's version.
    versions: list[tuple[int, int]] = field(default_factory=list)
    origin: str = Origin.SAMPLED
    # Its end reason if the tokens run out where the model would have gone on. With None, the
    # engine samples the rest.
    early_end_reason: str | None = "truncated"
    extras: dict[str, Any] = field(default_factory=dict)  # as in `Call`
    # In a task, the `call_key` of the call that it answers. If that never comes, it is not used.
    call_key: str = ""

    @property
    def is_whole(self) -> bool:
        """Say whether it is sure to need no further tokens."""
        return self.early_end_reason is not None


def call_key(role: str, context: Sequence[int]) -> str:
    """Return a short text by which the same call is known again in another episode."""
    return hashlib.sha256(f"{role} {list(context)}".encode()).hexdigest()[:16]


@dataclass
class EpisodeSpec:
    """The plan for one episode."""

    number: int  # within the group; it seeds the episode
    presampled: PresampledReply | None = None  # in place of sampling
    # What optional methods ask of this episode, as JSON by name. See `extras`.
    extras: dict[str, Any] = field(default_factory=dict)
    # In a task, the replies to the calls that come before that of `presampled`.
    repeated: list[PresampledReply] = field(default_factory=list)


@dataclass
class GroupSpec:
    """The plan for one row's episodes."""

    episodes: list[EpisodeSpec]
    # Questions, with their answers, that lead up to the row's own.
    chain: list[tuple[str, Any]] = field(default_factory=list)
    # The least reward that counts as a success.
    pass_threshold: float = 1.0
    # A reply to imitate, in place of sampling.
    solution: str | None = None
    # Replies to imitate that are also given a reward, as sampled ones would be.
    written: list[str] = field(default_factory=list)
    # What optional methods ask of each of the episodes.
    extras: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, size: int, *, pass_threshold: float = 1.0) -> "GroupSpec":
        """Return the usual plan for a group of that size."""
        return cls([EpisodeSpec(number) for number in range(size)], pass_threshold=pass_threshold)

    @property
    def needs_sampling(self) -> bool:
        """Say whether an engine has anything to do for the group."""
        if self.solution is not None or self.written:
            return False
        replies = [episode.presampled for episode in self.episodes]
        return not all(reply and reply.is_whole for reply in replies)


@dataclass
class EpisodeSetup:
    """How one episode starts. The worker fills it in, and the spec's extras may then change it."""

    example: Example  # what a task is given
    chat: ChatRequest  # what the model is asked, where there is no task
    epoch: int  # part of the seed
    sampling: Sampling
    hinted: bool
    request_hooks: list[RequestHook] = field(default_factory=list)
