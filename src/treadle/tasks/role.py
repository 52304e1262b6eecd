"""One voice in an episode: a thin client of the recorder, which owns rendering and tokens."""

import asyncio
import json
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.tasks.chat import Address, ChatRequest, Reply
from treadle.tasks.messages import Prompt, checked_prompt
from treadle.tasks.mistakes import Mistake
from treadle.tasks.state import EpisodeState

DEFAULT_MAX_TURNS = 8
BAD_CALL = (
    "Error: the tool call could not be read. Write it exactly in the format that was described."
)
NAME = r"\w[\w-]{0,60}"  # of a role or a policy, which metrics and folders are called after

_using_tools = ContextVar[int | None]("the reply whose tool calls are running", default=None)


class Role:
    """Its calls are compared with the same role's in the row's other episodes."""

    model = "treadle"  # the gateway takes any name

    def __init__(self, state: EpisodeState, name: str, parent: "Role | None") -> None:
        self._state, self._name, self._parent = state, name, parent
        self._children: dict[str, Role] = {}

    @property
    def name(self) -> str:
        """Empty for the episode itself."""
        return self._name

    def role(self, name: str) -> "Role":
        """A member of the team. One that is asked of another role is recorded as that role's sub-agent."""
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            raise ValueError(
                f"a role cannot be called {name!r:.80}. Use letters, digits, dashes and underscores"
            )
        return self._children.setdefault(name, Role(self._state, name, self))

    @property
    def reward(self) -> float | None:
        """Set it to give all of the episode's calls in this role another reward than the one that the task returns."""
        return self._state.role_rewards.get(self.name)

    @reward.setter
    def reward(self, value: float | None) -> None:
        self._state.role_rewards[self.name] = value

    def chat(
        self, messages: Prompt, *, max_tokens: int | None = None, stop: str | Sequence[str] = ()
    ) -> Any:
        """Make one model call and return its `Reply`. Await it in an `async def` task.

        `max_tokens` can lower the recipe's limit, and `stop` adds to its stop strings. Raises `LimitReached` when
        the context is full or the episode has made `max_calls` calls.
        """
        return self._state.wait(self._call(_request(messages, max_tokens, stop)))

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
        state = self._state
        turns = min(filter(None, (max_turns, state.turn_limit)), default=DEFAULT_MAX_TURNS)

        async def converse(messages: Prompt, turns: int) -> Reply:
            toolkit = await state.toolbox.open(tools, stop_tools, tool_timeout, tool_output)
            while True:
                reply = await self._call(_request(messages, max_tokens, (), tools=toolkit.schemas))
                turns -= 1
                is_bad, stops = reply.end_reason == "bad_tool_call", toolkit.stops(reply.tool_calls)
                if not (reply.tool_calls or is_bad):
                    return reply
                if not (turns or stops):
                    reply.end_reason = "max_turns"
                    state.mistake = Mistake("max_turns", reply.text)
                    return reply
                state.mistake = None  # what a tool raises is not the policy's doing
                before = _using_tools.set(reply.index)
                try:
                    results = await toolkit.answer(reply.tool_calls)
                finally:
                    _using_tools.reset(before)
                messages = [
                    *reply.messages,
                    *([{"role": "user", "content": BAD_CALL}] if is_bad else results),
                ]
                if stops:
                    reply.end_reason, reply.messages = "stop_tool", messages
                    return reply

        return state.wait(converse(messages, turns))

    @property
    def base_url(self) -> str:
        """For OpenAI's clients. Anthropic's take it without the final `/v1`."""
        return self._address.base_url

    @property
    def api_key(self) -> str:
        return self._address.api_key

    @cached_property
    def _address(self) -> Address:
        return self._state.resources.enter_context(self._state.listen(self._ask))

    async def _call(self, request: ChatRequest) -> Reply:
        return await asyncio.wrap_future(self._ask(request))

    def _ask(self, request: ChatRequest) -> Future[Reply]:
        if request.role not in ("", self.name):  # a client named it as its model
            return self.role(request.role)._ask(request)
        if (caller := _using_tools.get()) is None:
            caller = self._state.latest.get(self._parent)
        return self._state.send(self, replace(request, role=self.name, caller=caller))


def _request(
    messages: Prompt, max_tokens: int | None, stop: str | Sequence[str], **more: Any
) -> ChatRequest:
    try:
        prompt = json.loads(
            json.dumps(checked_prompt(messages), default=str)
        )  # plain data, for the trainer
    except ValueError as error:
        raise ValueError(f"the prompt given to the episode {error}") from None
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise ValueError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
    return ChatRequest(prompt, max_tokens, stops, **more)
