"""A table's rows as arrays of observations, actions, rewards and flags."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from treadle.control.logs.columns import DONE_NAMES, NEXT, PREVIOUS, TIME, Columns
from treadle.control.logs.conditions import unmet_conditions
from treadle.control.logs.numbers import ColumnReader, read_categories
from treadle.control.logs.rewards import Row, TableRows
from treadle.control.logs.row_errors import Place, refuse_rows
from treadle.control.logs.tables import LogTable
from treadle.control.settings import LogSettings
from treadle.control.spaces import Arrays, join, select
from treadle.errors import UserError

Result = TypeVar("Result")

# Two copies of an observation may differ by this share of their column's largest value.
ROUNDING_TOLERANCE = 1e-4


@dataclass(frozen=True)
class LoggedSteps:
    """The rows of one or more tables as numbers. Each array is [rows, ...]."""

    name: str
    columns: Columns
    place: Place
    observations: Arrays
    next_observations: Arrays  # empty unless the table has columns for them
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated
    episodes: np.ndarray  # indices into `episode_names`
    episode_names: Sequence[str]
    # These two say why a row will be left out once the rows are in order, or are "".
    unmet_conditions: np.ndarray
    bad_cells: np.ndarray
    # By part, [numbers]: true for a number that is still to be moved down from the row before.
    is_previous: Arrays
    row_at: Callable[[int], Row] | None  # for a reward function, if there is one

    def __len__(self) -> int:
        return len(self.rewards)

    def contents(self, rows: np.ndarray) -> np.ndarray:
        """Return all that these rows hold, side by side, as [rows, numbers]."""
        arrays = [
            *self.observations.values(),
            *self.next_observations.values(),
            self.actions,
            self.rewards,
            self.terminated,
            self.ended,
        ]
        contents = np.column_stack([array[rows] for array in arrays])
        # A repeated row repeats its bad cells too, and NaN equals nothing.
        return np.where(np.isnan(contents), np.inf, contents)

    def jumps(self) -> np.ndarray:
        """Say for each row whether its next observation differs from that of the row below."""
        is_jump = np.zeros(len(self), bool)
        for key, next_observations in self.next_observations.items():
            observations = self.observations[key]
            tolerance = ROUNDING_TOLERANCE * np.nanmax(abs(observations), axis=0)
            difference = abs(next_observations[:-1] - observations[1:])
            is_jump[:-1] |= (difference > tolerance).any(axis=1)
        return is_jump

    def take(self, rows: np.ndarray) -> "LoggedSteps":
        """Return these rows in this order. Messages still name their places in the file."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        # The new functions must not refer to `self`, which would keep the old arrays alive.
        old_place = self.place
        old_row_at = self.row_at
        return replace(
            self,
            place=lambda row: old_place(rows[row]),
            observations=select(self.observations, rows),
            next_observations=select(self.next_observations, rows),
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            terminated=self.terminated[rows],
            ended=self.ended[rows],
            episodes=self.episodes[rows],
            unmet_conditions=self.unmet_conditions[rows],
            bad_cells=self.bad_cells[rows],
            row_at=(lambda row: old_row_at(rows[row])) if old_row_at else None,
        )


def concatenate_steps(tables: Sequence[LoggedSteps]) -> LoggedSteps:
    """Join tables that have the same columns. An episode's name means the same in all of them."""
    if len(tables) == 1:
        return tables[0]
    first_rows = np.cumsum([0, *map(len, tables)])
    rows_at = [table.row_at for table in tables if table.row_at]

    index_of_name: dict[str, int] = {}
    episodes = []
    for table in tables:
        for name in table.episode_names:
            index_of_name.setdefault(name, len(index_of_name))
        new_indices = np.array([index_of_name[name] for name in table.episode_names])
        episodes.append(new_indices[table.episodes])

    return LoggedSteps(
        name=f"{tables[0].name} and {len(tables) - 1} more",
        columns=tables[0].columns,
        place=_joined([table.place for table in tables], first_rows),
        observations=join([table.observations for table in tables]),
        next_observations=join([table.next_observations for table in tables]),
        actions=np.concatenate([table.actions for table in tables]),
        rewards=np.concatenate([table.rewards for table in tables]),
        terminated=np.concatenate([table.terminated for table in tables]),
        ended=np.concatenate([table.ended for table in tables]),
        episodes=np.concatenate(episodes),
        episode_names=list(index_of_name),
        unmet_conditions=np.concatenate([table.unmet_conditions for table in tables]),
        bad_cells=np.concatenate([table.bad_cells for table in tables]),
        is_previous=tables[0].is_previous,
        row_at=_joined(rows_at, first_rows) if rows_at else None,
    )


def _joined(
    functions: Sequence[Callable[[int], Result]], first_rows: np.ndarray
) -> Callable[[int], Result]:
    """Turn each table's function of its own rows into one function of all their rows."""

    def joined(row: int) -> Result:
        table_number = int(np.searchsorted(first_rows, row, "right")) - 1
        return functions[table_number](row - first_rows[table_number])

    return joined


def read_steps(
    table: LogTable,
    columns: Columns,
    parts: Collection[str],
    settings: LogSettings,
    *,
    imitates: bool,
) -> LoggedSteps:
    """Parse the columns that have a role, in the table's own order of rows.

    An algorithm that `imitates` needs no rewards and no flags. A table with rewards of its own
    needs `terminated` too, unless the user has said that the task never terminates.
    """
    required = [*parts, "action"]
    if not (imitates or settings.reward):
        required.append("reward")
        if settings.columns.get("terminated") != []:
            required.append("terminated")
    for role in required:
        if role not in columns:
            raise UserError(_missing_column_message(table, role))

    unmet = unmet_conditions(table, settings.only_rows)
    is_wanted = unmet == ""
    # A logger that keeps the time writes a row also when a sensor fails. It never lacks a flag.
    reader = ColumnReader(
        table,
        is_wanted,
        allows_bad_cells=TIME in columns,
        drops_sentinels=not settings.keep_sentinels,
    )
    flag_reader = ColumnReader(table, is_wanted, allows_bad_cells=False)

    observations = {key: _read_role(reader, columns[key]) for key in parts}
    is_previous = {key: _which_are_previous(reader, columns[key]) for key in parts}
    actions = _read_role(reader, columns["action"])
    rewards = _read_scalar(reader, columns, "reward")
    terminated = _read_flag(flag_reader, columns, "terminated")
    truncated = _read_flag(flag_reader, columns, "truncated")
    next_observations = _read_next_observations(reader, columns, observations)
    episodes, episode_names = _read_episodes(table, columns)

    ended = terminated | truncated
    if has_done_column(columns):
        terminated = terminated & ~truncated
    return LoggedSteps(
        name=table.name,
        columns=columns,
        place=table.place,
        observations=observations,
        next_observations=next_observations,
        actions=actions,
        rewards=rewards,
        terminated=terminated,
        ended=ended,
        episodes=episodes,
        episode_names=episode_names,
        unmet_conditions=unmet,
        bad_cells=reader.bad_cells(),
        is_previous=is_previous,
        row_at=TableRows(reader).row if settings.reward else None,
    )


def has_done_column(columns: Columns) -> bool:
    """Say whether the column for `terminated` is called `done`, which is set at time limits too."""
    return any(name in DONE_NAMES for name in columns.get("terminated", []))


def _missing_column_message(table: LogTable, role: str) -> str:
    description = role
    advice = ""
    if role == "terminated":
        description = "terminated flag"
        advice = (
            " It is 1 where a task is over for good, not just cut off. "
            "If that never happens, name none: --set columns.terminated=[]"
        )
    elif role == "reward":
        advice = (
            " Or work it out from other columns: --reward FILE.py:FUNCTION. "
            "Without rewards there is only --algorithm bc, or world_model and mpc with "
            "--set columns.reward=[]."
        )
    return (
        f"{table.name} has no column for the {description}. It has: {', '.join(table.columns)}. "
        f"Call one '{role}', or name it with --set columns.{role}=NAME.{advice}"
    )


def _read_role(reader: ColumnReader, names: Sequence[str]) -> np.ndarray:
    """Return a role's columns side by side, as [rows, numbers]."""
    return np.concatenate([reader.numbers(_source(reader, name)) for name in names], axis=1)


def _source(reader: ColumnReader, name: str) -> str:
    """Return the column of the table that holds these values, in this row or the one before."""
    if name in reader.table.columns:
        return name
    return name.removeprefix(PREVIOUS)


def _which_are_previous(reader: ColumnReader, names: Sequence[str]) -> np.ndarray:
    sizes = [reader.numbers(_source(reader, name)).shape[1] for name in names]
    return np.repeat([name not in reader.table.columns for name in names], sizes)


def _read_scalar(reader: ColumnReader, columns: Columns, role: str) -> np.ndarray:
    """Return a role's one number as [rows], or zeros if the table has no column for it."""
    table = reader.table
    if role not in columns:
        return np.zeros(len(table))
    (column,) = columns[role]
    values = reader.numbers(column, is_reading=False)
    if values.shape[1] != 1:
        raise UserError(
            f"{table.place(0)}: '{column}' must be one number, and has {values.shape[1]}."
        )
    return values[:, 0]


def _read_flag(reader: ColumnReader, columns: Columns, role: str) -> np.ndarray:
    values = _read_scalar(reader, columns, role)
    refuse_rows(
        reader.table.place,
        ~np.isin(values, (0, 1)) & reader.is_wanted,
        lambda row: f"'{columns[role][0]}' must be 0 or 1, and is {values[row]:g}.",
    )
    return values == 1


def _read_next_observations(reader: ColumnReader, columns: Columns, observations: Arrays) -> Arrays:
    """Return the next observations if the table has them for every part, and otherwise nothing."""
    table = reader.table
    if not all(NEXT + key in columns for key in observations):
        return {}
    for key in observations:
        if _which_are_previous(reader, columns[key]).any():
            raise UserError(
                f"{table.name} has columns for the next observation, which previous values lack. "
                f"Take it from the next row: --set columns.{NEXT}{key}=[]"
            )
    next_observations = {key: _read_role(reader, columns[NEXT + key]) for key in observations}
    for key, values in next_observations.items():
        if values.shape != observations[key].shape:
            raise UserError(
                f"{table.place(0)}: '{NEXT}{key}' has {values.shape[1]} numbers, "
                f"and '{key}' has {observations[key].shape[1]}."
            )
    return next_observations


def _read_episodes(table: LogTable, columns: Columns) -> tuple[np.ndarray, list[str]]:
    """Return each row's episode, and the episodes' names. Without a column there is one name."""
    if "episode" not in columns:
        return np.zeros(len(table), np.int32), [""]
    (column,) = columns["episode"]
    table.refuse_faults(column)
    episodes, names = read_categories(table, column)
    is_name_missing = np.isin(names, ("", "None", "nan"))
    refuse_rows(table.place, is_name_missing[episodes], f"'{column}' is missing. Fill it in.")
    return episodes, names
