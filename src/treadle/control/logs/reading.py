"""Reads whatever the setting `data` names into one log."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from treadle.control.defaults import is_set
from treadle.control.history import History, with_lags
from treadle.control.logs.columns import (
    HEADER_WORDS,
    PREVIOUS,
    TIME,
    Columns,
    find_columns,
    unused_columns,
)
from treadle.control.logs.conditions import unchecked_quality_notices
from treadle.control.logs.log import Log, LoggedTransitions
from treadle.control.logs.minari_datasets import find_dataset, open_dataset, read_dataset, spaces_of
from treadle.control.logs.numbers import as_one_log
from treadle.control.logs.ordered_steps import TimedSteps, put_in_order, with_times
from treadle.control.logs.past_steps import with_past_steps
from treadle.control.logs.rewards import RewardFunction
from treadle.control.logs.steps import read_steps
from treadle.control.logs.stretches import OrderedSteps, with_previous_values, without_unwanted_rows
from treadle.control.logs.tables import LogTable, table_from_object, tables_from_file
from treadle.control.logs.tags import with_a_column_for_each_tag
from treadle.control.logs.times import looks_like_dates
from treadle.control.logs.transitions import (
    action_bounds,
    infer_spaces,
    to_transitions,
    with_computed_rewards,
)
from treadle.control.settings import TABLE_SETTINGS, LogSettings
from treadle.control.spaces import WHOLE, Space, Team
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.tasks.data.files import data_files
from treadle.tasks.data.load import data_names
from treadle.tasks.data.rows import column_key


class _NamedDataset(NamedTuple):
    """One of Minari's datasets, with the name that messages call it by."""

    name: str
    dataset: Any


@dataclass
class _Sources:
    """All that `data` names, opened."""

    tables: list[LogTable] = field(default_factory=list)
    datasets: list[_NamedDataset] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # of files and sheets that were not read


def read_log(
    settings: LogSettings,
    team: Team | None,
    privileged: Sequence[str],
    *,
    imitates: bool,
    most_choices: int = 0,
    may_lack_rewards: bool = False,
) -> Log:
    """Read, order and check a run's logged experience.

    `team` has the spaces, if an environment or a model tells them. Otherwise the data does.
    `privileged` names the parts of the observation that only a critic sees. An algorithm that
    `imitates` needs only observations and actions. Without spaces, actions that are whole numbers
    are choices if they span no more than `most_choices` values. If it `may_lack_rewards`, the user
    can name no column for them, and they are then 0.
    """
    sources = _open_sources(settings)
    if team is not None:
        team = team.unlimited
    if team is None and sources.datasets:
        team = spaces_of(sources.datasets[0].dataset, privileged)
    if team is not None and settings.action_range:
        _refuse_other_range(settings.action_range, team.actions)
    _refuse_settings_of_tables(settings, sources)
    if privileged and team is None:
        raise UserError("privileged applies only with an env or a Minari dataset. Remove it.")

    parts = team.parts if team else [WHOLE]
    _widen_tables(sources, settings)
    if len(sources.tables) > 1:
        sources.tables = as_one_log(sources.tables)
    lacks_rewards = may_lack_rewards and settings.columns.get("reward") == []
    timed_tables, columns = _read_tables(
        sources.tables, parts, settings, imitates=imitates or lacks_rewards
    )
    notices = sources.notices + _notices_of(sources.tables)
    headings = _headings(sources.tables, columns)
    # The tables' text is no longer needed, and it is larger than the numbers. Arrow has to be told
    # to give its memory back, or it keeps it while numpy asks for more.
    sources.tables.clear()
    pyarrow.default_memory_pool().release_unused()

    ordered_tables = put_in_order(timed_tables, settings)
    # This frees the rows in their original order.
    del timed_tables
    transitions = [
        _transitions_of(ordered, settings, imitates=imitates) for ordered in ordered_tables
    ]
    if team is None:
        team = infer_spaces(transitions, settings.action_range, most_choices)
    for name, dataset in sources.datasets:
        transitions.append(read_dataset(dataset, name, team))

    log = Log.from_sources(transitions, team, columns)
    # The log is checked without its past first, so that a fault is named in the row that has it.
    history = History.of_team(with_lags(team, settings.lags))
    if history:
        lagged = [with_past_steps(source, history) for source in transitions]
        is_kept = [new.usable[old.usable] for old, new in zip(transitions, lagged, strict=True)]
        log = replace(
            Log.from_sources(lagged, with_lags(team, settings.lags), columns),
            before_lags=(log, np.flatnonzero(np.concatenate(is_kept))),
        )
    return replace(log, warnings=notices + log.warnings, headings=headings)


def _refuse_settings_of_tables(settings: LogSettings, sources: _Sources) -> None:
    for key in TABLE_SETTINGS:
        if is_set(getattr(settings, key)) and not sources.tables:
            raise UserError(f"{key} applies only with a table. Remove it.")
    if settings.reward and sources.datasets:
        raise UserError("reward applies only to tables, and a Minari dataset has its own rewards.")
    if settings.reward and settings.columns.get("reward"):
        raise UserError("reward and columns.reward both give the rewards. Keep one.")


def _transitions_of(
    ordered: OrderedSteps, settings: LogSettings, *, imitates: bool
) -> LoggedTransitions:
    """Turn one record's ordered rows into transitions, with their rewards."""
    if settings.longest_step and not ordered.is_by_time:
        raise UserError(
            f"longest_step needs times, and {ordered.steps.name} is taken as it stands. "
            "Name their column with --set columns.time=NAME, or remove it."
        )
    ordered = with_previous_values(without_unwanted_rows(ordered))
    transitions = to_transitions(ordered, imitates=imitates)
    if settings.reward:
        functions = [RewardFunction.load(function) for function in settings.reward]
        transitions = with_computed_rewards(transitions, ordered.steps, functions)
    is_rate = settings.reward_is_rate
    if is_rate is None:
        is_rate = bool(settings.reward)
    if is_rate:
        return replace(transitions, rewards=transitions.rewards * transitions.durations)
    return transitions


def _headings(tables: Sequence[LogTable], columns: Columns) -> dict[str, str]:
    """Return the names of the columns that have a role, as the first table spells them."""
    headings = {}
    for name in chain(*columns.values()):
        if name.startswith(PREVIOUS) and name not in tables[0].columns:
            headings[name] = f"previous {tables[0].heading(name.removeprefix(PREVIOUS))}"
        else:
            headings[name] = tables[0].heading(name)
    return headings


def _open_sources(settings: LogSettings) -> _Sources:
    data = settings.data
    names = data_names(data)
    if not names:
        # The data was given as a Python object.
        if hasattr(data, "iterate_episodes"):
            return _Sources(datasets=[_NamedDataset(data.id, data)])
        return _Sources(tables=[table_from_object(data)])

    header_words = set(HEADER_WORDS)
    for chosen in settings.columns.values():
        header_words.update(map(column_key, chosen))

    sources = _Sources()
    for name in names:
        folder = find_dataset(name)
        if folder:
            sources.datasets.append(_NamedDataset(name, open_dataset(folder)))
            continue
        if re.search(r"-v\d+$", name) and not user_path(name).exists():
            raise UserError(
                f"data: there is no dataset {name} here. "
                f"If it is one of Minari's: minari download {name}"
            )
        listing = data_files(name, "data")
        sources.notices += listing.notices
        for path in listing.files:
            tables, notices = tables_from_file(path, settings.encoding, header_words)
            sources.tables += tables
            sources.notices += notices
    return sources


def _widen_tables(sources: _Sources, settings: LogSettings) -> None:
    """Give each tag of a narrow table a column, after a look at its readings' qualities."""
    for number, table in enumerate(sources.tables):
        sources.notices += unchecked_quality_notices(table, settings.only_rows)
        sources.tables[number] = with_a_column_for_each_tag(table, settings)


def _notices_of(tables: Sequence[LogTable]) -> list[str]:
    notices: list[str] = []
    for table in tables:
        notices += table.notices
    return notices


def _refuse_other_range(action_range: Sequence[float], space: Space) -> None:
    if not np.allclose(action_bounds(action_range, space.size), [space.low, space.high]):
        raise UserError(
            f"action_range is {action_range}, and the actions here are {space.text}. "
            "A run that goes on keeps its range, so start a new one; otherwise remove it."
        )


def _read_tables(
    tables: Sequence[LogTable], parts: Collection[str], settings: LogSettings, *, imitates: bool
) -> tuple[list[TimedSteps], dict[str, list[str]]]:
    """Return each table's steps, and the columns that were used."""
    chosen = settings.columns
    if settings.reward:
        # The function takes the place of any column that is called so.
        chosen = {**chosen, "reward": []}
    is_time_chosen = TIME in chosen
    timed_tables = []
    used_columns: dict[str, list[str]] = {}
    for table in tables:
        columns = find_columns(list(table.columns), parts, chosen, table.name)
        if TIME not in columns and not is_time_chosen:
            dates = _column_of_dates(table, columns)
            if dates is not None:
                columns[TIME] = [dates]
        steps = read_steps(table, columns, parts, settings, imitates=imitates)
        timed = with_times(table, steps, is_time_chosen=is_time_chosen)
        timed_tables.append(timed)
        # Where tables differ, an earlier one's columns are the ones reported.
        used_columns = {**timed.steps.columns, **used_columns}
        # The first table decides the order of the network's inputs and outputs for all of them.
        network_columns = {role: columns[role] for role in (*parts, "action")}
        chosen = {**chosen, **network_columns}
    return timed_tables, used_columns


def _column_of_dates(table: LogTable, columns: Columns) -> str | None:
    """Return the first unused column that holds dates. It is the time, whatever it is called."""
    for name in unused_columns(table.columns, columns):
        if looks_like_dates(name, table.columns[name]):
            return name
    return None
