"""A Python function as a tool: its schema comes from its signature and docstring."""

import inspect
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from treadle.errors import ToolError
from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.functions import name_of
from treadle.tasks.rewards.calling import Signature
from treadle.tasks.tools.threads import in_thread


class Tool(NamedTuple):
    """What the model is told about a tool, and how to call it with the model's arguments."""

    schema: Schema
    call: Callable[[dict[str, Any]], Awaitable[Any]]

    @property
    def name(self) -> str:
        """The name by which the model calls it."""
        return self.schema["function"]["name"]


class _Declaration(NamedTuple):
    """All that a function's schema depends on, as a key for the cache of schemas."""

    name: str
    docstring: str
    parameters: tuple[inspect.Parameter, ...]

    def __hash__(self) -> int:
        # The parameters are left out, since their defaults need not be hashable.
        return hash((self.name, self.docstring))


def function_tool(function: Callable[..., Any]) -> Tool:
    """Make a tool of a function. What a `functools.partial` has fixed is hidden from the model."""
    if not callable(function):
        raise TypeError(f"a tool must be a function or a treadle.MCP server, not {function!r:.80}")
    arguments_model, schema = _describe(_declaration_of(function))

    async def call(arguments: dict[str, Any]) -> Any:
        bound = partial(function, **_validated(arguments_model, arguments))
        if Signature.of(function).is_async:
            result = bound()
        else:
            result = await in_thread(bound)
        if inspect.isawaitable(result):
            return await result
        return result

    return Tool(schema, call)


def _declaration_of(function: Callable[..., Any]) -> _Declaration:
    fixed_keywords = getattr(function, "keywords", {})
    parameters = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_starred and parameter.name not in fixed_keywords:
            parameters.append(parameter)
    unwrapped = getattr(function, "func", function)
    docstring = inspect.getdoc(unwrapped) or ""
    return _Declaration(name_of(function), docstring, tuple(parameters))


def _validated(arguments_model: type[BaseModel], arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert the model's arguments to the parameters' types, or tell the model what is wrong."""
    try:
        validated = arguments_model.model_validate(arguments)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = ".".join(map(str, problem["loc"]))
            problems.append(f"{place}: {problem['msg']}")
        raise ToolError(f"wrong arguments. {'; '.join(problems)}") from None
    fields = arguments_model.model_fields
    return {str(fields[key].alias): value for key, value in validated}


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out the title that pydantic gives each field, which only repeats its name."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        """Say that no field gets a title."""
        return False


@lru_cache(maxsize=256)
def _describe(declaration: _Declaration) -> tuple[type[BaseModel], Schema]:
    """Return a pydantic model of a function's arguments, and the tool's schema.

    They are cached because tasks make their tools anew for each episode, and this takes about 1 ms.
    """
    # Every child process imports this module, and most never describe a tool.
    import docstring_parser

    docstring = docstring_parser.parse(declaration.docstring)
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(declaration.parameters):
        # Pydantic reserves some names, so a parameter's name is only its field's alias.
        fields[f"field_{index}"] = _field(parameter, descriptions.get(parameter.name))
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    arguments_model = create_model(declaration.name, __config__=config, **fields)

    parameters = arguments_model.model_json_schema(schema_generator=_SchemaWithoutTitles)
    del parameters["title"]
    del parameters["additionalProperties"]
    description = (docstring.description or "").strip()
    return arguments_model, tool_schema(declaration.name, description, parameters)


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    """Return a parameter's type and `Field`, as `create_model` takes them."""
    options: dict[str, Any] = {"alias": parameter.name}
    if description:
        options["description"] = description
    if parameter.default is not parameter.empty:
        options["default"] = parameter.default
    if parameter.annotation is parameter.empty:
        return Any, Field(**options)
    return parameter.annotation, Field(**options)
