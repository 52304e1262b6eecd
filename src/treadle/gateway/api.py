"""What the three APIs have in common: the base class of a call, and of its request's body."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from treadle.errors import BadRequest
from treadle.tasks.chat import ChatRequest, Reply, Schema, TokenLogprob
from treadle.tasks.messages import Message, checked_prompt
from treadle.tasks.role import ROLE_NAME_PATTERN, Role

Json = dict[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=200)]
StopStrings = Annotated[list[StopString], Field(max_length=16)]
# The limit is OpenAI's.
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
# JSON has no minus infinity, and OpenAI writes this instead.
RULED_OUT_LOGPROB = -9999.0

# A client plays a role by asking for the model `treadle/ROLE`.
MODEL_OF_A_ROLE = re.compile(f"{Role.model}/({ROLE_NAME_PATTERN})")


class ApiError(Exception):
    """An HTTP error, which each API words in its own form. `code` is OpenAI's name for it."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class StreamEvent(NamedTuple):
    """One server-sent event. Those of Chat Completions have no name."""

    name: str | None
    data: Json | str


class ToolChoice(NamedTuple):
    """Which tools a client lets the model call, or makes it call."""

    mode: str  # "auto", "none", "required" or "named"
    name: str = ""


class RequestPart(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, since clients keep adding some."""

    model_config = ConfigDict(allow_inf_nan=False)


class RequestBody(RequestPart):
    """The fields that all three APIs take."""

    model: str = Role.model
    stream: bool | None = None
    # The upper limit is OpenAI's and vLLM's.
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    # Anthropic and vLLM have this field. The latter's clients send -1 for all tokens.
    top_k: int | None = Field(None, ge=-1, lt=2**31)


class ApiCall(ABC):
    """One request to an API, and the forms of its answer.

    A subclass is made from the raw body, and sets `body` and `request`. Its answer is either
    `response`, or a stream: `stream_start`, any number of `stream_text` and
    `stream_ping`, and `stream_end` or `stream_error`.
    """

    id_prefix: ClassVar[str]
    body: RequestBody
    request: ChatRequest
    choices: int = 1  # how many replies the client asks for

    def __init__(self, raw_body: bytes) -> None:
        self.id = f"{self.id_prefix}{uuid.uuid4().hex}"
        self.created = int(time.time())

    def choice_requests(self) -> list[ChatRequest]:
        """Return a request for each choice. A later one's id is the response's with its index."""
        later_ids = [f"{self.id}-{index}" for index in range(1, self.choices)]
        return [self.request, *(replace(self.request, id=later_id) for later_id in later_ids)]

    @property
    def streams_partial_text(self) -> bool:
        """Say whether the client may be sent a reply's text before the reply has ended."""
        is_text_alone = self.choices == 1 and self.request.top_logprobs is None
        return bool(self.body.stream) and is_text_alone

    @abstractmethod
    def response(self, replies: Sequence[Reply]) -> Json:
        """Return the whole response, for a client that does not stream."""

    @abstractmethod
    def stream_start(self, prompt_tokens: int) -> Iterator[StreamEvent]:
        """Yield the events that come before any text."""

    @abstractmethod
    def stream_ping(self) -> StreamEvent:
        """Return an event that adds nothing, and keeps the client waiting."""

    @abstractmethod
    def stream_text(self, new_text: str, *, is_first: bool) -> Iterator[StreamEvent]:
        """Yield the events for the next piece of an unfinished reply, which has only text."""

    @abstractmethod
    def stream_end(self, replies: Sequence[Reply], sent_length: int) -> Iterator[StreamEvent]:
        """Yield all that is left, after `sent_length` characters of text have been sent."""

    @abstractmethod
    def stream_error(self, error: ApiError) -> StreamEvent:
        """Return the event that ends a stream whose reply will not come."""

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """Return the body of an error response, by default in OpenAI's form."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}

    def _chat_request(
        self,
        *,
        messages: list[Message],
        tools: Sequence[Schema],
        tool_choice: ToolChoice,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        one_call: bool,
        json_schema: Schema | None,
        continues: bool,
        top_logprobs: int | None = None,
        notices: Sequence[str] = (),
    ) -> ChatRequest:
        """Check what a subclass has read from its body, and add the fields that all APIs share."""
        try:
            prompt = checked_prompt(messages)
        except ValueError as error:
            raise BadRequest(f"The conversation {error}.") from None
        must_call = _tools_to_choose_from(tool_choice, tools)
        if tool_choice.mode == "none":
            tools = ()
        role = MODEL_OF_A_ROLE.fullmatch(self.body.model)
        return ChatRequest(
            prompt,
            max_tokens=max_tokens,
            stop=tuple(stop),
            tools=tuple(tools),
            must_call=must_call,
            one_call=one_call,
            json_schema=json_schema,
            continues=continues,
            temperature=self.body.temperature,
            top_p=self.body.top_p,
            top_k=self.body.top_k,
            top_logprobs=top_logprobs,
            id=self.id,
            role=role.group(1) if role else "",
            notices=tuple(notices),
        )


def logprob_entries(reply: Reply) -> list[Json]:
    """Return a reply's log-probabilities in the form that both of OpenAI's APIs have."""
    entries = []
    for token in reply.logprobs:
        likeliest = [_logprob_entry(other) for other in token.likeliest]
        entries.append(_logprob_entry(token) | {"top_logprobs": likeliest})
    return entries


def _logprob_entry(token: TokenLogprob) -> Json:
    return {
        "token": token.utf8.decode(errors="backslashreplace"),
        "bytes": list(token.utf8),
        "logprob": max(token.logprob, RULED_OUT_LOGPROB),
    }


def _tools_to_choose_from(choice: ToolChoice, tools: Sequence[Schema]) -> tuple[str, ...]:
    """Return the tools of which the reply must call one, or none if it need not call any."""
    if choice.mode in ("auto", "none"):
        return ()
    names = tuple(tool["function"]["name"] for tool in tools)
    if choice.mode == "required" and names:
        return names
    if choice.mode == "named" and choice.name in names:
        return (choice.name,)
    raise BadRequest("tool_choice asks for a tool that is not in tools.")
