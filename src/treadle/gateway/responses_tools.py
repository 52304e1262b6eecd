"""The tools of the Responses API, as the plain functions that a chat template can show.

    a function                    stays as it is
    a namespace's tool            is called NAMESPACE__NAME
    a custom tool                 takes its free text as the one argument `input`
    a tool search by the client   is the function `tool_search`

Any other tool is built into the provider's models or runs on its servers, and is left out.
"""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError

from treadle.errors import BadRequest
from treadle.gateway.api import Json, RequestPart
from treadle.tasks.chat import Schema, ToolCall, tool_schema

TOOL_SEARCH = "tool_search"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}
LEFT_OUT_NOTICE = (
    "A client offers the built-in tool {kind!r:.40}, which the gateway does not have. "
    "The model is not shown that tool."
)


class _Tool(RequestPart):
    """An item of `tools` that the client runs itself, or a namespace of such."""

    type: Literal["function", "custom", "namespace", "tool_search"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None  # of a custom tool's input
    tools: list[Json] = Field(default_factory=list)  # of a namespace


class _Offered(NamedTuple):
    """A tool as the client knows it, and as the model is shown it."""

    kind: str
    name: str
    namespace: str | None
    schema: Schema


class ToolTable:
    """One request's tools, by the names that the model calls them."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self._offered: dict[str, _Offered] = {}
        # They tell the user which tools were left out.
        self.notices: list[str] = []
        self.add(tools)

    @property
    def schemas(self) -> list[Schema]:
        """The functions that the model is shown."""
        return [offered.schema for offered in self._offered.values()]

    def add(self, tools: Iterable[Json], namespace: _Tool | None = None) -> list[str]:
        """Offer these tools too, and return the names that the model calls them by."""
        names = []
        for fields in tools:
            if not _is_run_by_client(fields):
                self.notices.append(LEFT_OUT_NOTICE.format(kind=fields["type"]))
                continue
            tool = _read_tool(fields)
            if tool.type != "namespace":
                names.append(self._offer(tool, namespace))
            elif namespace is None:
                names += self.add(tool.tools, tool)
            else:
                raise BadRequest("tools has a namespace within a namespace.")
        return names

    def _offer(self, tool: _Tool, namespace: _Tool | None) -> str:
        namespace_name = namespace.name if namespace else None
        name = flat_name(tool.name, namespace_name)
        earlier = self._offered.get(name)
        if earlier and (earlier.name, earlier.namespace) != (tool.name, namespace_name):
            raise BadRequest(f"Two tools would both be called {name!r:.80}. Rename one.")

        paragraphs = [tool.description]
        is_first_of_namespace = all(
            offered.namespace != namespace_name for offered in self._offered.values()
        )
        if namespace and is_first_of_namespace:
            paragraphs.insert(0, namespace.description)
        parameters = tool.parameters
        if tool.type == "custom":
            parameters = CUSTOM_PARAMETERS
            paragraphs.append(_describe_format(tool.format))

        schema = tool_schema(name, "\n\n".join(filter(None, paragraphs)), parameters)
        self._offered[name] = _Offered(tool.type, tool.name, namespace_name, schema)
        return name

    def call_item(self, call: ToolCall) -> Json:
        """Return the model's call as an item of a response, in the form that its tool has."""
        # A call to a tool that was not offered goes to the client as it is.
        offered = self._offered.get(call.name, _Offered("function", call.name, None, {}))
        item: Json = {"call_id": call.id, "status": "completed"}
        if offered.kind == TOOL_SEARCH:
            item |= {"type": "tool_search_call", "id": f"ts_{call.id}", "execution": "client"}
            return item | {"arguments": call.arguments}

        item["name"] = offered.name
        if offered.namespace:
            item["namespace"] = offered.namespace
        if offered.kind == "custom":
            item |= {"type": "custom_tool_call", "id": f"ctc_{call.id}"}
            return item | {"input": _custom_input(call)}
        item |= {"type": "function_call", "id": f"fc_{call.id}"}
        return item | {"arguments": json.dumps(call.arguments)}


def flat_name(name: object, namespace: object) -> str:
    """Return the name by which the model calls a tool."""
    if not namespace:
        return str(name)
    return f"{namespace}__{name}"


def _is_run_by_client(fields: Json) -> bool:
    kind = fields.get("type")
    if not isinstance(kind, str):
        raise BadRequest("Each item of tools needs a type.")
    if kind == TOOL_SEARCH:
        return fields.get("execution") == "client"
    return kind in ("function", "custom", "namespace")


def _read_tool(fields: Json) -> _Tool:
    if fields["type"] == TOOL_SEARCH:
        fields = fields | {"name": TOOL_SEARCH}
    try:
        return _Tool.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadRequest(
            f"tools has a {fields['type']} whose {problem['loc'][0]} is wrong: {problem['msg']}"
        ) from None


def _describe_format(input_format: Json | None) -> str:
    match input_format:
        case {"syntax": str(syntax), "definition": str(definition)}:
            return f"The input must follow this {syntax} grammar:\n{definition}"
    return ""


def _custom_input(call: ToolCall) -> str:
    """Return the text for a custom tool. Wrong arguments go to it as JSON, for it to refuse."""
    text = call.arguments.get("input")
    if isinstance(text, str):
        return text
    return json.dumps(call.arguments)
