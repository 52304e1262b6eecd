"""What a task is handed: a thin client of the recorder, which owns rendering and tokens."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from treadle.errors import LimitReached
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.messages import Prompt, as_messages, checked_prompt
from treadle.tasks.rewards.scores import Turn
from treadle.tasks.scratch import work_folder

if TYPE_CHECKING:
    from treadle.tasks.tools.box import Toolbox

DEFAULT_MAX_TURNS = 8
BAD_CALL = "Error: the tool call could not be read. Write it exactly in the format that was described."

Ask = Callable[[ChatRequest], Future[Reply]]  # from any thread


class Address(NamedTuple):
    base_url: str
    api_key: str


class Link(Protocol):
    """An episode's host."""

    def ask(self, request: ChatRequest) -> Future[Reply]: ...

    def wait(self, coroutine: Coroutine[Any, Any, Reply]) -> Any:
        """Its result in a plain task, and itself in an `async` one."""

    def listen(self, ask: Ask) -> AbstractContextManager[Address]: ...


class Episode:
    """One attempt at one row. Every model call made through it is trained with the reward that the task returns."""

    model = "treadle"  # the gateway takes any name

    def __init__(self, link: Link, resources: AsyncExitStack, *, training: bool, turn_limit: int | None) -> None:
        """`resources` is closed when the episode ends."""
        self._link, self._resources, self._turn_limit = link, resources, turn_limit
        self.training = training  # false in evaluation
        self.max_turns = turn_limit or DEFAULT_MAX_TURNS
        self.replies: list[Reply] = []  # of every call so far, the gateway's included
        self.logged: dict[str, Any] = {}
        self.blunder: str | None = None  # what the policy did in its latest call that may make a task raise
        self._asked_at: list[float] = []
        self._replied_at: list[float] = []

    def chat(self, messages: Prompt, *, max_tokens: int | None = None, stop: str | Sequence[str] = ()) -> Any:
        """Make one model call and return its `Reply`. Await it in an `async def` task.

        `max_tokens` can lower the recipe's limit, and `stop` adds to its stop strings. Raises `LimitReached` when
        the context is full or the episode has made `max_calls` calls.
        """
        return self._link.wait(self._call(_request(messages, max_tokens, stop)))

    def run(
        self,
        messages: Prompt,
        tools: Sequence[Any] = (),
        max_turns: int | None = None,
        stop_tools: Collection[Any] = (),
        *,
        max_tokens: int | None = None,
        tool_timeout: float = 30,
        tool_output: int = 4000,
    ) -> Any:
        """Call the model, and the tools that it asks for, until it asks for none. Return the last `Reply`.

        `tools` are functions and `treadle.MCP` servers. A call to one of `stop_tools` ends the loop too, and so does
        the last of `max_turns` calls. A tool gets `tool_timeout` seconds, and the model `tool_output` characters.
        """
        if max_turns is not None and max_turns < 1:
            raise ValueError(f"max_turns must be at least 1, not {max_turns!r}")
        turns = min(filter(None, (max_turns, self._turn_limit)), default=DEFAULT_MAX_TURNS)
        return self._link.wait(self._run(messages, tools, turns, stop_tools, max_tokens, tool_timeout, tool_output))

    async def _run(
        self,
        messages: Prompt,
        tools: Sequence[Any],
        turns: int,
        stop_tools: Collection[Any],
        max_tokens: int | None,
        timeout: float,
        output_limit: int,
    ) -> Reply:
        toolkit = await self._toolbox.open(tools, stop_tools, timeout, output_limit)
        self.logged = {"tool_calls": 0, "tool_errors": 0} | self.logged
        while True:
            reply = await self._call(_request(messages, max_tokens, (), tools=toolkit.schemas))
            turns -= 1
            is_bad, stops = reply.end_reason == "bad_tool_call", toolkit.stops(reply.tool_calls)
            if not (reply.tool_calls or is_bad):
                return reply
            if not (turns or stops):
                reply.end_reason = self.blunder = "max_turns"
                return reply
            self.blunder = None  # what a tool raises is not the policy's doing
            results = await toolkit.answer(reply.tool_calls, self.logged)
            messages = [*reply.messages, *([{"role": "user", "content": BAD_CALL}] if is_bad else results)]
            if stops:
                reply.end_reason, reply.messages = "stop_tool", as_messages(messages)
                return reply

    def log(self, **values: Any) -> None:
        """Record diagnostics with the episode. Numbers are also averaged into the metrics, as `log/NAME`."""
        self.logged.update(values)

    @property
    def base_url(self) -> str:
        """For OpenAI's clients. Anthropic's take it without the final `/v1`."""
        return self._address.base_url

    @property
    def api_key(self) -> str:
        return self._address.api_key

    @cached_property
    def folder(self) -> Path:
        """Empty at first, and removed when the episode ends."""
        return self._resources.enter_context(work_folder())

    @cached_property
    def _address(self) -> Address:
        return self._resources.enter_context(self._link.listen(self._ask))

    @cached_property
    def _toolbox(self) -> "Toolbox":
        from treadle.tasks.tools.box import Toolbox  # most tasks need not import what it does

        return Toolbox(self._resources)

    async def _call(self, request: ChatRequest) -> Reply:
        return await asyncio.wrap_future(self._ask(request))

    def _ask(self, request: ChatRequest) -> Future[Reply]:
        future = self._link.ask(request)
        if request.max_tokens != 0:
            self._asked_at.append(time.monotonic())
            future.add_done_callback(partial(self._hear, request))
        return future

    def _hear(self, request: ChatRequest, future: Future[Reply]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self.blunder = str(error) if isinstance(error, LimitReached) else None
            return
        self.replies.append(reply := future.result())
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


def _request(messages: Prompt, max_tokens: int | None, stop: str | Sequence[str], **more: Any) -> ChatRequest:
    try:
        prompt = json.loads(json.dumps(checked_prompt(messages), default=str))  # plain data, for the trainer
    except ValueError as error:
        raise ValueError(f"the prompt given to the episode {error}") from None
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise ValueError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
    return ChatRequest(prompt, max_tokens, stops, **more)
