"""The columns that stand beside a conversation: its system message, its tools and its template's variables.

The texts of the ValueErrors continue "the column ...".
"""

import re
from collections.abc import Sequence
from typing import Any

from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.data.answers import answer_text, structure_in
from treadle.tasks.data.turns import is_turn, standard_messages
from treadle.tasks.messages import Message, as_messages, checked_prompt

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_COLUMNS = ("tools", "functions")
TEMPLATE_COLUMN = "chat_template_kwargs"

# These are arguments of `apply_chat_template` itself. With them a data set could bring a template of its own.
NOT_VARIABLES = frozenset(
    {
        "conversation",
        "messages",
        "chat_template",
        "tools",
        "add_generation_prompt",
        "continue_final_message",
    }
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)


def read_system(cell: Any) -> str | None:
    """Read text, a list of text parts or a system message. Return None if the cell holds something else."""
    if is_blank(cell):
        return ""
    value = structure_in(cell) if holds_objects(cell) else cell
    items = value if isinstance(value, list | tuple) else [value]
    is_message = all(
        isinstance(item, dict) and item.get("role") in ("system", "developer") for item in items
    )
    is_parts = all(isinstance(item, dict) and "text" in item for item in items)
    if not (is_message or is_parts):
        return str(checked_prompt(cell)) if isinstance(cell, str) else None
    turns = items if is_message else [{"role": "system", "content": items}]
    return "\n\n".join(
        message["content"] for message in as_messages(checked_prompt(standard_messages(turns)))
    )


def system_beside(question: str, conversation: Any) -> str:
    """Return the system message of a conversation that opens with the question. Some data sets have both columns."""
    turns = standard_messages(structure_in(conversation))
    if not isinstance(turns, list) or len(turns) < 2 or not all(map(is_turn, turns[:2])):
        return ""
    if turns[0].get("role") != "system" or turns[1].get("content") != question:
        return ""
    return read_system(turns[0]) or ""


def may_be_schemas(cell: Any, column: str) -> bool:
    """Tell schemas, sound or not, from a row's other objects. Data about code has a column `functions` too."""
    sign = (
        r"\b(parameters|input_schema|inputSchema)\b"
        if column == "functions"
        else r"\b(name|function)\b"
    )
    return holds_objects(cell) and re.search(sign, answer_text(cell)) is not None


def holds_objects(cell: Any) -> bool:
    """Say whether a cell holds an object or a list of them, if only as text."""
    if isinstance(cell, list | tuple):
        return any(map(holds_objects, cell))
    if isinstance(cell, str):
        return cell.lstrip("[\"' \t\r\n").startswith("{")
    return isinstance(cell, dict)


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}", "null")
    return cell is None or (isinstance(cell, list | tuple | dict) and not cell)


def read_tools(cell: Any) -> tuple[Schema, ...]:
    """Read schemas as OpenAI, Anthropic or MCP write them. The list, each item and its parameters may be JSON text."""
    if is_blank(cell):
        return ()
    items = structure_in(cell)
    schemas = []
    try:
        for item in [items] if isinstance(items, dict) else items:
            tool = structure_in(item)
            function = tool.get("function") or tool
            parameters = (
                function.get("parameters")
                or function.get("input_schema")
                or function.get("inputSchema")
            )
            schemas.append(
                tool_schema(function["name"], function.get("description"), structure_in(parameters))
            )
    except (TypeError, LookupError, AttributeError):
        raise ValueError(
            "comes with tools that are not a list of JSON schemas with names"
        ) from None
    return tuple(schemas)


def lists_tools(system: str, tools: Sequence[Schema]) -> bool:
    """Whether a system message spells out these schemas already, as those of Hermes' data sets do."""
    text = system.replace("'", '"')
    return '"parameters"' in text and all(f'"{tool["function"]["name"]}"' in text for tool in tools)


def read_template_kwargs(cell: Any) -> dict[str, Any]:
    if is_blank(cell):
        return {}
    variables = structure_in(cell)
    if not isinstance(variables, dict):
        raise ValueError(f"comes with {TEMPLATE_COLUMN} that are not an object: {cell!r:.60}")
    refused = sorted(variables.keys() & NOT_VARIABLES)
    if refused:
        raise ValueError(
            f"comes with {TEMPLATE_COLUMN} that set '{refused[0]}', which is no variable of a template"
        )
    return variables


def system_of(messages: Sequence[Message]) -> str | None:
    """Return the text of the system message that a conversation opens with."""
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"]
    return None
