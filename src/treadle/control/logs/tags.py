"""Turns a historian's narrow export, with a row for each reading of a tag, into a usual table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.control.logs.columns import TIME, Columns, find_columns, time_columns
from treadle.control.logs.conditions import column_of, unmet_conditions
from treadle.control.logs.numbers import each_cell, read_categories
from treadle.control.logs.row_errors import counted
from treadle.control.logs.tables import LogTable, take_cells
from treadle.control.settings import LogSettings
from treadle.errors import UserError
from treadle.tasks.data.rows import column_key, refuse_repeats

TAG_NAMES = ("tag", "tagname", "tag_name", "tagpath", "tag_path", "varname", "path", "name")
VALUE_NAMES = ("value", "varvalue")
# These stand in the place of a reading, and are bad cells like any other status.
CONFLICT = "Two values at one time"
EXCLUDED = "Left out by only_rows"


def with_a_column_for_each_tag(table: LogTable, settings: LogSettings) -> LogTable:
    """Return the table with a row for each time, and a column for each tag.

    A condition on a narrow table's own columns, such as its quality, is applied to each reading
    here. Any table that is not narrow is returned as it is.
    """
    tag_column = _first_present(table, TAG_NAMES)
    value_column = _first_present(table, VALUE_NAMES)
    chosen = settings.columns
    if not (tag_column and value_column and chosen.get("action")):
        return table
    if _names_columns(list(table.columns), chosen["action"]):
        return table
    tags, headings = _read_tags(table, tag_column)
    keys = list(headings)
    table.refuse_faults(value_column)

    # A step is a time at which the action was logged. Other tags may have times of their own.
    action_tags = find_columns(keys, [], {"action": chosen["action"]}, table.name)["action"]
    clock = _clock(table, chosen)
    refuse_repeats([*clock, *keys], table.name)
    moments = _moments(table, clock)
    action_rows = np.flatnonzero(tags == keys.index(action_tags[0]))
    _, first_positions = np.unique(moments[action_rows], return_index=True)
    step_rows = action_rows[np.sort(first_positions)]
    step_of_moment = np.full(moments.max() + 1, -1)
    step_of_moment[moments[step_rows]] = np.arange(len(step_rows))

    own_conditions = [
        text for text in settings.only_rows if column_key(column_of(text)) in table.columns
    ]
    values = list(each_cell(table.columns[value_column]))
    for row in np.flatnonzero(unmet_conditions(table, own_conditions) != ""):
        values[row] = EXCLUDED
    by_tag = _values_by_tag(values, tags, step_of_moment[moments], len(keys))

    columns = {name: take_cells(table.columns[name], step_rows) for name in clock}
    notice = (
        f"{table.name} has a row for each reading of a tag. Its {counted(len(table), 'reading')} "
        f"are joined into {counted(len(step_rows), 'row')}, one for each time of the action."
    )
    old_place = table.place
    return replace(
        table,
        columns=columns | dict(zip(keys, by_tag, strict=True)),
        place=lambda row: old_place(step_rows[row]),
        notices=[*table.notices, notice],
        headings=table.headings | headings,
        met_conditions=own_conditions,
    )


def _first_present(table: LogTable, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in table.columns), None)


def _read_tags(table: LogTable, column: str) -> tuple[np.ndarray, dict[str, str]]:
    """Return the index of each row's tag, and each tag's first spelling by its key."""
    indices, spellings = read_categories(table, column)
    headings: dict[str, str] = {}
    for spelling in spellings:
        headings.setdefault(column_key(spelling), spelling)
    index_of_key = {key: index for index, key in enumerate(headings)}
    merged = np.array([index_of_key[column_key(spelling)] for spelling in spellings])
    return merged[indices], headings


def _names_columns(present: Sequence[str], patterns: list[str]) -> bool:
    try:
        find_columns(present, [], {"action": patterns}, "")
    except UserError:
        return False
    return True


def _clock(table: LogTable, chosen: Columns) -> list[str]:
    present = list(table.columns)
    clock = time_columns(present)
    if chosen.get(TIME):
        clock = find_columns(present, [], {TIME: chosen[TIME]}, table.name)[TIME]
    if not clock:
        raise UserError(
            f"{table.name} has a row for each reading of a tag, and no time to join them by. "
            "Name its column: --set columns.time=NAME"
        )
    return clock


def _moments(table: LogTable, clock: Sequence[str]) -> np.ndarray:
    """Return a number for each row, which is the same where the times are written alike."""
    indices = np.column_stack([read_categories(table, name)[0] for name in clock])
    return np.unique(indices, axis=0, return_inverse=True)[1].ravel()


def _values_by_tag(
    values: Sequence[Any], tags: np.ndarray, steps: np.ndarray, tag_count: int
) -> list[list[Any]]:
    """Return each tag's cell at each step. `steps` is -1 for a reading that belongs to none."""
    by_tag: list[list[Any]] = [[None] * (steps.max() + 1) for _ in range(tag_count)]
    for value, tag, step in zip(values, tags.tolist(), steps.tolist(), strict=True):
        if step < 0:
            continue
        earlier = by_tag[tag][step]
        by_tag[tag][step] = value if earlier is None or earlier == value else CONFLICT
    return by_tag
