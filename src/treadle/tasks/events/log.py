"""Keeps an episode's events in order, and the contracts that the task has asked to check."""

import copy
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.errors import LimitReached
from treadle.tasks.chat import Reply
from treadle.tasks.events.contracts import Contract, first_breaking, matchers_of
from treadle.tasks.events.kinds import Event, Message, ToolCall
from treadle.tasks.functions import name_of, user_traceback
from treadle.tasks.rewards.scores import Failure

# A metric is called after each contract.
CONTRACT_NAME_PATTERN = r"\w[\w-]{0,60}"
MOST_CONTRACTS = 100


class CheckedContract(NamedTuple):
    """A contract, and what is added to the reward of the reply that breaks it."""

    holds: Contract
    turn_reward: float | None


class EventLog:
    """Records events from any thread: the task's, a tool's or the gateway's."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.contracts: dict[str, CheckedContract] = {}  # by name
        # The first error of a contract or a hook. It excludes the episode, even if it is caught.
        self.failure: Failure | None = None
        self.lock = threading.RLock()
        # The names of all tools that the model was offered, and the functions that `run` was given.
        self.tool_names: set[str] = set()
        self.tool_functions: list[Any] = []
        # The steps of each reply's tool calls, by the reply's index.
        self._tool_steps: dict[int, list[int]] = {}

    def add(self, kind: type[Event], role: str, call: int | None, **fields: Any) -> int:
        """Record an event, and return its step."""
        with self.lock:
            step = len(self.events)
            self.events.append(kind(step, role, call, **fields))
        return step

    def add_reply(self, role: str, reply: Reply) -> None:
        """Record a reply, and right after it the tool calls that it asks for."""
        with self.lock:
            self.add(Message, role, reply.index, text=reply.text, end_reason=reply.end_reason)
            steps = []
            for call in reply.tool_calls:
                # The task may change the reply in place.
                arguments = copy.deepcopy(call.arguments)
                steps.append(
                    self.add(ToolCall, role, reply.index, name=call.name, arguments=arguments)
                )
            self._tool_steps[reply.index] = steps

    def tool_calls_of(self, reply: Reply) -> list[ToolCall]:
        """Return the event of each of a reply's tool calls, as it stands now."""
        events = [self.events[step] for step in self._tool_steps[reply.index]]
        return [event for event in events if isinstance(event, ToolCall)]

    def complete(self, step: int, **fields: Any) -> None:
        """Fill in what came of a tool call."""
        with self.lock:
            self.events[step] = replace(self.events[step], **fields)

    def broken(self, names: Sequence[str]) -> dict[str, Event]:
        """Return the first event that breaks each of these contracts, for those that are broken."""
        events = tuple(self.events)
        breaking = {}
        for name in names:
            with self.excluding_on_error("contract"):
                self._refuse_to_call_a_tool(name)
                event = first_breaking(self.contracts[name].holds, events)
            if event is not None:
                breaking[name] = event
        return breaking

    def _refuse_to_call_a_tool(self, name: str) -> None:
        contract = self.contracts[name].holds
        functions: list[Callable[..., Any]] = [contract]
        functions += [matcher.matches for matcher in matchers_of(contract)]
        for function in functions:
            if function in self.tool_functions:
                tool = name_of(function)
                raise TypeError(
                    f"the contract {name} would run the tool {tool}. "
                    f"To pick its calls, write for example events.never({tool})"
                )

    @contextmanager
    def excluding_on_error(self, reason: str) -> Iterator[None]:
        """Keep an exception of the block as the episode's failure, and raise it again."""
        try:
            yield
        except LimitReached:
            # A hook may call the model, and the policy has used up the calls.
            raise
        except Exception as error:
            if self.failure is None:
                self.failure = Failure(reason, user_traceback(error))
            raise


class Events(Sequence[Event]):
    """An episode's events so far, in order. It grows while the episode runs."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    def __len__(self) -> int:
        return len(self._log.events)

    def __getitem__(self, index: Any) -> Any:
        return self._log.events[index]

    def __repr__(self) -> str:
        return repr(self._log.events)

    def check(self, *, turn_reward: float | None = None, **contracts: Contract) -> dict[str, Event]:
        """Return the first event that breaks each contract, by name, for those that are broken.

        The contracts are checked again when the episode ends, and that outcome is stored with it.
        `turn_reward` is then added to the reward of each reply that was the first to break one.
        """
        if turn_reward is not None and not math.isfinite(turn_reward):
            raise ValueError(f"turn_reward must be a finite number, not {turn_reward!r}")
        if len(self._log.contracts | contracts) > MOST_CONTRACTS:
            raise ValueError(f"an episode can have {MOST_CONTRACTS} contracts. Join some of them")
        for name, contract in contracts.items():
            if not re.fullmatch(CONTRACT_NAME_PATTERN, name):
                raise ValueError(
                    f"a contract cannot be called {name!r:.80}. "
                    "Use letters, digits, dashes and underscores"
                )
            if not callable(contract):
                raise TypeError(
                    f"the contract {name} must be a function (event, earlier), not {contract!r:.80}"
                )
            reward = turn_reward
            if reward is None and name in self._log.contracts:
                reward = self._log.contracts[name].turn_reward
            self._log.contracts[name] = CheckedContract(contract, reward)
        return self._log.broken(list(contracts))
