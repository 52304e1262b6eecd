"""How a task calls the model: once with `chat`, in a loop with tools with `run`, or over HTTP.

A role only sends messages and receives replies. The trainer renders them and records their tokens.
"""

import asyncio
import json
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.tasks.chat import Address, ChatRequest, Reply, Schema
from treadle.tasks.messages import Message, Prompt, checked_prompt
from treadle.tasks.mistakes import Mistake
from treadle.tasks.state import EpisodeState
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
            return await self._tool_loop(messages, runner, turn_limit, max_tokens)

        return self._state.wait(run_with_tools())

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
        return self._state.resources.enter_context(self._state.listen(self._ask))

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
            calls_stop_tool = runner.has_stop_tool(reply.tool_calls)
            if turns_left == 0 and not calls_stop_tool:
                reply.end_reason = "max_turns"
                self._state.mistake = Mistake("max_turns", reply.text)
                return reply

            results = await self._run_tools(runner, reply)
            if is_unreadable:
                results = [{"role": "user", "content": BAD_CALL_MESSAGE}]
            messages = [*reply.messages, *results]
            if calls_stop_tool:
                reply.end_reason = "stop_tool"
                reply.messages = messages
                return reply

    async def _run_tools(self, runner: ToolRunner, reply: Reply) -> list[Message]:
        # What a tool raises is not the policy's doing.
        self._state.mistake = None
        token = _calling_reply.set(reply.index)
        try:
            return await runner.run(reply.tool_calls)
        finally:
            _calling_reply.reset(token)

    async def _call_model(self, request: ChatRequest) -> Reply:
        return await asyncio.wrap_future(self._ask(request))

    def _ask(self, request: ChatRequest) -> Future[Reply]:
        """Send a request in this role's name. The gateway calls this too, from its thread."""
        if request.role not in ("", self.name):
            # An HTTP client has named a sub-agent as its model.
            return self.role(request.role)._ask(request)
        caller = _calling_reply.get()
        if caller is None:
            caller = self._state.last_reply_index.get(self._parent)
        return self._state.send(self, replace(request, role=self.name, caller=caller))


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
