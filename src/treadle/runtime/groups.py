"""What travels around the loop."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Metrics = dict[str, Any]

TRAIN = "train"


class Work(NamedTuple):
    """One row to roll out."""

    split: str  # TRAIN, or the name of an evaluation set
    row: int
    epoch: int


@dataclass(frozen=True)
class Lease:
    """Permission to roll out one piece of work, until a deadline."""

    id: int
    work: Work
    version: int  # the newest when the lease was granted
    deadline: float


@dataclass(frozen=True)
class Group:
    """The unit of experience. The runtime reads the header; only the domain reads the payload."""

    lease: Lease
    oldest_version: int
    payload: Any = None
    dropped: str | None = None  # why it cannot be used


@dataclass(frozen=True)
class Batch:
    """A step's groups, and those that were dropped while it filled."""

    groups: list[Group]
    dropped: list[Group]

    @property
    def ended(self) -> list[Group]:
        return self.groups + self.dropped
