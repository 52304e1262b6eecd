"""Rows for the environments that make their own problems from a seed."""

from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.generators import (
    DEFAULT_HELD_OUT_ROWS,
    DEFAULT_TRAINING_ROWS,
    FIRST_HELD_OUT_SEED,
)
from treadle.tasks.data.rows import Row


def seed_rows(task: str, count: int | None, held_out: bool) -> list[dict[str, Any]]:
    """Return a row for each seed. Held-out rows have other seeds than training rows.

    Rows are told apart by what they hold, so each names its task: a model that was trained on one
    game's seed has not seen another game's.
    """
    if count is None:
        count = DEFAULT_HELD_OUT_ROWS if held_out else DEFAULT_TRAINING_ROWS
    first_seed = FIRST_HELD_OUT_SEED if held_out else 0
    return [{"environment": task, "seed": first_seed + index} for index in range(count)]


def whole_number_in(row: Row, column: str) -> int | None:
    """Return a column such as `seed`, which a table may hold as text, or None without it."""
    value = row.get(column)
    if value is None or value == "":
        return None
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"A row's {column} must be a whole number, not {value!r:.80}.") from None
