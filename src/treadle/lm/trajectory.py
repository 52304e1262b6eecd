"""A language group's payload: its episodes, each a list of model calls exactly as they were sampled."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from statistics import mode
from typing import Any

from pydantic import TypeAdapter

from treadle.runtime.groups import Codec, Group, Lease
from treadle.tasks.messages import Message
from treadle.tasks.rewards.scores import Failure, Turn

DEMONSTRATED = "demonstrated"  # the end reason of a call that was not sampled
UNNAMED = "episode"  # what metrics call the role of the episode's own calls
FILTERED = "filtered"  # why a group is dropped when `keep` leaves nothing of it


class Origin(StrEnum):
    SAMPLED = "sampled"
    OLDER = "older"  # sampled for this group, in part by older weights on purpose
    REPLAYED = "replayed"  # from an earlier group
    SUPERVISED = "supervised"  # imitated
    FOREIGN = "foreign"  # from another run of a swarm


@dataclass(frozen=True, eq=False)
class Call:
    """One model call. Its `tokens` are what the learner trains, after the very `context` that they followed."""

    context: list[int]
    tokens: list[int]
    logprobs: list[float]
    versions: list[tuple[int, int]]  # (first token, version) of each stretch
    end_reason: str
    forced: list[int] = field(
        default_factory=list
    )  # the places of tokens that a constraint chose, which carry no loss
    routes: str = ""  # the experts that each token was sent to; see `routing.encode_routes`
    temperature: float = 1.0  # that it was sampled at
    role: str = ""
    caller: int | None = None  # the place of the call that set this role to work
    policy: str = ""  # that played the role, where a run has several
    is_frozen: bool = False  # that policy
    images: list[str] = field(default_factory=list)  # data URLs, for the context's negative ids
    seed: str = ""  # of its random draws
    witnesses: list[list[float]] = field(
        default_factory=list
    )  # for each token, if its sampling was checkable
    is_foreign: bool = False  # its log-probabilities are another model's, or it has none

    @property
    def sampled_here(self) -> bool:
        """Say whether this run sampled it. If not, `logprobs` are another model's, or empty."""
        return not self.is_foreign

    @property
    def chosen(self) -> list[bool]:
        forced = set(self.forced)
        return [place not in forced for place in range(len(self.tokens))]

    @property
    def neg_logprobs(self) -> list[float]:
        """Of the chosen tokens. Their mean is an unbiased estimate of the entropy that training changes."""
        pairs = () if self.is_frozen else zip(self.logprobs, self.chosen, strict=False)
        return [-logprob for logprob, chosen in pairs if chosen]

    @property
    def token_versions(self) -> list[int]:
        ends = [*(first for first, _ in self.versions[1:]), len(self.tokens)]
        return [
            version
            for (first, version), end in zip(self.versions, ends, strict=True)
            for _ in range(first, end)
        ]


@dataclass
class Trajectory:
    """What is kept of one episode."""

    calls: list[Call] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # of the last call, with its reply
    reward: float | None = None  # None, with a `failure`, if the episode is excluded
    failure: Failure | None = None
    parts: dict[str, float] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    advantage: float | None = None  # set by the learner
    given_advantage: float | None = None  # where there is no group to compare it with
    turns: dict[int, Turn] = field(default_factory=dict)  # by call
    role_rewards: dict[str, float] = field(
        default_factory=dict
    )  # of those that do not get `reward`
    role_advantages: dict[str, float | None] = field(
        default_factory=dict
    )  # with roles, `advantage` stays None
    had_loss: dict[str, list[bool]] = field(
        default_factory=dict
    )  # by role, for each of its calls; set by the learner
    conversations: dict[int, list[Message]] = field(
        default_factory=dict
    )  # of roles' calls that no later one continues
    task: str = ""  # its name in a mix
    notices: list[str] = field(default_factory=list)  # for the user, who is told each once
    origin: Origin = Origin.SAMPLED
    hinted: bool = False  # it had help
    drafted: int = 0  # tokens that a draft foretold
    # What strategies make of it. Its `reward` is logged as it was.
    shaping: float = 0.0  # added to the reward that its advantage comes from
    masked: bool = False  # it counts for the others' advantages, and has no loss
    left_out: bool = False  # it does not count either

    @property
    def is_rollout(self) -> bool:
        return self.origin in (Origin.SAMPLED, Origin.OLDER)

    @property
    def counts(self) -> bool:
        return not self.failure and (self.reward is not None or self.given_advantage is not None)

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(call.role for call in self.calls))

    def reward_of(self, role: str) -> float | None:
        return self.role_rewards.get(role, self.reward)

    @property
    def tokens(self) -> int:
        return sum(len(call.tokens) for call in self.calls)


@cache
def codec() -> Codec:
    adapter: TypeAdapter[list[Trajectory] | None] = TypeAdapter(list[Trajectory] | None)
    return Codec(adapter.dump_python, adapter.validate_python)


def group_of(
    lease: Lease, episodes: list[Trajectory], dropped: str | None = None, unfinished: int = 0
) -> Group:
    """`unfinished` counts the tokens of calls that were cut short."""
    bounded = [episode for episode in episodes if episode.origin != Origin.OLDER]
    versions = [
        version for episode in bounded for call in episode.calls for _, version in call.versions
    ]
    reasons = [episode.failure.reason for episode in episodes if episode.failure]
    dropped = dropped or (mode(reasons) if len(reasons) == len(episodes) else None)
    length = (sum(episode.tokens for episode in episodes) + unfinished) / len(episodes)
    return Group(lease, min(versions, default=lease.version), episodes, dropped, length)


def trajectories(group: Group) -> list[Trajectory]:
    """Empty for a group that was dropped before it had any."""
    return group.payload or []


def scored(group: Group) -> list[Trajectory]:
    """Empty for a group that was cut short: those of its episodes that ended in time would be a biased few."""
    is_whole = group.dropped in (None, FILTERED)
    return [episode for episode in trajectories(group) if is_whole and episode.counts]


def kept(group: Group) -> list[Trajectory]:
    """What the learner sees."""
    return [episode for episode in scored(group) if not episode.left_out]
