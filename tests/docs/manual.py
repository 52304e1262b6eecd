"""Reads the manual: its pages, and their code blocks, inline code and tables."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The pages about the source name internals, which are promised to no user.
ABOUT_THE_SOURCE = {"architecture", "contributing", "glossary", "learning-suite", "reading-guide"}
USER_PAGES = [page for page in PAGES if page.stem not in ABOUT_THE_SOURCE]

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


class Table(NamedTuple):
    """A Markdown table. Each row has a cell for each of the header's."""

    header: list[str]
    rows: list[list[str]]

    def column(self, title):
        """Return the cells under a title."""
        index = self.header.index(title)
        return [row[index] for row in self.rows]

    def first_column(self):
        return self.column(self.header[0])


def blocks(page):
    """Return the language and the text of each of a page's code blocks."""
    return CODE_BLOCK.findall(page.read_text())


def prose(page):
    """Return a page's text without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text())


def inline_code(text):
    """Return the pieces of a text that stand between backticks."""
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", text)]


def tables(pages):
    """Yield the tables of the pages."""
    for page in pages:
        for text in re.findall(r"(?:^\|.*\n)+", prose(page), re.M):
            header, _rule, *rows = map(_cells, text.splitlines())
            yield Table(header, rows)


def names_under(title, pages=USER_PAGES):
    """Return the inline code in all columns of the pages that have this title."""
    names = []
    for table in tables(pages):
        if title in table.header:
            names.extend(inline_code(" ".join(table.column(title))))
    assert names, f"No table has a column {title!r} with names in it."
    return names


def _cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
