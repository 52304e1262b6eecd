"""How a reward or a task runs in another process, and the messages that pass.

Users' code may block, hang or crash, so the trainer does not call it. It sends commands to a
`Pool`, and polls that for events. The usual pool is a `Supervisor`, which keeps child processes.
In each of them a `Host` loads the same `Program`, and runs jobs. A job is one call of one function.

A reward is given finished completions, so its job is two messages. A task decides what the model
is asked. The model stays with the trainer, so each model call is a round trip:

    rollout worker                                host, in a child process
          | --- Start(job, RewardRequest) ---------> |   reward(completion, ...)
          | <-- Done(job, a score a completion) ---- |

          | --- Start(job, TaskRequest) -----------> |   task(episode, row) begins
          | <-- Chat(job, call, request) ----------- |   episode.chat(...) waits
          | --- Answer(job, call, reply) ----------> |   ... and returns; any number of times
          | <-- Done(job, [score]) ----------------- |   the task has returned its reward

Only text crosses in a model call. The trainer keeps the token ids that it will train on.

A job that raises, runs out of time or crashes still ends with `Done`, which then holds a `Failure`.
If its process dies while it holds other jobs too, the job runs again, after `Restarted`. The worker
drops a job with `Cancel`. `Loaded`, `Free` and `Retire` go from a host to its pool, and no further.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from treadle.errors import BadRequest, LimitReached
from treadle.tasks.chat import ChatRequest, Listen, Reply
from treadle.tasks.data.rows import Row
from treadle.tasks.rewards.calling import RewardRequest, Signature
from treadle.tasks.rewards.scores import Failure, Score
from treadle.tasks.settings import Function

# The end of a model call: a reply, or an error that is raised in the task.
Outcome = Reply | LimitReached | BadRequest


class FunctionSpec(NamedTuple):
    """A reward or a task as the user named it, with its fixed keyword arguments."""

    kind: str  # "reward" or "task"
    function: Function
    options: dict[str, Any]


@dataclass(frozen=True)
class Program:
    """The functions that every host loads. Messages refer to them by their index."""

    functions: list[FunctionSpec]
    # Gives an episode an address at the gateway, for agents that call the model over HTTP.
    listen: Listen | None = None


@dataclass(frozen=True)
class RewardSpec:
    """How one task's episodes get their reward. `task` and `rewards` are indices in the program."""

    task: int | None = None
    # If `task` is set too, it runs an agent's command line, and these score the result.
    rewards: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    failure_reward: float = 0.0

    def pass_threshold(self, threshold: float | None) -> float:
        """Return the least reward that is a success: the user's `threshold`, or else full marks."""
        if threshold is not None:
            return threshold
        return math.fsum(max(0, weight) for weight in self.weights)


@dataclass(frozen=True)
class TaskRequest:
    """What a task needs to run one episode."""

    row: Row
    training: bool
    turn_limit: int | None = None
    reward_spec: RewardSpec = field(default_factory=RewardSpec)
    # For the rewards that score a command's result. It has no completion yet.
    reward_request: RewardRequest | None = None


# Commands go from the rollout worker to a pool.


@dataclass(frozen=True)
class Start:
    """Call one of the program's functions. The sender chooses a `job` number that is not in use."""

    job: int
    function: int
    request: RewardRequest | TaskRequest


@dataclass(frozen=True)
class Answer:
    """The model's answer to the `Chat` with the same `call`."""

    job: int
    call: str
    reply: Outcome


@dataclass(frozen=True)
class Accepted:
    """A `Chat` that came through the gateway is being sampled, so its response may begin."""

    job: int
    call: str
    prompt_tokens: int


@dataclass(frozen=True)
class Cancel:
    """Stop a job whose result is no longer wanted."""

    job: int


Command = Start | Accepted | Answer | Cancel

# Events come back from the pool.


@dataclass(frozen=True)
class Chat:
    """A task calls the model, and waits for an `Answer`."""

    job: int
    call: str
    request: ChatRequest


@dataclass(frozen=True)
class Restarted:
    """The job lost its process and starts again, so its model calls so far must be forgotten."""

    job: int


@dataclass(frozen=True)
class Done:
    """The job has ended, with one result for each completion, or one failure for them all."""

    job: int
    results: list[Score | Failure] | Failure


Event = Chat | Restarted | Done

# A host also tells its pool about itself.


@dataclass(frozen=True)
class Loaded:
    """A child's first message: the signatures of the functions, or why they did not load."""

    signatures: list[Signature]
    error: str | None = None


@dataclass(frozen=True)
class Free:
    """The job that was started last has ended or is waiting, so the host can take another."""


@dataclass(frozen=True)
class Retire:
    """The host has a thread that it cannot stop, so its process should end once its jobs have."""


HostMessage = Chat | Done | Free | Retire


class Pool(Protocol):
    """Runs jobs. Each job that is not cancelled ends with exactly one `Done`."""

    signatures: list[Signature]  # of the program's functions

    def send(self, command: Command) -> None:
        """Queue a command, without waiting for it to be carried out."""

    def poll(self, wait: float) -> list[Event]:
        """Return the events since the last poll, waiting up to `wait` seconds if there are none."""

    def close(self) -> None:
        """Stop all jobs, and end any processes that ran them."""
