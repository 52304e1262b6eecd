"""The manual's pages, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
