"""The records that travel around the loop: work, leases, groups, batches and updates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Metrics = dict[str, Any]

TRAIN = "train"
# The split of the rows that choose the model, and decide when a run stops.
VALIDATION = "validation_rows"
# The split of a short rollout that only shows whether sampler and learner agree.
PROBE = "<probe>"

# The runtime's reasons for dropping a group. Domains add their own.
STALE = "stale"
TIMED_OUT = "group_timeout"
# A group that was lost with its worker is not counted as dropped, because it is leased again.
LOST = "lost"

# The metric that counts stale groups.
DROPPED_AS_STALE = f"dropped/{STALE}"


class Work(NamedTuple):
    """One thing to roll out: a row of data, a group of environments, or an evaluation episode."""

    split: str  # TRAIN, PROBE, or the name of an evaluation set
    row: int
    epoch: int

    def __str__(self) -> str:
        return f"{self.split} row {self.row + 1}"


@dataclass(frozen=True)
class Lease:
    """Permission to roll out one piece of work, until a deadline."""

    id: int
    work: Work
    # The newest version of the weights that was published when the lease was granted.
    version: int
    # In seconds, on the buffer's clock.
    deadline: float
    # The work's place in the run, which it keeps when it is leased again.
    order: int = 0
    # How many earlier leases for the same work were lost with their workers.
    times_lost: int = 0
    # The row itself, so that a worker needs no copy of the data.
    example: Any = field(default=None, compare=False)
    # How to roll the work out, where that is not the usual way. Only the domain reads it: for
    # a language model it is a `GroupSpec`.
    note: Any = field(default=None, compare=False)


@dataclass
class Group:
    """The unit of experience: all that was sampled for one lease.

    The runtime reads the other fields, and only the domain reads the payload.
    """

    lease: Lease
    # The oldest version of the weights that sampled any of it. Staleness is counted from this.
    oldest_version: int
    payload: Any = None
    # Why it cannot be trained on, if it cannot.
    dropped: str | None = None
    # The mean length of its episodes as far as they got, in tokens or environment steps.
    length: float = 0.0
    # The names of the remote workers that sampled it.
    workers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    """A step's groups, and those that were dropped while it filled."""

    groups: list[Group]
    dropped: list[Group]

    @property
    def ended(self) -> list[Group]:
        """Return all of its groups, whether they are trained on or not."""
        return self.groups + self.dropped


class Annotation(Protocol):
    """What a learner worked out about one group, such as its episodes' advantages."""

    def write_into(self, payload: Any) -> None:
        """Copy it into the driver's own payload, for the episode log and the source to read."""


@dataclass(frozen=True)
class Update:
    """The result of a learner's step."""

    metrics: Metrics
    annotations: Mapping[int, Annotation] = field(default_factory=dict)  # by lease id


class Rejection(NamedTuple):
    """A remote worker's answer that did not pass its checks."""

    lease: Lease
    why: str  # continues "its answer ..."
    # The answer as a group, if it is well formed and the failure may be the row's own fault.
    failed: Group | None = None


class Codec(NamedTuple):
    """Turns a domain's payloads into JSON values and back, for checkpoints."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
