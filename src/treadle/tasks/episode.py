"""What a task is handed."""

import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from treadle.errors import LimitReached
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.rewards.scores import Turn
from treadle.tasks.role import DEFAULT_MAX_TURNS, Address, Ask, Role
from treadle.tasks.scratch import work_folder

if TYPE_CHECKING:
    from treadle.tasks.tools.box import Toolbox


class Link(Protocol):
    """An episode's host."""

    def ask(self, request: ChatRequest) -> Future[Reply]: ...

    def wait(self, coroutine: Coroutine[Any, Any, Reply]) -> Any:
        """Its result in a plain task, and itself in an `async` one."""

    def listen(self, ask: Ask) -> AbstractContextManager[Address]: ...


class Episode(Role):
    """One attempt at one row. Its model calls, and its roles', are trained with the reward that the task returns."""

    def __init__(self, link: Link, resources: AsyncExitStack, *, training: bool, turn_limit: int | None) -> None:
        """`resources` is closed when the episode ends."""
        super().__init__(self, "", None)
        self._link, self._resources, self._turn_limit = link, resources, turn_limit
        self.training = training  # false in evaluation
        self.max_turns = turn_limit or DEFAULT_MAX_TURNS
        self.replies: list[Reply] = []  # of every call so far, the gateway's included
        self.logged: dict[str, Any] = {}
        self.role_rewards: dict[str, float | None] = {}
        self.blunder: str | None = None  # what the policy did in its latest call that may make a task raise
        self._asked_at: list[float] = []
        self._replied_at: list[float] = []

    def log(self, **values: Any) -> None:
        """Record diagnostics with the episode. Numbers are also averaged into the metrics, as `log/NAME`."""
        self.logged.update(values)

    @cached_property
    def folder(self) -> Path:
        """Empty at first, and removed when the episode ends."""
        return self._resources.enter_context(work_folder())

    @cached_property
    def _toolbox(self) -> "Toolbox":
        from treadle.tasks.tools.box import Toolbox  # most tasks need not import what it does

        return Toolbox(self._resources)

    def _send(self, role: Role, request: ChatRequest) -> Future[Reply]:
        future = self._link.ask(request)
        if request.max_tokens != 0:
            self._asked_at.append(time.monotonic())
            future.add_done_callback(partial(self._hear, role, request))
        return future

    def _hear(self, role: Role, request: ChatRequest, future: Future[Reply]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self.blunder = str(error) if isinstance(error, LimitReached) else None
            return
        self.replies.append(reply := future.result())
        role._latest = reply.index
        self._replied_at.append(time.monotonic())
        if any(call.name not in request.tool_names for call in reply.tool_calls):
            self.blunder = "unknown tool"
        else:  # a client may raise on a reply that was cut off, but `chat` hands it over like any other
            is_broken = reply.end_reason in ("truncated", "bad_tool_call") and (request.tools or request.id)
            self.blunder = reply.end_reason if is_broken else None

    def turns(self) -> dict[int, Turn]:
        """By call: its reward, and how long its action took until the next call or now."""
        moments = [*self._asked_at, time.monotonic()]
        return {
            reply.index: Turn(reply.reward, min(moment for moment in moments if moment >= replied) - replied)
            for reply, replied in zip(self.replies, self._replied_at, strict=False)
        }
