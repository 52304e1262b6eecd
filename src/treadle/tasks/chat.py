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
    id: str
    name: str
    arguments: dict[str, Any]

    def in_message(self) -> dict[str, Any]:
        return {
            "type": "function",
            "id": self.id,
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass
class Reply:
    """The result of a model call."""

    text: str
    messages: list[Message]  # the conversation so far, this reply included
    end_reason: str  # "finished", "stop", "truncated" or "bad_tool_call"; from `run` also "stop_tool" or "max_turns"
    tool_calls: list[ToolCall] = field(default_factory=list)
    reward: float | None = None  # set it to credit this turn
    id: str = ""  # through the gateway, the response's
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stop_string: str | None = None  # that ended it
    index: int = 0  # among the episode's calls, as `episodes.db` lists them
    role: str = ""  # that asked for it
    starts_in_thoughts: bool = (
        False  # the chat template opened the thoughts, so `text` lacks their opening tag
    )
    thought_marks: tuple[str, str] = (
        THINK_TAGS  # in the model's chat template: before the thoughts, before the answer
    )
    text_with_calls: str = ""  # the reply as the model wrote it, if `text` lacks its tool calls


@dataclass(frozen=True)
class ChatRequest:
    prompt: Prompt
    max_tokens: int | None = None  # 0 only counts the prompt's tokens
    stop: tuple[str, ...] = ()
    tools: tuple[
        Schema, ...
    ] = ()  # each {"type": "function", "function": {"name", "description", "parameters"}}
    must_call: tuple[str, ...] = ()  # one of these
    one_call: bool = False  # at most
    json_schema: Schema | None = None  # of the reply's text
    continues: bool = True  # a last message that is the assistant's, instead of following it
    temperature: float | None = (
        None  # a client's wishes, which only a server that does not learn heeds
    )
    top_p: float | None = None
    top_k: int | None = None
    id: str = ""
    lead: str = ""  # stands where the reply begins, as part of its context
    role: str = ""
    caller: int | None = None  # the index of the reply that set this role to work
    policy: str = ""  # that plays the role, where a run has several
    is_frozen: bool = False  # that policy
    system: str = ""  # a row's own system message, in the place of the recipe's
    template_kwargs: dict[str, Any] = field(
        default_factory=dict
    )  # a row's variables for the chat template

    def with_system(self, messages: list[Message]) -> list[Message]:
        """Puts the row's system message before these, unless they have one."""
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


class Address(NamedTuple):
    base_url: str
    api_key: str


Ask = Callable[[ChatRequest], Future[Reply]]  # from any thread
Listen = Callable[
    [Ask], AbstractContextManager[Address]
]  # gives a role a place at this process's gateway


def tool_schema(name: str, description: str | None, parameters: Schema | None) -> Schema:
    parameters = parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": parameters},
    }
