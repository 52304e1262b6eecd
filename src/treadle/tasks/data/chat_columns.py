"""Reads the columns beside a conversation: its system message, tools and template variables.

The texts of the ValueErrors continue a sentence that begins with the name of the prompt's column.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import first_filled
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.turns import is_turn, standard_messages
from treadle.tasks.messages import Message, as_messages, checked_prompt

TRANSCRIPT_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_COLUMNS = ("tools", "functions")
TEMPLATE_COLUMN = "chat_template_kwargs"

# These are arguments of `apply_chat_template` itself. With them a data set could bring a template
# of its own.
NOT_VARIABLES = frozenset(
    {
        "conversation",
        "messages",
        "chat_template",
        "tools",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "tokenizer_kwargs",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
    }
)


class ChatColumns:
    """Adds to each example what these columns hold, for those of them that the data has."""

    def __init__(self, rows: RowSequence, taken: Collection[str]) -> None:
        """`taken` are the columns that the user chose for the prompt and the answer."""
        self._system = [name for name in rows.columns_among(SYSTEM_COLUMNS) if name not in taken]
        self._tools = [name for name in rows.columns_among(TOOL_COLUMNS) if name not in taken]
        self._template = rows.columns_among([TEMPLATE_COLUMN])
        self._transcript = rows.columns_among(TRANSCRIPT_COLUMNS)

    def add_to(self, example: Example, *, tools_must_be_schemas: bool) -> Example:
        """Return the example with its system message, tools and template variables.

        Without `tools_must_be_schemas`, a column `tools` may also be meant for the rewards.
        """
        if self._system:
            example = self._with_system(example)
        if self._transcript and isinstance(example.prompt, str) and not example.system:
            conversation = first_filled(example.row, self._transcript).value
            example = replace(example, system=_system_before(example.prompt, conversation))
        if self._tools:
            example = self._with_tools(example, tools_must_be_schemas)
        if self._template:
            cell = first_filled(example.row, self._template).value
            example = replace(example, template_kwargs=read_template_kwargs(cell))
        return example

    def _with_system(self, example: Example) -> Example:
        column, cell = first_filled(example.row, self._system)
        system = _read_system(cell)
        if system is None:
            return example.with_remark(
                f"the column '{column}' holds no text, so the model is not shown it"
            )
        system_in_prompt = system_of(as_messages(example.prompt))
        if system_in_prompt is None:
            return replace(example, system=system)
        if system.strip() in system_in_prompt:
            return example
        return example.with_remark(
            f"the prompt's own system message is used, and not the column '{column}'"
        )

    def _with_tools(self, example: Example, tools_must_be_schemas: bool) -> Example:
        column, cell = first_filled(example.row, self._tools)
        if is_blank(cell):
            return example
        is_required = tools_must_be_schemas and column == "tools"
        if not (is_required or may_be_schemas(cell, column)):
            return example.with_remark(
                f"the column '{column}' holds no JSON schemas, so the model is not shown it"
            )
        tools = _read_tools(cell)
        system = system_of(as_messages(example.prompt)) or example.system
        if _lists_tools(system, tools):
            return example
        return replace(example, tools=tools)


def is_blank(cell: Any) -> bool:
    """Return whether a cell is empty, or holds an empty list or object, if only as text."""
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}", "null")
    if isinstance(cell, list | tuple | dict):
        return not cell
    return cell is None


def _holds_objects(cell: Any) -> bool:
    """Return whether a cell holds an object or a list of them, if only as text."""
    if isinstance(cell, list | tuple):
        return any(map(_holds_objects, cell))
    if isinstance(cell, str):
        return cell.lstrip("[\"' \t\r\n").startswith("{")
    return isinstance(cell, dict)


def system_of(messages: Sequence[Message]) -> str | None:
    """Return the text of the system message that a conversation opens with, if it has one."""
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"]
    return None


def _read_system(cell: Any) -> str | None:
    """Read text, a list of text parts or system messages. Return None for anything else."""
    if is_blank(cell):
        return ""
    items = cell
    if _holds_objects(cell):
        items = structure_in(cell)
    if not isinstance(items, list | tuple):
        items = [items]

    if all(map(_is_system_message, items)):
        turns = items
    elif all(isinstance(item, dict) and "text" in item for item in items):
        turns = [{"role": "system", "content": items}]
    elif isinstance(cell, str):
        return str(checked_prompt(cell))
    else:
        return None
    messages = as_messages(checked_prompt(standard_messages(turns)))
    return "\n\n".join(message["content"] for message in messages)


def _is_system_message(value: Any) -> bool:
    return isinstance(value, dict) and value.get("role") in ("system", "developer")


def _system_before(question: str, conversation: Any) -> str:
    """Return the system message of a conversation that opens with the question, or "".

    Some data sets have both a column of questions and one of whole conversations.
    """
    turns = standard_messages(structure_in(conversation))
    if not isinstance(turns, list) or len(turns) < 2:
        return ""
    first, second = turns[:2]
    if not (is_turn(first) and is_turn(second)):
        return ""
    if first.get("role") != "system" or second.get("content") != question:
        return ""
    return _read_system(first) or ""


def may_be_schemas(cell: Any, column: str) -> bool:
    """Tell tool schemas, sound or not, from a row's other objects."""
    if not _holds_objects(cell):
        return False
    typical_keys = r"\b(name|function)\b"
    if column == "functions":
        # Data about code has such a column too, and its functions have names as well.
        typical_keys = r"\b(parameters|input_schema|inputSchema)\b"
    return re.search(typical_keys, answer_text(cell)) is not None


def _read_tools(cell: Any) -> tuple[Schema, ...]:
    """Read schemas as OpenAI, Anthropic or MCP write them.

    The list, each of its items and their parameters may all be JSON text.
    """
    items = structure_in(cell)
    if isinstance(items, dict):
        items = [items]
    try:
        return tuple(_read_tool(structure_in(item)) for item in items)
    except (TypeError, LookupError, AttributeError):
        raise ValueError(
            "comes with tools that are not a list of JSON schemas with names"
        ) from None


def _read_tool(tool: Any) -> Schema:
    function = tool.get("function") or tool
    parameters = (
        function.get("parameters") or function.get("input_schema") or function.get("inputSchema")
    )
    return tool_schema(function["name"], function.get("description"), structure_in(parameters))


def _lists_tools(system: str, tools: Sequence[Schema]) -> bool:
    """Return whether a system message spells out these schemas already, as Hermes' data does."""
    text = system.replace("'", '"')
    names = [tool["function"]["name"] for tool in tools]
    return all(f'"{word}"' in text for word in ["parameters", *names])


def read_template_kwargs(cell: Any) -> dict[str, Any]:
    """Read a row's variables for the chat template, and refuse any that is no mere variable."""
    if is_blank(cell):
        return {}
    variables = structure_in(cell)
    if not isinstance(variables, dict):
        raise ValueError(f"comes with {TEMPLATE_COLUMN} that are not an object: {cell!r:.60}")
    refused = sorted(variables.keys() & NOT_VARIABLES)
    if refused:
        raise ValueError(
            f"comes with {TEMPLATE_COLUMN} that set '{refused[0]}', which is no variable of a "
            "template"
        )
    return variables
