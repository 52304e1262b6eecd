"""What the three APIs have in common."""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from treadle.errors import BadRequest
from treadle.tasks.chat import ChatRequest, Reply, Schema
from treadle.tasks.images import WEB
from treadle.tasks.messages import Message, checked_prompt
from treadle.tasks.role import NAME, Role

Json = dict[str, Any]
TEXT_PARTS = ("text", "input_text", "output_text")
StopString = Annotated[str, Field(min_length=1, max_length=200)]
StopStrings = Annotated[list[StopString], Field(max_length=16)]


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Event(NamedTuple):
    name: str | None
    data: Json | str


class Fields(BaseModel):
    """Unknown fields are ignored, since clients keep adding some."""

    model_config = ConfigDict(allow_inf_nan=False)


class Body(Fields):
    model: str = Role.model
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's limit, and vLLM's
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(
        None, ge=-1, lt=2**31
    )  # Anthropic's and vLLM's, whose clients send -1 for all tokens


class ApiCall:
    """One request, and the forms of its answer. A stream is `opening`, any `text`s, and `closing`."""

    id_prefix: ClassVar[str]
    body: Body
    request: ChatRequest

    def __init__(self, raw: bytes) -> None:
        self.id, self.created = f"{self.id_prefix}{uuid.uuid4().hex}", int(time.time())

    def _request(
        self, messages: list[Message], tools: Sequence[Schema], choice: str, **more: Any
    ) -> ChatRequest:
        """`choice` is "auto", "none", "required", or a tool's name after an equals sign."""
        try:
            prompt = checked_prompt(messages)
        except ValueError as error:
            raise BadRequest(f"The conversation {error}.") from None
        names = [tool["function"]["name"] for tool in tools]
        must_call = (
            names if choice == "required" else [choice[1:]] if choice.startswith("=") else []
        )
        if choice not in ("auto", "none") and not (must_call and set(must_call) <= set(names)):
            raise BadRequest("tool_choice asks for a tool that is not in tools.")
        tools = () if choice == "none" else tuple(tools)
        if tools and more.get("json_schema") is not None and not must_call:
            raise BadRequest(
                "response_format cannot be enforced together with tools. Leave out one of the two."
            )
        wishes: Json = self.body.model_dump(include={"temperature", "top_p", "top_k"})
        if named := re.fullmatch(f"{Role.model}/({NAME})", self.body.model):
            wishes["role"] = named[1]
        return ChatRequest(
            prompt, tools=tools, must_call=tuple(must_call), id=self.id, **wishes | more
        )

    def whole(self, reply: Reply) -> Json:
        raise NotImplementedError

    def opening(self, so_far: Reply) -> Iterator[Event]:
        raise NotImplementedError

    def text(self, more: str, *, is_first: bool) -> Iterator[Event]:
        raise NotImplementedError

    def closing(self, reply: Reply) -> Iterator[Event]:
        raise NotImplementedError

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}
        }


def text_of(content: Any) -> str:
    """Of a string, or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BadRequest("content must be text or a list of parts.")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in TEXT_PARTS or not isinstance(part.get("text"), str):
            allowed = "text, and images by URL or in base64"
            raise BadRequest(
                f"Content of the type {kind!r:.40} is not supported here, only {allowed}."
            )
    return "".join(part["text"] for part in content)


def content_of(content: Any) -> str | list[Json]:
    """Where images may stand too. A client cannot name one of this machine's files."""
    if not isinstance(content, list):
        return text_of(content)
    return [_image(part) or {"type": "text", "text": text_of([part])} for part in content]


def _image(part: Any) -> Json | None:
    match part:
        case {
            "type": "image",
            "source": {"type": "base64", "media_type": str(kind), "data": str(data)},
        }:
            url = f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"url": str(url)}} | {
            "type": "image_url",
            "image_url": {"url": str(url)},
        }:
            pass
        case {"type": "input_image" | "image_url", "image_url": str(url)}:
            pass
        case _:
            return None
    if not url.startswith(("data:", *WEB)):
        raise BadRequest("An image's URL must start with data:, http:// or https://.")
    return {"type": "image", "image": url}


def openai_role(role: str) -> str:
    return "system" if role == "developer" else role


def openai_choice(choice: str | Json | None) -> str:
    if not isinstance(choice, dict):
        return choice or "auto"
    function = choice.get("function", choice)
    if choice.get("type") != "function" or not isinstance(function, dict):
        raise BadRequest(f"tool_choice of the type {choice.get('type')!r:.40} is not supported.")
    return f"={function.get('name')}"


def openai_schema(form: Any, field: str) -> Schema | None:
    """From `response_format`, or the Responses API's flatter `text.format`."""
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "schema": dict(schema)
        }:
            return schema
    raise BadRequest(
        f"{field} must be of the type text, json_object, or json_schema with a schema."
    )


def refuse(**asked: Any) -> None:
    """What cannot be done, and would mislead if it were ignored."""
    for name, value in asked.items():
        if value:
            raise BadRequest(f"{name} is not supported. Leave it out.")
