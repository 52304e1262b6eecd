"""One model call, as it travels between a task or the gateway and whatever plays the model."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.tasks.messages import Message, Prompt

Schema = dict[str, Any]  # JSON Schema

THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True)
class ToolCall:
    """The model's request to call one tool."""

    id: str
    name: str
    arguments: dict[str, Any]

    def in_message(self) -> dict[str, Any]:
        """Return the call as an item of an assistant message's `tool_calls`."""
        return {
            "type": "function",
            "id": self.id,
            "function": {"name": self.name, "arguments": self.arguments},
        }

    def answered(self, text: str) -> Message:
        """Return the tool message that answers the call with this text."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}


class TokenLogprob(NamedTuple):
    """A token of a reply, with its log-probability under the distribution that was sampled."""

    utf8: bytes  # this may be only a part of a character
    logprob: float
    # The likeliest tokens at its position, in falling order.
    likeliest: tuple["TokenLogprob", ...] = ()


@dataclass
class Reply:
    """The result of a model call."""

    text: str
    # The conversation so far, this reply included.
    messages: list[Message]
    # "finished", "stop", "truncated" or "bad_tool_call". `run` adds "stop_tool" and "max_turns".
    end_reason: str
    tool_calls: list[ToolCall] = field(default_factory=list)
    # A task sets this to credit a single turn.
    reward: float | None = None
    # The id of the HTTP response, if the call came through the gateway.
    id: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The stop string that ended the reply, if one did.
    stop_string: str | None = None
    # The call's place among the episode's calls, as `episodes.db` lists them.
    index: int = 0
    # The role that made the call.
    role: str = ""
    # True if the chat template opened the thoughts, so that `text` lacks their opening tag.
    starts_in_thoughts: bool = False
    # What the model's chat template writes before the thoughts, and before the answer.
    thought_marks: tuple[str, str] = THINK_TAGS
    # The reply as the model wrote it, if its tool calls have been taken out of `text`.
    text_with_calls: str = ""
    # Only a request with `top_logprobs` gets these.
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def reasoning(self) -> str:
        """The thoughts, if they have been taken out of `text`."""
        if not self.messages:
            return ""
        return self.messages[-1].get("reasoning_content") or ""


@dataclass(frozen=True)
class ChatRequest:
    """What the model is asked in one call. It holds text, and no token ids."""

    prompt: Prompt
    # With 0, nothing is sampled, and the prompt's tokens are only counted.
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    # Each has the form that `tool_schema` returns.
    tools: tuple[Schema, ...] = ()
    # If there are names here, the reply must call one of those tools.
    must_call: tuple[str, ...] = ()
    # The reply may call one tool at most.
    one_call: bool = False
    # The reply's text must be JSON that fits this schema, unless the reply calls a tool.
    json_schema: Schema | None = None
    # If the last message is the assistant's, the reply continues it instead of following it.
    continues: bool = True
    # A client's sampling settings, which only a server that does not learn obeys.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # The id of the HTTP response, if the call came through the gateway.
    id: str = ""
    # With a number, the reply has `logprobs`, with that many of the likeliest tokens for each.
    top_logprobs: int | None = None
    # Is called with the prompt's length, from any thread, once the call is going to be sampled.
    on_accepted: Callable[[int], None] | None = field(default=None, compare=False)
    # What the gateway has to tell the user about the client's request.
    notices: tuple[str, ...] = ()
    # A prefill: text that stands where the reply begins, and is part of its context.
    lead: str = ""
    role: str = ""
    # The index of the reply that set this role to work.
    caller: int | None = None
    # The policy that plays the role, where a run has several, and whether it is frozen.
    policy: str = ""
    is_frozen: bool = False
    # The row's system message, which replaces the recipe's.
    system: str = ""
    # The row's variables for the chat template.
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def with_system(self, messages: list[Message]) -> list[Message]:
        """Return the messages with the row's system message first, unless they have one."""
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def tool_names(self) -> list[str]:
        """The names of the tools that the model is offered."""
        return [tool["function"]["name"] for tool in self.tools]


class Address(NamedTuple):
    """What an HTTP client needs to reach one role of one episode through the gateway."""

    base_url: str
    api_key: str


# Starts a model call, from any thread.
Ask = Callable[[ChatRequest], Future[Reply]]
# Opens an address at this process's gateway, whose requests go to the given `Ask`.
Listen = Callable[[Ask], AbstractContextManager[Address]]


def tool_schema(name: str, description: str | None, parameters: Schema | None) -> Schema:
    """Describe a tool in the form of Chat Completions, which chat templates take too."""
    if not parameters:
        parameters = {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": parameters},
    }
