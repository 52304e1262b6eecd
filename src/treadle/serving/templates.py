"""Gives a client's bare text the prompt template that the model was trained with."""

import json
from dataclasses import replace

from treadle.errors import BadRequest
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.plain_tables import cell_text
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import as_messages
from treadle.tasks.prompt_templates import PromptTemplate, parse_template


def with_template(chat: ChatRequest, source: str) -> ChatRequest:
    """Build the prompt from a lone user message. A longer conversation stays as it is."""
    *earlier, last = as_messages(chat.prompt)
    if last["role"] != "user" or [message["role"] for message in earlier] not in ([], ["system"]):
        return chat
    prompt = _prompt_from(last["content"], parse_template(source))
    return replace(chat, prompt=[*earlier, last | {"content": prompt}])


def _prompt_from(text: str, template: PromptTemplate) -> str:
    """Take the text as the only column, or as a JSON object of several, or else as the prompt."""
    if template.has_one_column:
        if template.has_built(text):
            return text
        return template.fill([text] * len(template.columns))

    row = _as_row(text)
    missing = [column for column in template.columns if column not in row]
    if len(missing) == len(template.columns):
        return text
    if missing:
        raise BadRequest(f"The message is JSON without '{missing[0]}', which the prompt needs.")
    return template.fill([cell_text(row, column) for column in template.columns])


def _as_row(text: str) -> Row:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Row()
    if not isinstance(value, dict):
        return Row()
    return Row(value)
