"""Writes a run's prompt settings into a chat template as its defaults, and takes them out again.

With these defaults, any program that applies the template gives the model the prompt that it was
scored with. Treadle itself works with the template as it was, so that a setting can be changed and
defaults never pile up.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from treadle.tasks.prompt_templates import PromptTemplate, parse_template

# Jinja drops the line break after a comment or a statement, so these lines add nothing to a prompt.
HEAD_START = (
    "{# Defaults that this model was trained with. "
    "Treadle writes them from treadle_config.json. #}\n"
)
HEAD_END = "{# End of the defaults. #}\n"
TAIL = "{# End of the model's own template. #}{% endif %}"
PLAIN_BRANCH_END = "{% else %}"
NO_TEMPLATE = (
    '{{ raise_exception("This model was trained on plain text. Send it one user message.") }}'
)
# The roles are joined because llama.cpp's Jinja cannot look for a list among lists.
IS_LONE_QUESTION = (
    '(messages | map(attribute="role") | join(",")) in ["user", "system,user"] '
    'and messages[-1]["content"] is string'
)
# Without a loop, llama.cpp would not notice that the system message is read.
AS_PLAIN_TEXT = (
    '{% for message in messages if message["content"] %}{{ message["content"] }}'
    '{% if not loop.last %}{{ "\\n\\n" }}{% endif %}{% endfor %}'
)
LINE_BREAK_AT_END = re.compile(r"\r?\n\Z")
JSON_ESCAPE = re.compile(r"\\(?:u(?P<number>[0-9a-f]{4})|.)")

# A tokenizer's `chat_template`. A model may have several, by name.
TemplateSource = str | dict[str, str] | None


def with_defaults(
    template: TemplateSource,
    *,
    system: str | None,
    variables: Mapping[str, Any],
    plain_start: str | None,
    in_parts: bool,
    prompt_template: str | None = None,
) -> TemplateSource:
    """Return the template with a system message and variables that hold unless others are given.

    With `plain_start`, a lone user message is written as plain text, after that start. `in_parts`
    is for a template that reads a message's content as a list of parts. A `prompt_template` of one
    column is filled in with a lone user message.
    """
    lines = _variable_lines(variables)
    if prompt_template:
        lines += _prompt_template_lines(parse_template(prompt_template))
    if system:
        lines += _system_lines(system, in_parts)
    if plain_start is not None:
        lines += _plain_text_lines(plain_start)
    # A copy that lost its treadle_config.json keeps its defaults as a part of its template. An
    # empty head goes before those, or they would be taken out in its place.
    if not lines and not _has_defaults(template):
        return template
    head = HEAD_START + "".join(f"{line}\n" for line in lines) + HEAD_END
    template = template or NO_TEMPLATE
    if plain_start is not None:
        template = _map_templates(_with_tail, template)
    return _map_templates(lambda text: head + text, template)


def without_defaults(template: TemplateSource) -> TemplateSource:
    """Return the template as it was before `with_defaults`."""
    if not template:
        return template
    original = _map_templates(_remove_defaults, template)
    if original == NO_TEMPLATE:
        return None
    return original


def _has_defaults(template: TemplateSource) -> bool:
    return bool(template) and without_defaults(template) != template


def _map_templates(
    change: Callable[[str], str], template: str | dict[str, str]
) -> str | dict[str, str]:
    if isinstance(template, dict):
        return {name: change(text) for name, text in template.items()}
    return change(template)


def _with_tail(text: str) -> str:
    # Jinja ignores a line break that ends a template, but would print one before the tail.
    line_break = LINE_BREAK_AT_END.search(text)
    if line_break is None:
        return text + TAIL
    return text[: line_break.start()] + TAIL + line_break[0]


def _remove_defaults(text: str) -> str:
    if not text.startswith(HEAD_START):
        return text
    # No quoted text can pass for the end of the head, since its line breaks are escaped.
    head, _, body = text.partition(f"\n{HEAD_END}")
    if not head.endswith(PLAIN_BRANCH_END):
        return body
    before_tail, _, after_tail = body.rpartition(TAIL)
    return before_tail + after_tail


def _variable_lines(variables: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, value in variables.items():
        # A template could not read a variable with any other name.
        if name.isidentifier():
            lines.append(f"{{% if {name} is not defined or {name} is none %}}")
            lines.append(f"{{% set {name} = {_literal(value)} %}}")
            lines.append("{% endif %}")
    return lines


def _prompt_template_lines(template: PromptTemplate) -> list[str]:
    """Return lines that do what `treadle serve` does with a client's bare text."""
    if not template.has_one_column:
        return []
    tests = [
        f"bare_text.startswith({_literal(template.texts[0])})",
        f"bare_text.endswith({_literal(template.texts[-1])})",
        *(f"{_literal(text)} in bare_text" for text in template.texts),
    ]
    message = f'{{"role": "user", "content": {_literal(template.texts)} | join(bare_text)}}'
    return [
        f"{{% if {IS_LONE_QUESTION} %}}",
        '{% set bare_text = messages[-1]["content"] %}',
        f"{{% if not ({' and '.join(tests)}) %}}",
        f"{{% set messages = messages[:-1] | list + [{message}] %}}",
        "{% endif %}",
        "{% endif %}",
    ]


def _system_lines(system: str, in_parts: bool) -> list[str]:
    message: dict[str, Any] = {"role": "system", "content": system}
    if in_parts:
        message["content"] = [{"type": "text", "text": system}]
    return [
        '{% if messages and messages[0]["role"] not in ["system", "developer"] %}',
        f"{{% set messages = [{_literal(message)}] + messages | list %}}",
        "{% endif %}",
    ]


def _plain_text_lines(start: str) -> list[str]:
    """Return an `if` that writes plain text, up to an `else` for the model's own template.

    `TAIL` closes it.
    """
    return [
        f"{{% if {IS_LONE_QUESTION} and not tools %}}",
        f"{{{{ {_literal(start)} }}}}{AS_PLAIN_TEXT}{PLAIN_BRANCH_END}",
    ]


def _literal(value: Any) -> str:
    """Write a value in Jinja, on one line. Jinja reads JSON's strings, and runs nothing in them."""
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        items = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return JSON_ESCAPE.sub(_without_numbered_escape, text)


def _without_numbered_escape(escape: re.Match[str]) -> str:
    """Write a control character as itself, since llama.cpp's Jinja cannot read its number."""
    if escape["number"] is None:
        return escape[0]
    return chr(int(escape["number"], 16))
