"""From whatever `data` names to a log."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treadle.control.logs import minari_sets, transitions
from treadle.control.logs.columns import HEADER_WORDS, find_columns
from treadle.control.logs.log import Log
from treadle.control.logs.tables import Table
from treadle.control.settings import LogSettings
from treadle.control.spaces import WHOLE, Team
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.tasks.data.load import data_files, data_names
from treadle.tasks.data.rows import column_key


def read_log(settings: LogSettings, team: Team | None, privileged: Sequence[str], *, imitates: bool) -> Log:
    """`team` has the spaces, if an environment or a model tells them. Otherwise the data does."""
    sources = list(_sources(settings))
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
        key, needed = ("privileged", "an env or a Minari dataset") if tables else ("columns", "a table")
        raise UserError(f"{key} applies only with {needed}. Remove it.")
    parts, chosen, columns, rows = team.parts if team else [WHOLE], settings.columns, dict[str, list[str]](), []
    may_terminate = chosen.get("terminated") != []
    for table in tables:
        own = find_columns(list(table.columns), parts, chosen, table.name)
        rows.append(transitions.read_rows(table, own, parts, imitates=imitates, may_terminate=may_terminate))
        chosen, columns = chosen | {role: own[role] for role in (*parts, "action")}, own | columns
    team = team or transitions.team_of(rows, settings.action_range, may_choose=imitates)
    return Log.of([*rows, *(minari_sets.read_rows(own, name, team) for name, own in datasets)], team, columns)


def _sources(settings: LogSettings) -> Iterator[tuple[str, Any]]:
    """Tables and Minari's datasets, each with its name."""
    data = settings.data
    if not (names := data_names(data)):
        yield (data.id, data) if hasattr(data, "iterate_episodes") else ("data", Table.of_object(data))
    expected = HEADER_WORDS | {column_key(column) for own in settings.columns.values() for column in own}
    for name in names:
        if folder := minari_sets.find_dataset(name):
            yield name, minari_sets.open_dataset(folder)
        elif re.search(r"-v\d+$", name) and not user_path(name).exists():
            raise UserError(f"data: there is no dataset {name} here. If it is one of Minari's: minari download {name}")
        else:
            yield from ((name, Table.of_file(path, settings.encoding, expected)) for path in data_files(name, "data"))
