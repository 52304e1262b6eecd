"""What an episode and its roles share with their host, out of a task's sight."""

import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from treadle.errors import LimitReached
from treadle.tasks.chat import Ask, ChatRequest, Listen, Reply
from treadle.tasks.events.log import EventLog
from treadle.tasks.events.notes import Note
from treadle.tasks.mistakes import Mistake
from treadle.tasks.rewards.scores import Turn
from treadle.tasks.tools.outside import OutsideAgent
from treadle.tasks.tools.runner import EpisodeTools


class EpisodeState:
    """Sends an episode's model calls, and keeps what is needed to score the episode afterwards."""

    def __init__(
        self,
        *,
        ask: Ask,
        listen: Listen,
        wait: Callable[[Coroutine[Any, Any, Reply]], Any],
        resources: AsyncExitStack,
        turn_limit: int | None,
    ) -> None:
        """Begin an episode, at whose end the host closes `resources`.

        `wait` returns a coroutine's result in a `def` task, and the coroutine in an `async` one.
        """
        self._ask = ask
        self.listen = listen
        self.wait = wait
        self.resources = resources
        self.turn_limit = turn_limit

        self.replies: list[Reply] = []
        self.last_reply_index: dict[object, int] = {}  # by `Role`
        self.logged: dict[str, Any] = {}
        self.role_rewards: dict[str, float | None] = {}
        # What the policy did wrong in its latest call, if anything.
        self.mistake: Mistake | None = None
        self.log = EventLog()
        self.notes: dict[str, Note] = {}  # by name
        self.outside_agent = OutsideAgent(self.log)
        self.tools = EpisodeTools(resources, self.logged, self.log)
        self._request_times: list[float] = []
        self._reply_times: list[float] = []

    def send(self, role: object, request: ChatRequest) -> Future[Reply]:
        """Start a model call, and record its reply when that comes."""
        future = self._ask(request)
        only_counts_tokens = request.max_tokens == 0
        if only_counts_tokens:
            return future
        self._request_times.append(time.monotonic())
        self.log.tool_names.update(request.tool_names)
        # The caller gets a second future, so that it never has a reply that is not yet recorded.
        recorded: Future[Reply] = Future()
        recorded.add_done_callback(lambda _: future.cancel())
        future.add_done_callback(partial(self._on_reply, role, request))
        future.add_done_callback(partial(_pass_on, recorded))
        return recorded

    def turns(self) -> dict[int, Turn]:
        """Return each call's reward and the seconds that its action took, by the call's index.

        An action lasts from the reply until the next call, or until now.
        """
        action_ends = [*self._request_times, time.monotonic()]
        turns = {}
        for reply, start in zip(self.replies, self._reply_times, strict=False):
            end = min(moment for moment in action_ends if moment >= start)
            turns[reply.index] = Turn(reply.reward, end - start)
        return turns

    def _on_reply(self, role: object, request: ChatRequest, future: Future[Reply]) -> None:
        if future.cancelled():
            return
        error = future.exception()
        if isinstance(error, LimitReached):
            self.mistake = Mistake(str(error))
        elif error is not None:
            self.mistake = None
        else:
            reply = future.result()
            self.replies.append(reply)
            self.last_reply_index[role] = reply.index
            self._reply_times.append(time.monotonic())
            self.mistake = _mistake_in(reply, request)
            self.log.add_reply(request.role, reply)
            if request.id:
                self.outside_agent.expect_results(reply)


def _pass_on(target: Future[Reply], source: Future[Reply]) -> None:
    # This error means that the target was cancelled.
    with suppress(InvalidStateError):
        if source.cancelled():
            target.cancel()
        elif source.exception() is not None:
            target.set_exception(source.exception())
        else:
            target.set_result(source.result())


def _mistake_in(reply: Reply, request: ChatRequest) -> Mistake | None:
    unknown_tools = [call.name for call in reply.tool_calls if call.name not in request.tool_names]
    if unknown_tools:
        return Mistake("unknown tool", reply.text, tuple(unknown_tools))

    # `chat` hands over a broken reply like any other. But a caller that expects a tool call may
    # raise on it, and so may an HTTP client, whose requests have an id.
    caller_may_raise = bool(request.tools or request.id)
    if caller_may_raise and reply.end_reason in ("truncated", "bad_tool_call"):
        return Mistake(reply.end_reason, reply.text)
    return None
