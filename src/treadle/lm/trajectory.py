"""The payload of a language group: its episodes, each with its model calls exactly as sampled."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from statistics import mode
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from treadle.runtime.extensions import with_extensions
from treadle.runtime.groups import Codec, Group, Lease
from treadle.tasks.messages import Message, text_with_calls
from treadle.tasks.rewards.scores import Failure, StoredEvent, Turn

DEMONSTRATED = "demonstrated"  # the end reason of a call that was not sampled
UNNAMED = "episode"  # what metrics call the role of the episode's own calls
FILTERED = "filtered"  # why a group is dropped when `keep` leaves nothing of it


class Origin(StrEnum):
    """Where an episode comes from. The staleness bound applies only to sampled ones."""

    SAMPLED = "sampled"
    REPLAYED = "replayed"  # from an earlier group
    SUPERVISED = "supervised"  # a transcript to imitate


class OriginTraits(NamedTuple):
    """What follows from an episode's origin. An optional method may add an origin with its own."""

    # The metric that counts such episodes, if any does.
    metric: str = ""
    # True if this run sampled it for this very group, so that its reward measures the policy.
    is_rollout: bool = False
    # False if its calls' log-probabilities are not the trained policy's, or are missing.
    has_own_logprobs: bool = True
    # The extra that a group's spec must have for a remote worker to report this origin.
    allowed_by: str = ""


ORIGINS = with_extensions(
    "origin",
    {
        Origin.SAMPLED: OriginTraits(is_rollout=True),
        Origin.REPLAYED: OriginTraits(metric="replayed"),
        Origin.SUPERVISED: OriginTraits(metric="supervised", has_own_logprobs=False),
    },
)


@dataclass(frozen=True, eq=False)
class Call:
    """One model call. The learner trains its `tokens`, after the very `context` they followed."""

    context: list[int]
    tokens: list[int]
    # The sampler's log-probability of each token.
    logprobs: list[float]
    # Weights can change within a reply: (first token, version) for each stretch.
    versions: list[tuple[int, int]]
    end_reason: str
    # The positions of the tokens that a constraint chose. They carry no loss.
    forced: list[int] = field(default_factory=list)
    # The experts that each token was sent to. See `routing.encode_routes`.
    routes: str = ""
    temperature: float = 1.0
    role: str = ""
    # The index of the call that delegated to this role.
    caller: int | None = None
    # The policy that played the role, where a run has several, and whether it is frozen.
    policy: str = ""
    is_frozen: bool = False
    # The data URLs of the images that the context's negative ids stand for.
    images: list[str] = field(default_factory=list)
    seed: str = ""
    # What the engine returned for optional methods, as JSON by name. See `rollout.extras`.
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def chosen(self) -> list[bool]:
        """Say for each token whether the model chose it, and no constraint."""
        forced = set(self.forced)
        return [position not in forced for position in range(len(self.tokens))]

    @property
    def neg_logprobs(self) -> list[float]:
        """Return minus each chosen token's log-probability, unless the policy is frozen.

        Their mean is an unbiased estimate of the entropy that training changes.
        """
        if self.is_frozen:
            return []
        pairs = zip(self.logprobs, self.chosen, strict=False)
        return [-logprob for logprob, is_chosen in pairs if is_chosen]

    @property
    def token_versions(self) -> list[int]:
        """Return the version of the weights that sampled each token."""
        ends = [first for first, _ in self.versions[1:]]
        ends.append(len(self.tokens))
        versions: list[int] = []
        for (first, version), end in zip(self.versions, ends, strict=True):
            versions += [version] * (end - first)
        return versions


@dataclass
class Trajectory:
    """All that is kept of one episode."""

    calls: list[Call] = field(default_factory=list)
    # The last call's conversation, with its reply.
    messages: list[Message] = field(default_factory=list)
    # An excluded episode has a failure and no reward.
    reward: float | None = None
    failure: Failure | None = None
    # Each reward function's value, and what the user's code logged.
    parts: dict[str, float] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    # The rewards of single calls, by index, and of the roles that do not get `reward`.
    turns: dict[int, Turn] = field(default_factory=dict)
    role_rewards: dict[str, float] = field(default_factory=dict)
    # With roles: the conversation of each call that no later one continues, by index.
    conversations: dict[int, list[Message]] = field(default_factory=dict)
    # The trained model's last reply that a frozen policy's call has followed.
    reply_before_frozen: Message | None = None
    # What happened in a task, step by step.
    events: list[StoredEvent] = field(default_factory=list)
    # Its task's name in a mix.
    task: str = ""
    # Messages for the user, who is told each once.
    notices: list[str] = field(default_factory=list)
    origin: str = Origin.SAMPLED
    # True if it had help, so that its reward does not measure the policy.
    hinted: bool = False
    # True if it was only sampled because the group's earlier episodes had failed.
    is_retry: bool = False
    # True if its first tokens were chosen to differ from those episodes'.
    is_branch: bool = False
    # An advantage to use as it is, where there is no group to compare the episode with.
    given_advantage: float | None = None

    # Strategies set these three. `shaping` is added to the reward for the advantage only. A masked
    # episode has no loss, but counts for the others' advantages. One that is left out does neither.
    shaping: float = 0.0
    masked: bool = False
    left_out: bool = False

    # The learner's annotation sets these three. With roles, `advantage` stays None.
    advantage: float | None = None
    role_advantages: dict[str, float | None] = field(default_factory=dict)
    had_loss: dict[str, list[bool]] = field(default_factory=dict)  # for each call of each role

    @property
    def traits(self) -> OriginTraits:
        """Return what follows from its origin."""
        return _traits_of(self.origin)

    @property
    def measures_policy(self) -> bool:
        """Say whether its reward is an unbiased sample of what the policy gets on its row."""
        return self.traits.is_rollout and not (self.hinted or self.is_retry)

    @property
    def is_scored(self) -> bool:
        """Say whether it has a reward or an advantage to learn from."""
        if self.failure:
            return False
        return self.reward is not None or self.given_advantage is not None

    @property
    def is_truncated(self) -> bool:
        """Say whether any of its replies was cut off at the token limit."""
        return any(call.end_reason == "truncated" for call in self.calls)

    @property
    def roles(self) -> list[str]:
        """Return the roles that made its calls, in the order of their first."""
        return list(dict.fromkeys(call.role for call in self.calls))

    @property
    def last_reply(self) -> str:
        """Return the trained model's last reply, with any calls to tools. It may have made none."""
        if self.calls and self.calls[-1].is_frozen:
            return text_with_calls(self.reply_before_frozen) if self.reply_before_frozen else ""
        return text_with_calls(self.messages[-1]) if self.messages else ""

    def reward_of(self, role: str) -> float | None:
        """Return a role's own reward, or else the episode's."""
        return self.role_rewards.get(role, self.reward)

    @property
    def tokens(self) -> int:
        """Count the tokens of all its replies."""
        return sum(len(call.tokens) for call in self.calls)


@cache
def _traits_of(origin: str) -> OriginTraits:
    return ORIGINS[origin]


@cache
def codec() -> Codec:
    """Return what turns a group's payload into JSON values and back."""
    adapter: TypeAdapter[list[Trajectory] | None] = TypeAdapter(list[Trajectory] | None)
    return Codec(adapter.dump_python, adapter.validate_python)


def group_of(
    lease: Lease, episodes: list[Trajectory], dropped: str | None = None, unfinished: int = 0
) -> Group:
    """Return a lease's episodes as a group. `unfinished` counts the tokens of aborted calls."""
    versions: list[int] = []
    for episode in episodes:
        if episode.origin == Origin.SAMPLED:
            versions += [version for call in episode.calls for _, version in call.versions]
    oldest_version = min(versions, default=lease.version)

    failures = [episode.failure.reason for episode in episodes if episode.failure]
    if not dropped and len(failures) == len(episodes):
        dropped = mode(failures)

    tokens = sum(episode.tokens for episode in episodes) + unfinished
    return Group(lease, oldest_version, episodes, dropped, length=tokens / len(episodes))


def trajectories(group: Group) -> list[Trajectory]:
    """Return all of a group's episodes. One that was dropped early may have none."""
    return group.payload or []


def scored(group: Group) -> list[Trajectory]:
    """Return the episodes that have a score.

    A group that was cut short has none, since those that ended in time would be a biased few.
    """
    if group.dropped not in (None, FILTERED):
        return []
    return [episode for episode in trajectories(group) if episode.is_scored]


def kept(group: Group) -> list[Trajectory]:
    """Return the episodes that the learner sees."""
    return [episode for episode in scored(group) if not episode.left_out]
