"""A Python function as a tool: its schema comes from its signature and docstring."""

import inspect
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from treadle.errors import ToolError
from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.functions import name_of
from treadle.tasks.rewards.calling import Signature
from treadle.tasks.tools.threads import in_thread


class Tool(NamedTuple):
    schema: Schema
    call: Callable[[dict[str, Any]], Awaitable[Any]]

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def function_tool(function: Callable[..., Any]) -> Tool:
    """What a `functools.partial` has fixed is hidden from the model."""
    if not callable(function):
        raise TypeError(f"a tool must be a function or a treadle.MCP server, not {function!r:.80}")
    fixed, kinds = getattr(function, "keywords", {}), inspect.Parameter
    parameters = tuple(
        parameter
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
        if parameter.name not in fixed
        and parameter.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
    )
    doc = inspect.getdoc(getattr(function, "func", function)) or ""
    model, schema = _described(_Outline(name_of(function), doc, parameters))

    async def call(arguments: dict[str, Any]) -> Any:
        try:
            checked = model.model_validate(arguments)
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            ]
            raise ToolError(f"wrong arguments. {'; '.join(problems)}") from None
        bound = partial(
            function, **{str(model.model_fields[key].alias): value for key, value in checked}
        )
        result = bound() if Signature.of(function).is_async else await in_thread(bound)
        return await result if inspect.isawaitable(result) else result

    return Tool(schema, call)


class _Outline(NamedTuple):
    """Tasks make their tools anew for each episode, and building a schema takes a millisecond."""

    name: str
    doc: str
    parameters: tuple[inspect.Parameter, ...]

    def __hash__(self) -> int:
        return hash((self.name, self.doc))  # defaults need not be hashable


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=256)
def _described(outline: _Outline) -> tuple[type[BaseModel], Schema]:
    doc = docstring_parser.parse(outline.doc)
    descriptions = {parameter.arg_name: parameter.description for parameter in doc.params}
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(
        outline.parameters
    ):  # under aliases, since pydantic reserves some names
        described: Any = {"description": text} if (text := descriptions.get(parameter.name)) else {}
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        fields[f"field_{index}"] = kind, Field(default, alias=parameter.name, **described)
    model = create_model(
        outline.name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields
    )
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"], schema["additionalProperties"]
    return model, tool_schema(outline.name, (doc.description or "").strip(), schema)
