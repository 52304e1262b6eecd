"""What an episode and its roles share with their host, out of a task's sight."""

import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from treadle.errors import LimitReached
from treadle.tasks.chat import Ask, ChatRequest, Listen, Reply
from treadle.tasks.mistakes import Mistake
from treadle.tasks.rewards.scores import Turn

if TYPE_CHECKING:
    from treadle.tasks.tools.box import Toolbox


@dataclass
class EpisodeState:
    ask: Ask
    listen: Listen
    wait: Callable[
        [Coroutine[Any, Any, Reply]], Any
    ]  # gives its result in a plain task, and itself in an `async` one
    resources: AsyncExitStack  # closed when the episode ends
    turn_limit: int | None
    replies: list[Reply] = field(default_factory=list)
    latest: dict[object, int] = field(
        default_factory=dict
    )  # by speaker: the index of its last reply
    logged: dict[str, Any] = field(default_factory=dict)
    role_rewards: dict[str, float | None] = field(default_factory=dict)
    mistake: Mistake | None = None  # of the policy, in its latest call
    _asked_at: list[float] = field(default_factory=list)
    _replied_at: list[float] = field(default_factory=list)

    @cached_property
    def toolbox(self) -> "Toolbox":
        from treadle.tasks.tools.box import Toolbox  # most tasks need not import what it does

        return Toolbox(self.resources, self.logged)

    def send(self, speaker: object, request: ChatRequest) -> Future[Reply]:
        future = self.ask(request)
        if request.max_tokens != 0:
            self._asked_at.append(time.monotonic())
            future.add_done_callback(partial(self._hear, speaker, request))
        return future

    def _hear(self, speaker: object, request: ChatRequest, future: Future[Reply]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self.mistake = Mistake(str(error)) if isinstance(error, LimitReached) else None
            return
        self.replies.append(reply := future.result())
        self.latest[speaker] = reply.index
        self._replied_at.append(time.monotonic())
        unknown_tools = tuple(
            call.name for call in reply.tool_calls if call.name not in request.tool_names
        )
        # A client may raise on a reply that was cut off, but `chat` hands it over like any other.
        is_broken = reply.end_reason in ("truncated", "bad_tool_call") and (
            request.tools or request.id
        )
        if unknown_tools:
            self.mistake = Mistake("unknown tool", reply.text, unknown_tools)
        elif is_broken:
            self.mistake = Mistake(reply.end_reason, reply.text)
        else:
            self.mistake = None

    def turns(self) -> dict[int, Turn]:
        """By call: its reward, and how long its action took until the next call or now."""
        moments = [*self._asked_at, time.monotonic()]
        return {
            reply.index: Turn(
                reply.reward, min(moment for moment in moments if moment >= replied) - replied
            )
            for reply, replied in zip(self.replies, self._replied_at, strict=False)
        }
