"""Builds a prompt from a row's columns, as in "Subject: {subject}".

Only names stand in braces. Nothing is evaluated, and a cell's own braces stay text.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# It matches a doubled brace, a name in braces, or a stray brace.
BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}|[{}]")


class PromptTemplate(NamedTuple):
    """A template in pieces. Each of the `columns` stands between two of the `texts`."""

    texts: tuple[str, ...]
    columns: tuple[str, ...]

    @property
    def has_one_column(self) -> bool:
        """True if one text is enough to fill it in."""
        return len(set(self.columns)) == 1

    def fill(self, cells: Sequence[str]) -> str:
        """Return the prompt, given a text for each of the `columns`."""
        pieces = [self.texts[0]]
        for cell, text in zip(cells, self.texts[1:], strict=True):
            pieces += [cell, text]
        return "".join(pieces)

    def has_built(self, prompt: str) -> bool:
        """Return whether a prompt has all of the template's own text already."""
        has_ends = prompt.startswith(self.texts[0]) and prompt.endswith(self.texts[-1])
        return has_ends and all(text in prompt for text in self.texts)

    def __str__(self) -> str:
        """Write the template as a user would."""
        texts = tuple(text.replace("{", "{{").replace("}", "}}") for text in self.texts)
        return self._replace(texts=texts).fill([f"{{{column}}}" for column in self.columns])


# Every row asks for the same template.
@lru_cache(maxsize=64)
def parse_template(source: str) -> PromptTemplate:
    """Split a template into its pieces, or raise ValueError."""
    texts = [""]
    columns = []
    position = 0
    for match in BRACES.finditer(source):
        texts[-1] += source[position : match.start()]
        position = match.end()
        name = (match["name"] or "").strip()
        if match[0] in ("{{", "}}"):
            texts[-1] += match[0][0]
        elif name:
            columns.append(name)
            texts.append("")
        else:
            raise ValueError(
                f"it has a stray {match[0]} at character {match.start() + 1}. Write a column as "
                "{name}, and a brace that is text as {{ or }}"
            )
    texts[-1] += source[position:]
    if not columns:
        raise ValueError("it names no column. Write one in braces, as in 'Review: {text}'")
    return PromptTemplate(tuple(texts), tuple(columns))


def checked_template(source: str) -> str:
    """Return the template as it is, or raise ValueError if it cannot be read."""
    parse_template(source)
    return source
