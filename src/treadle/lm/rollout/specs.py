"""What a worker is told about a group, besides its row."""

from dataclasses import dataclass, field
from typing import Any

from treadle.lm.trajectory import Origin


@dataclass
class PresampledReply:
    """A reply that was sampled elsewhere. It is scored like any other."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[tuple[int, int]] = field(default_factory=list)  # by default the lease's
    origin: Origin = Origin.SAMPLED


@dataclass
class EpisodeSpec:
    """One episode."""

    number: int  # within the group; it seeds the episode
    hint: str = ""  # follows the prompt. A task finds it in row["hint"]
    lead: str = ""  # the reply's given beginning
    draft: list[int] = field(
        default_factory=list
    )  # a guess at the first reply, which can only save time
    given: PresampledReply | None = None  # in place of sampling


@dataclass
class GroupSpec:
    members: list[EpisodeSpec]
    temperature: float | None = None  # in place of the run's
    seed_epoch: int | None = None  # whose random draws are used again
    older_share: float = 0.0  # of the model calls, which the oldest weights at hand answer
    chain: list[tuple[str, Any]] = field(
        default_factory=list
    )  # questions and answers that lead up to the row's own
    pass_threshold: float = 1.0  # the reward that counts as a success
    solution: str | None = None  # imitated in place of sampling

    @property
    def needs_sampling(self) -> bool:
        return self.solution is None and not all(member.given for member in self.members)

    @classmethod
    def of(cls, episodes: int, **more: Any) -> "GroupSpec":
        return cls([EpisodeSpec(number) for number in range(episodes)], **more)
