"""Writes a run's prompt settings into a chat template as its defaults, and takes them out again.

With these defaults, any program that applies the template gives the model the prompt that it was scored with.
Treadle itself works with the template as it was, so that a setting can be changed and defaults never pile up.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

# Jinja drops the line break after a comment or a statement, so the added lines put nothing into a prompt.
HEAD_START = "{# Defaults that this model was trained with. Treadle writes them from treadle_config.json. #}\n"
HEAD_END = "{# End of the defaults. #}\n"
TAIL = "{# End of the model's own template. #}{% endif %}"
PLAIN_BRANCH_END = "{% else %}"
NO_TEMPLATE = (
    '{{ raise_exception("This model was trained on plain text. Send it one user message.") }}'
)
LINE_BREAK_AT_END = re.compile(r"\r?\n\Z")

Template = str | dict[str, str] | None  # a model may have several, by name


def with_defaults(
    template: Template,
    *,
    system: str | None,
    variables: Mapping[str, Any],
    plain_start: str | None,
    in_parts: bool,
) -> Template:
    """Return the template with a system message and variables that hold where the caller gives none.

    With `plain_start`, a lone user message is written as plain text, after that start. `in_parts` is for a template
    that reads a message's content as a list of parts.
    """
    head = _variable_lines(variables)
    if system:
        head += _system_lines(system, in_parts)
    if plain_start is not None:
        head += _plain_text_lines(plain_start)
    if not head:
        return template

    def wrap(text: str) -> str:
        if plain_start is not None:
            # Jinja ignores a line break that ends a template, but would print one that stands before the tail.
            ending = LINE_BREAK_AT_END.search(text)
            end = ending.start() if ending else len(text)
            text = text[:end] + TAIL + text[end:]
        return HEAD_START + "".join(f"{line}\n" for line in head) + HEAD_END + text

    return _each(template or NO_TEMPLATE, wrap)


def without_defaults(template: Template) -> Template:
    """Return the template as it was before `with_defaults`."""

    def unwrap(text: str) -> str:
        if not text.startswith(HEAD_START):
            return text
        # No quoted text can pass for the end of the head, since its line breaks are escaped.
        head, _, body = text.partition(f"\n{HEAD_END}")
        if not head.endswith(PLAIN_BRANCH_END):
            return body
        before_tail, _, after_tail = body.rpartition(TAIL)
        return before_tail + after_tail

    original = _each(template, unwrap) if template else template
    return None if original == NO_TEMPLATE else original


def _each(template: str | dict[str, str], change: Callable[[str], str]) -> Template:
    if isinstance(template, dict):
        return {name: change(text) for name, text in template.items()}
    return change(template)


def _variable_lines(variables: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, value in variables.items():
        if name.isidentifier():  # a template could not read any other
            lines.append(f"{{% if {name} is not defined or {name} is none %}}")
            lines.append(f"{{% set {name} = {_literal(value)} %}}")
            lines.append("{% endif %}")
    return lines


def _system_lines(system: str, in_parts: bool) -> list[str]:
    content = [{"type": "text", "text": system}] if in_parts else system
    message = _literal({"role": "system", "content": content})
    return [
        '{% if messages and messages[0]["role"] not in ["system", "developer"] %}',
        f"{{% set messages = [{message}] + messages | list %}}",
        "{% endif %}",
    ]


def _plain_text_lines(start: str) -> list[str]:
    """They open a branch that holds the model's own template, and that `TAIL` closes."""
    return [
        '{% set plain_roles = messages | map(attribute="role") | list %}',
        '{% if plain_roles in [["user"], ["system", "user"]] and messages[-1]["content"] is string and not tools %}',
        f'{{{{ {_literal(start)} + messages | map(attribute="content") | select | join("\\n\\n") }}}}'
        + PLAIN_BRANCH_END,
    ]


def _literal(value: Any) -> str:
    """Spell a value in Jinja, on one line. Jinja reads JSON's strings, and runs nothing that stands inside one."""
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        items = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
