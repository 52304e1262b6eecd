"""How large input may be. All limits are far above real data, and are there so that a wrong file fails at once."""

from pathlib import Path
from typing import Any

import psutil

from treadle.errors import UserError

LARGEST_ROW = 2**27  # characters and bytes, which leaves room for several images
DEEPEST_ROW = 64  # lists and objects within each other
MEMORY_SHARE = 0.25  # that a file may have, since rows take several times its size
LOG_MEMORY_SHARE = (
    0.125  # that a CSV log may have, whose short cells are held both as text and as numbers
)
_NESTED = (dict, list, tuple)
_SIZED = (str, bytes)


def row_too_large(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {LARGEST_ROW // 2**20} MB. Shorten or remove it."
    )


def refuse_if_huge(row: Any, place: str) -> None:
    size, level = 0, [row]
    for _ in range(DEEPEST_ROW):
        items = [item for own in level for item in (own.values() if isinstance(own, dict) else own)]
        size += len(items) + sum(len(item) for item in items if isinstance(item, _SIZED))
        if size > LARGEST_ROW:
            raise row_too_large(place)
        if not (
            level := list({id(item): item for item in items if isinstance(item, _NESTED)}.values())
        ):
            return
    raise UserError(
        f"{place} is nested deeper than the limit of {DEEPEST_ROW} levels. Flatten or remove it."
    )


def refuse_unless_fitting(path: Path, size: int, *, is_log: bool = False) -> None:
    """`size` is in bytes, without compression."""
    most = (LOG_MEMORY_SHARE if is_log else MEMORY_SHARE) * psutil.virtual_memory().total
    if size > most:
        raise UserError(
            f"{path} holds at least {size / 1e9:.1f} GB. Rows are kept in memory, so the limit on this machine is "
            f"{most / 1e9:.1f} GB. Use a part of it."
        )
