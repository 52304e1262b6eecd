"""What travels around the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Metrics = dict[str, Any]

TRAIN = "train"
PROBE = "<probe>"  # the split of a short rollout that only shows whether sampler and learner agree

# Reasons for dropping a group that the runtime knows. Domains add their own.
STALE, TIMED_OUT = "stale", "group_timeout"
DROPPED_AS_STALE = f"dropped/{STALE}"  # the metric
LOST = "lost"  # with its worker. It is never counted as dropped, because its work is leased again


class Work(NamedTuple):
    """One row to roll out: of a data set, or one of a control run's cohorts or evaluation episodes."""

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
    version: int  # the newest that was published when the lease was granted
    deadline: float
    order: int = 0  # the work's place in the run, which it keeps when it is leased again
    losses: int = 0  # of earlier leases for the same work
    note: Any = field(
        default=None, compare=False
    )  # what else the worker needs, if it is not in the data


@dataclass
class Group:
    """The unit of experience. The runtime reads the header; only the domain reads the payload."""

    lease: Lease
    oldest_version: int
    payload: Any = None
    dropped: str | None = None  # why it cannot be used
    length: float = 0.0  # of an episode on average, as far as it got
    workers: list[str] = field(default_factory=list)  # the remote ones that sampled it


class Rejection(NamedTuple):
    """What a remote worker's answer comes to, if not a group."""

    lease: Lease
    why: str  # continues "its answer ..."
    failed: Group | None = None  # its group, if the answer is sound and the fault may be the row's


class Codec(NamedTuple):
    """Turns a domain's payloads into JSON values and back, for checkpoints."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Annotation(Protocol):
    """What a learner worked out about one group, such as its episodes' advantages."""

    def write_into(self, payload: Any) -> None:
        """Copy it into the driver's own payload, for the episode log and the source to read."""


@dataclass(frozen=True)
class Update:
    """The result of a learner's step."""

    metrics: Metrics
    annotations: Mapping[int, Annotation] = field(default_factory=dict)  # by lease id


@dataclass(frozen=True)
class Batch:
    """A step's groups, and those that were dropped while it filled."""

    groups: list[Group]
    dropped: list[Group]

    @property
    def ended(self) -> list[Group]:
        return self.groups + self.dropped
