"""The parts of an export's README.md that every domain shares.

A card may be published. So it names files without their folders, shows no row, and shows only
those settings that a domain lists. Whatever a user wrote stays text in it.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from treadle.console.text import format_number, sanitise
from treadle.runtime.security.redaction import NESTED_RECIPES, OPTION_SETTINGS, redact
from treadle.runtime.storage import atomic

CARD_FILE = "README.md"
# The last line of a card, by which a folder is known to be an export.
SIGNATURE = "<!-- Written by treadle export. -->"

ALWAYS_SHOWN = ("algorithm", "lr", "seed")
# The model reads or writes these texts, so they are no paths, whatever they look like.
PROMPT_TEXTS = ("system", "prompt_template", "stop", "labels", "chat_template_kwargs")
LEFT_OUT = "(not shown)"
MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|&#~$@]|:(?! )")


def write_card(
    folder: Path, title: str, front_matter: Mapping[str, Any], blocks: Iterable[str]
) -> None:
    """Write a card from its blocks of Markdown. Empty blocks are left out."""
    # JSON's values are YAML's too, and no text can break out of them.
    header = [f"{key}: {json.dumps(value)}" for key, value in front_matter.items() if value]
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {plain(title)}",
        *filter(None, blocks),
        f"Exported with Treadle {version('treadle')}.",
        SIGNATURE,
    ]
    atomic.write_text(folder / CARD_FILE, redact("\n\n".join(parts)) + "\n")


def is_export(folder: Path) -> bool:
    """Say whether `treadle export` has written a folder."""
    card = folder / CARD_FILE
    return card.is_file() and SIGNATURE.encode() in card.read_bytes()


def plain(text: str) -> str:
    """Return Markdown that shows a text as it is, on one line."""
    return MARKDOWN_MARKS.sub(r"\\\g<0>", sanitise(" ".join(text.split())))


def code_block(text: str, language: str) -> str:
    """Return a fenced block that nothing in the text can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of texts."""
    lines = [list(map(plain, header)), ["---"] * len(header)]
    lines += [list(map(plain, row)) for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def with_interval(mean: float, interval: Sequence[float] | None) -> str:
    """Return a score, and in brackets its interval if it has one."""
    if not interval:
        return format_number(mean)
    low, high = interval
    return f"{format_number(mean)} ({format_number(low)} to {format_number(high)})"


def without_folder(name: str) -> str:
    """Return the last part of a path or an address. A Hub id or any other name stays whole."""
    if "://" in name:
        address = re.split("[?#]", name)[0]
        return re.split("[/@]", address)[-1]
    if name.startswith(("/", "~")):
        return Path(name).name
    return name


def recipe_section(stored: Mapping[str, Any], fields: Mapping[str, Any]) -> str:
    """Return the section on a run's settings. `fields` are pydantic's, of those to be shown."""
    blocks = [
        "## Recipe",
        "These are the algorithm, the seed, and the settings that were given or picked. "
        "Files are named without their folders, and the texts in options are not shown.",
        code_block(tomli_w.dumps(_shown_settings(stored, fields)), "toml"),
    ]
    return "\n\n".join(blocks)


def _shown_settings(stored: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    shown = {}
    for key, value in stored.items():
        if key not in fields:
            continue
        default = fields[key].get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            default = default.model_dump(exclude_none=True)
        if value == default and key not in ALWAYS_SHOWN:
            continue
        if key in NESTED_RECIPES and isinstance(value, dict):
            shown[key] = {name: _shown_settings(part, fields) for name, part in value.items()}
        elif key in PROMPT_TEXTS:
            shown[key] = redact(value)
        else:
            shown[key] = _publishable(value, hides_text=key in OPTION_SETTINGS - {"wrappers"})
    return shown


def _publishable(value: Any, *, hides_text: bool) -> Any:
    """Cut the folders from a setting's paths. An option's text may be anything, so it is hidden."""
    if isinstance(value, str):
        return LEFT_OUT if hides_text else without_folder(value)
    if isinstance(value, dict):
        return {key: _publishable(item, hides_text=hides_text) for key, item in value.items()}
    if isinstance(value, list):
        # A table in a list holds the arguments of a wrapper.
        return [
            _publishable(item, hides_text=hides_text or isinstance(item, dict)) for item in value
        ]
    return value
