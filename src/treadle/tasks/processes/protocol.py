"""What passes between the trainer and the host of users' code."""

from dataclasses import dataclass
from typing import Any, Protocol

from treadle.errors import LimitReached
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import ChatRequest, Reply
from treadle.tasks.rewards.calling import RewardRequest, Signature
from treadle.tasks.rewards.scores import Failure, Score
from treadle.tasks.settings import Function


@dataclass(frozen=True)
class Program:
    """The functions that a host loads."""

    key: str  # "reward" or "task"
    functions: list[Function]
    options: list[dict[str, Any]]
    failure_reward: float


@dataclass(frozen=True)
class TaskRequest:
    row: Row
    training: bool


@dataclass(frozen=True)
class Start:
    job: int
    function: int  # an index into the program
    request: RewardRequest | TaskRequest


@dataclass(frozen=True)
class Answer:
    job: int
    call: str
    reply: Reply | LimitReached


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
