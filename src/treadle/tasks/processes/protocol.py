"""What passes between the trainer and the host of users' code."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from treadle.errors import BadRequest, LimitReached
from treadle.tasks.chat import ChatRequest, Listen, Reply
from treadle.tasks.data.rows import Row
from treadle.tasks.rewards.calling import RewardRequest, Signature
from treadle.tasks.rewards.scores import Failure, Score
from treadle.tasks.settings import Function

Outcome = Reply | LimitReached | BadRequest


class Entry(NamedTuple):
    key: str  # "reward" or "task"
    function: Function
    options: dict[str, Any]


@dataclass(frozen=True)
class Program:
    """The functions that a host loads."""

    entries: list[Entry]
    listen: Listen | None = None


@dataclass(frozen=True)
class RewardSpec:
    """How one task's episodes get their reward. The numbers are places in the program."""

    task: int | None = None
    rewards: list[int] = field(default_factory=list)  # with a task, they judge what it left
    names: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    failure_reward: float = 0.0

    def pass_threshold(self, threshold: float | None) -> float:
        """The least reward that is a success: full marks, unless the user says otherwise."""
        return (
            math.fsum(max(0, weight) for weight in self.weights) if threshold is None else threshold
        )


@dataclass(frozen=True)
class TaskRequest:
    row: Row
    training: bool
    turn_limit: int | None = None
    scorer: RewardSpec = field(default_factory=RewardSpec)
    judging: RewardRequest | None = None  # for the scorer's rewards, without a completion yet


@dataclass(frozen=True)
class Start:
    job: int
    function: int  # an index into the program
    request: RewardRequest | TaskRequest


@dataclass(frozen=True)
class Answer:
    job: int
    call: str
    reply: Outcome


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Loaded:
    signatures: list[Signature]
    error: str | None = None


@dataclass(frozen=True)
class Free:
    """The job that was started last has ended or is waiting, so the host can take another."""


@dataclass(frozen=True)
class Retire:
    """The host has a thread that it cannot stop, so its process should end once its jobs have."""


@dataclass(frozen=True)
class Chat:
    job: int
    call: str
    request: ChatRequest


@dataclass(frozen=True)
class Restarted:
    """The job lost its process and starts again; forget its model calls."""

    job: int


@dataclass(frozen=True)
class Done:
    job: int
    results: list[Score | Failure] | Failure  # one for each completion, or one failure for them all


Command = Start | Answer | Cancel
Event = Chat | Restarted | Done


class Pool(Protocol):
    """Runs jobs. Each that is not cancelled ends with exactly one `Done`."""

    signatures: list[Signature]

    def send(self, command: Command) -> None: ...

    def poll(self, wait: float) -> list[Event]:
        """What has happened, waiting up to `wait` seconds if nothing has."""

    def close(self) -> None: ...
