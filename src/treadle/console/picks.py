"""Puts the settings that were picked from the rows into words."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.runtime.settings import omit
from treadle.tasks.picking.picks import PICKED_SETTINGS

MAX_LABELS_SHOWN = 8


def pick_lines(values: Mapping[str, Any], unused_columns: list[str]) -> list[str]:
    """Return the lines that tell the user of the picks, each as the flag that would change it."""
    if not values:
        return []
    lines = ["Picked for these rows (give a flag to change it):"]
    for name, table in values.get("tasks", {}).items():
        lines.append(f"  For the task {name}:")
        lines += [f"    {flag}" for flag in _flags(table)]
    lines += [f"  {flag}" for flag in _flags(values)]
    if unused_columns:
        lines.append(f"  Columns that are not used: {', '.join(unused_columns)}")
    return lines


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for key in PICKED_SETTINGS:
        value = values.get(key)
        if value is None:
            continue
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            yield flag
            continue
        items = [value]
        if isinstance(value, list):
            items = value
        text = ",".join(map(str, items[:MAX_LABELS_SHOWN])).replace("\n", "\\n")
        line = f"{flag} {shlex.quote(text)}"
        if len(items) > MAX_LABELS_SHOWN:
            line += f" and {len(items) - MAX_LABELS_SHOWN:,} more"
        yield line
    # A catalogue's task may bring any setting.
    for key, value in omit(values, [*PICKED_SETTINGS, "tasks"]).items():
        if isinstance(value, dict):
            yield from _set_flags(key, value)
        else:
            yield f"--{key.replace('_', '-')} {shlex.quote(str(value))}"


def _set_flags(path: str, value: Any) -> Iterator[str]:
    if not isinstance(value, dict):
        text = value if isinstance(value, str) else json.dumps(value)
        yield f"--set {shlex.quote(f'{path}={text}')}"
        return
    for key, inner in value.items():
        yield from _set_flags(f"{path}.{key}", inner)
