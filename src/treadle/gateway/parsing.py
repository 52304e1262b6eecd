"""Reads the parts of a request that several APIs write alike: content, tool choices, formats."""

from typing import Any

from treadle.errors import BadRequest
from treadle.gateway.api import Json, ToolChoice
from treadle.tasks.chat import Schema
from treadle.tasks.images import WEB_PREFIXES

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def text_of(content: Any) -> str:
    """Return the text of content that is a string, or a list of text parts."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRequest("content must be text or a list of parts.")
    return "".join(_text_of_part(part) for part in content)


def content_of(content: Any) -> str | list[Json]:
    """Return content that may hold images too, in the form that `checked_prompt` takes."""
    if not isinstance(content, list):
        return text_of(content)
    parts = []
    for part in content:
        url = _image_url(part)
        if url is None:
            parts.append({"type": "text", "text": _text_of_part(part)})
        elif url.startswith(("data:", *WEB_PREFIXES)):
            parts.append({"type": "image", "image": url})
        else:
            # A client must not be able to name one of this machine's files.
            raise BadRequest("An image's URL must start with data:, http:// or https://.")
    return parts


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict):
        kind = part.get("type")
        if kind in TEXT_PARTS and isinstance(part.get("text"), str):
            return part["text"]
        if kind == "tool_reference":
            # Claude Code's search for tools gives these. The model is shown every tool already.
            return f"{part.get('tool_name')}\n"
    else:
        kind = type(part).__name__
    raise BadRequest(
        f"Content of the type {kind!r:.40} is not supported here, "
        "only text, and images by URL or in base64."
    )


def _image_url(part: Any) -> str | None:
    match part:
        # Anthropic's two forms
        case {
            "type": "image",
            "source": {"type": "base64", "media_type": str(media_type), "data": str(encoded)},
        }:
            return f"data:{media_type};base64,{encoded}"
        case {"type": "image", "source": {"url": str(url)}}:
            return url
        # OpenAI's two forms
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url
        case {"type": "input_image" | "image_url", "image_url": str(url)}:
            return url
    return None


def openai_tool_choice(choice: str | Json | None) -> ToolChoice:
    """Read the `tool_choice` of Chat Completions or of Responses."""
    if choice is None:
        return ToolChoice("auto")
    if isinstance(choice, str):
        return ToolChoice(choice)
    # Chat Completions nests the name in `function`, and Responses does not.
    function = choice.get("function", choice)
    if choice.get("type") not in ("function", "custom") or not isinstance(function, dict):
        raise BadRequest(f"tool_choice of the type {choice.get('type')!r:.40} is not supported.")
    return ToolChoice("named", str(function.get("name")))


def json_schema_of(response_format: Any, field: str) -> Schema | None:
    """Return the schema that a format asks for, or None for free text. Errors name the `field`."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        # Responses and Anthropic's API have this flatter form.
        case {"schema": dict(schema)}:
            return schema
    raise BadRequest(
        f"{field} must be of the type text, json_object, or json_schema with a schema."
    )


def top_logprobs_of(wants_logprobs: bool | None, count: int | None) -> int | None:
    """Return a `ChatRequest`'s `top_logprobs`. Asking for some implies asking for the token's."""
    if count:
        return count
    if wants_logprobs:
        return 0
    return None


def refuse_unsupported(**fields: Any) -> None:
    """Refuse any of these fields that is set, since ignoring it would mislead the client."""
    for name, value in fields.items():
        if value:
            raise BadRequest(f"{name} is not supported. Leave it out.")
