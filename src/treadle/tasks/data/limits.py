"""Limits the size of input. All limits are far above real data, and make a wrong file fail fast."""

from pathlib import Path
from typing import Any

import psutil

from treadle.errors import UserError

# In characters and bytes. It leaves room for several images.
LARGEST_ROW = 2**27
# In levels of lists and objects within each other.
DEEPEST_ROW = 64
# The share of the machine's memory that a file may have, since rows take several times its size.
MEMORY_SHARE = 0.25
# A CSV log may have less, since its short cells are held both as text and as numbers.
LOG_MEMORY_SHARE = 0.125

_CONTAINERS = (dict, list, tuple)
_STRINGS = (str, bytes)


def row_too_large(place: str) -> UserError:
    """Return the error for a row that is larger than `LARGEST_ROW`."""
    return UserError(
        f"{place} is over the limit of {LARGEST_ROW // 2**20} MB. Shorten or remove it."
    )


def refuse_if_huge(row: Any, place: str) -> None:
    """Refuse a row that is too large or too deeply nested. It is walked one level at a time."""
    size = 0
    containers = [row]
    for _ in range(DEEPEST_ROW):
        items: list[Any] = []
        for container in containers:
            if isinstance(container, dict):
                items += container.values()
            else:
                items += container
        size += len(items)
        size += sum(len(item) for item in items if isinstance(item, _STRINGS))
        if size > LARGEST_ROW:
            raise row_too_large(place)
        # Each container is visited once a level, or one that holds itself twice would double.
        by_identity = {id(item): item for item in items if isinstance(item, _CONTAINERS)}
        containers = list(by_identity.values())
        if not containers:
            return
    raise UserError(
        f"{place} is nested deeper than the limit of {DEEPEST_ROW} levels. Flatten or remove it."
    )


def refuse_unless_fitting(path: Path, size: int, *, is_log: bool = False) -> None:
    """Refuse a file whose rows would not fit in memory. `size` is in bytes, without compression."""
    share = LOG_MEMORY_SHARE if is_log else MEMORY_SHARE
    limit = share * psutil.virtual_memory().total
    if size > limit:
        raise UserError(
            f"{path} holds at least {size / 1e9:.1f} GB. Rows are kept in memory, so the limit on "
            f"this machine is {limit / 1e9:.1f} GB. Use a part of it."
        )
