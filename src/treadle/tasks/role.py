"""How a task calls the model: once with `chat`, in a loop with tools with `run`, or over HTTP.

A role only sends messages and receives replies. The trainer renders them and records their tokens.
"""

import asyncio
import json
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.errors import LimitReached
from treadle.tasks.chat import Address, ChatRequest, Reply, Schema
from treadle.tasks.events import kinds
from treadle.tasks.events.notes import Notes
from treadle.tasks.messages import Message, Prompt, checked_prompt
from treadle.tasks.mistakes import Mistake
from treadle.tasks.state import EpisodeState
from treadle.tasks.tools.hooks import Hook, apply_hooks
from treadle.tasks.tools.runner import ToolRunner

DEFAULT_MAX_TURNS = 8
BAD_CALL_MESSAGE = (
    "Error: the tool call could not be read. Write it exactly in the format that was described."
)
# The name of a role or a policy must match this, because metrics and folders are called after it.
ROLE_NAME_PATTERN = r"\w[\w-]{0,60}"

# Within a tool, this is the index of the reply that called the tool.
_calling_reply: ContextVar[int | None] = ContextVar("calling_reply", default=None)


class Role:
    """One agent in an episode. Its calls are compared with the same role's in the row's group."""

    model = "treadle"  # for HTTP clients, though the gateway takes any name

    def __init__(self, state: EpisodeState, name: str, parent: "Role | None") -> None:
        self._state = state
        self._name = name
        self._parent = parent
        self._children: dict[str, Role] = {}
        self._hooks: list[Hook] = []
        self._is_spawned = False

    @property
    def name(self) -> str:
        """The role's name, which is empty for the episode itself."""
        return self._name

    def role(self, name: str) -> "Role":
        """Return the role with this name. A role of a role is recorded as its sub-agent."""
        if not (isinstance(name, str) and re.fullmatch(ROLE_NAME_PATTERN, name)):
            raise ValueError(
                f"a role cannot be called {name!r:.80}. Use letters, digits, dashes and underscores"
            )
        return self._children.setdefault(name, Role(self._state, name, parent=self))

    @property
    def reward(self) -> float | None:
        """Set this to give the role's calls another reward than the one that the task returns."""
        return self._state.role_rewards.get(self.name)

    @reward.setter
    def reward(self, value: float | None) -> None:
        self._state.role_rewards[self.name] = value

    def chat(
        self, messages: Prompt, *, max_tokens: int | None = None, stop: str | Sequence[str] = ()
    ) -> Any:
        """Make one model call and return its `Reply`. Await it in an `async def` task.

        `max_tokens` can lower the recipe's limit, and `stop` adds to its stop strings. Raises
        `LimitReached` when the context is full or the episode has made `max_calls` calls.
        """
        request = _checked_request(messages, max_tokens, stop=stop)
        return self._state.wait(self._call_model(request))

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
        """Call the model and the tools it asks for, until it asks for none. Return its last reply.

        `tools` are functions and `treadle.MCP` servers. A call to one of `stop_tools` ends the loop
        too, and so does the last of `max_turns` calls. A tool gets `tool_timeout` seconds, and the
        model reads `tool_output` characters of its result. Await it in an `async def` task.
        """
        if max_turns is not None and max_turns < 1:
            raise ValueError(f"max_turns must be at least 1, not {max_turns!r}")
        limits = [limit for limit in (max_turns, self._state.turn_limit) if limit]
        turn_limit = min(limits, default=DEFAULT_MAX_TURNS)

        async def run_with_tools() -> Reply:
            runner = await self._state.tools.runner(
                tools, stop_tools, timeout=tool_timeout, output_limit=tool_output
            )
            try:
                reply = await self._tool_loop(messages, runner, turn_limit, max_tokens)
            except LimitReached:
                self._record(kinds.Stop, of="loop", reason="limit")
                raise
            self._state.log.add(
                kinds.Stop, self.name, reply.index, of="loop", reason=reply.end_reason
            )
            return reply

        return self._state.wait(run_with_tools())

    def before_tool(self, hook: Hook) -> Hook:
        """Have `hook(call)` decide on each tool call of this role and of its sub-agents.

        It returns None to allow the call, returns other arguments to rewrite it, or raises
        `ToolError` to block it. It may be `async`, and this method may be used as a decorator.
        """
        if not callable(hook):
            raise TypeError(f"a hook must be a function of a tool call, not {hook!r:.80}")
        self._hooks.append(hook)
        return hook

    @cached_property
    def notes(self) -> Notes:
        """The notes that all of the episode's roles share, with the versions that this one read."""
        return Notes(self._state.notes, self._state.log, self._record)

    def log_message(self, to: "Role | str", text: str) -> None:
        """Record as an event that the task passes a text from this role to another."""
        name = to.name if isinstance(to, Role) else str(to)
        self._record(kinds.Message, text=str(text), to=name)

    def log_aggregate(self, replies: Iterable[Reply], result: Any) -> None:
        """Record as an event that this role made one result of several replies."""
        sources = tuple(reply.index for reply in replies)
        text = result.text if isinstance(result, Reply) else str(result)
        self._record(kinds.Aggregate, sources=sources, result=text)

    @property
    def base_url(self) -> str:
        """The gateway's address for OpenAI's clients. Anthropic's take it without the `/v1`."""
        return self._address.base_url

    @property
    def api_key(self) -> str:
        """The key for `base_url`, which works until the episode ends."""
        return self._address.api_key

    @cached_property
    def _address(self) -> Address:
        """An address at the gateway. It is opened on first use, since most tasks need none."""
        return self._state.resources.enter_context(self._state.listen(self._ask_from_outside))

    async def _tool_loop(
        self, messages: Prompt, runner: ToolRunner, turns_left: int, max_tokens: int | None
    ) -> Reply:
        while True:
            request = _checked_request(messages, max_tokens, tools=runner.schemas)
            reply = await self._call_model(request)
            turns_left -= 1

            is_unreadable = reply.end_reason == "bad_tool_call"
            if not reply.tool_calls and not is_unreadable:
                return reply
            if turns_left == 0 and not runner.has_stop_tool(reply.tool_calls):
                return self._out_of_turns(reply)

            results = await self._run_tools(runner, reply)
            if is_unreadable:
                results = [{"role": "user", "content": BAD_CALL_MESSAGE}]
            messages = [*reply.messages, *results]
            events = self._state.log.tool_calls_of(reply)
            if runner.has_stop_tool([call for call in events if call.verdict != "blocked"]):
                reply.end_reason = "stop_tool"
                reply.messages = messages
                return reply
            if turns_left == 0:
                return self._out_of_turns(reply)

    def _out_of_turns(self, reply: Reply) -> Reply:
        reply.end_reason = "max_turns"
        self._state.mistake = Mistake("max_turns", reply.text)
        return reply

    async def _run_tools(self, runner: ToolRunner, reply: Reply) -> list[Message]:
        # What a tool raises is not the policy's doing.
        self._state.mistake = None
        token = _calling_reply.set(reply.index)
        try:
            events = await apply_hooks(self._all_hooks(), reply, self._state.log)
            return await runner.run(reply.tool_calls, events)
        finally:
            _calling_reply.reset(token)

    async def _call_model(self, request: ChatRequest) -> Reply:
        return await asyncio.wrap_future(self._ask(request))

    def _ask_from_outside(self, request: ChatRequest) -> Future[Reply]:
        """Send a request of the gateway, which calls this within its own thread's event loop."""
        if request.role not in ("", self.name):
            # An HTTP client has named a sub-agent as its model.
            return self.role(request.role)._ask_from_outside(request)
        agent = self._state.outside_agent
        agent.record_results(request)
        hooks = self._all_hooks()
        if not hooks or request.max_tokens == 0:
            return self._ask(request)
        # The hooks run on the gateway's loop, since a blocking client holds up the task's.
        asking = agent.ask_with_hooks(request, hooks, self._call_model)
        return asyncio.run_coroutine_threadsafe(asking, asyncio.get_running_loop())

    def _ask(self, request: ChatRequest) -> Future[Reply]:
        """Send a request in this role's name."""
        self._spawn()
        return self._state.send(self, replace(request, role=self.name, caller=self._caller()))

    def _caller(self) -> int | None:
        """Return the index of the reply that set this role to work."""
        caller = _calling_reply.get()
        if caller is None:
            return self._state.last_reply_index.get(self._parent)
        return caller

    def _all_hooks(self) -> list[Hook]:
        """Return the role's hooks and then its ancestors', which so have the last word."""
        if self._parent is None:
            return list(self._hooks)
        return [*self._hooks, *self._parent._all_hooks()]

    def _spawn(self) -> None:
        """Record that the parent sets this role to work, if this is the first time."""
        with self._state.log.lock:
            if self._parent is None or self._is_spawned:
                return
            self._is_spawned = True
            self._parent._spawn()
            self._state.log.add(kinds.Spawn, self._parent.name, self._caller(), child=self.name)

    def _record(self, kind: type[kinds.Event], **fields: Any) -> None:
        """Record an event with the reply that called the running tool, or the role's latest."""
        self._spawn()
        call = _calling_reply.get()
        own_calls = [reply.index for reply in self._state.replies if reply.role == self.name]
        if call not in own_calls:
            call = self._state.last_reply_index.get(self)
        self._state.log.add(kind, self.name, call, **fields)


def _checked_request(
    messages: Prompt,
    max_tokens: int | None,
    *,
    stop: str | Sequence[str] = (),
    tools: tuple[Schema, ...] = (),
) -> ChatRequest:
    try:
        # The trainer cannot unpickle the user's classes, so only plain data may reach it.
        prompt = json.loads(json.dumps(checked_prompt(messages), default=str))
    except ValueError as error:
        raise ValueError(f"the prompt given to the episode {error}") from None
    stop_strings = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stop_strings):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise ValueError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
    return ChatRequest(prompt, max_tokens=max_tokens, stop=stop_strings, tools=tools)
