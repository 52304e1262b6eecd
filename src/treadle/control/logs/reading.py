"""From whatever `data` names to a log."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow

from treadle.control.logs import minari_sets, transitions
from treadle.control.logs.columns import HEADER_WORDS, TIME, find_columns
from treadle.control.logs.log import Log
from treadle.control.logs.steps import read_steps
from treadle.control.logs.tables import Table, tables_of_file
from treadle.control.logs.timeline import Timed, timed, timelines
from treadle.control.logs.times import looks_like_dates
from treadle.control.settings import LogSettings
from treadle.control.spaces import WHOLE, Team
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.tasks.data.files import data_files
from treadle.tasks.data.load import data_names
from treadle.tasks.data.rows import column_key


def read_log(
    settings: LogSettings, team: Team | None, privileged: Sequence[str], *, imitates: bool
) -> Log:
    """`team` has the spaces, if an environment or a model tells them. Otherwise the data does."""
    sources, folder_notices = _sources(settings)
    tables = [source for _, source in sources if isinstance(source, Table)]
    datasets = [(name, source) for name, source in sources if not isinstance(source, Table)]
    team = team or (minari_sets.team_of(datasets[0][1], privileged) if datasets else None)
    if team and (given := settings.action_range):
        space = team.actions
        if not np.allclose(transitions.bounds(given, space.size), [space.low, space.high]):
            raise UserError(
                f"action_range is {given}, and the actions here are {space.text}. A run that goes on keeps its "
                "range, so start a new one; otherwise remove it."
            )
    if (settings.columns and not tables) or (privileged and not team):
        key, needed = (
            ("privileged", "an env or a Minari dataset") if tables else ("columns", "a table")
        )
        raise UserError(f"{key} applies only with {needed}. Remove it.")
    parts = team.parts if team else [WHOLE]
    timed_tables, columns = _read_tables(tables, parts, settings.columns, imitates)
    notices = [*folder_notices, *(notice for table in tables for notice in table.notices)]
    del sources, tables  # their text is no longer needed, and is larger than the numbers
    pyarrow.default_memory_pool().release_unused()  # or Arrow keeps it for itself, and numpy asks for more
    ordered = timelines(timed_tables, is_chosen=TIME in settings.columns)
    del timed_tables
    rows = [transitions.read_rows(timeline, imitates=imitates) for timeline in ordered]
    team = team or transitions.team_of(rows, settings.action_range, may_choose=imitates)
    rows += [minari_sets.read_rows(dataset, name, team) for name, dataset in datasets]
    log = Log.of(rows, team, columns)
    return replace(log, warnings=[*notices, *log.warnings])


def _read_tables(
    tables: Sequence[Table], parts: Collection[str], chosen: dict[str, list[str]], imitates: bool
) -> tuple[list[Timed], dict[str, list[str]]]:
    """Also returns the columns by what they hold. The first table decides the order of the inputs for all."""
    may_terminate = chosen.get("terminated") != []
    timed_tables = []
    all_columns: dict[str, list[str]] = {}
    for table in tables:
        columns = find_columns(list(table.columns), parts, chosen, table.name)
        if TIME not in chosen:
            columns |= _column_of_dates(table, columns)
        steps = read_steps(table, columns, parts, imitates=imitates, may_terminate=may_terminate)
        timed_tables.append(timed(table, steps, is_chosen=TIME in chosen))
        chosen = chosen | {role: columns[role] for role in (*parts, "action")}
        all_columns = {**timed_tables[-1].steps.columns, **all_columns}
    return timed_tables, all_columns


def _column_of_dates(table: Table, columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """If no column is called like a time, one that is full of dates is the time, whatever it is called."""
    if TIME in columns:
        return {}
    used = {name for names in columns.values() for name in names}
    dated = [
        name
        for name, cells in table.columns.items()
        if name not in used and looks_like_dates(name, cells)
    ]
    return {TIME: dated[:1]} if dated else {}


def _sources(settings: LogSettings) -> tuple[list[tuple[str, Any]], list[str]]:
    """Tables and Minari's datasets, each with its name, and notices of what was not read."""
    data = settings.data
    names = data_names(data)
    if not names:
        return [
            (data.id, data)
            if hasattr(data, "iterate_episodes")
            else ("data", Table.of_object(data))
        ], []
    expected = HEADER_WORDS | {
        column_key(column) for chosen in settings.columns.values() for column in chosen
    }
    sources = []
    notices = []
    for name in names:
        folder = minari_sets.find_dataset(name)
        if folder:
            sources.append((name, minari_sets.open_dataset(folder)))
            continue
        if re.search(r"-v\d+$", name) and not user_path(name).exists():
            raise UserError(
                f"data: there is no dataset {name} here. If it is one of Minari's: minari download {name}"
            )
        listing = data_files(name, "data")
        notices += listing.notices
        for path in listing.files:
            tables, about_file = tables_of_file(path, settings.encoding, expected)
            sources += [(name, table) for table in tables]
            notices += about_file
    return sources, notices
