"""A table's rows as arrays of observations, actions, rewards and flags."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treadle.control.logs.columns import DONE_NAMES, NEXT, TIME, Columns
from treadle.control.logs.numbers import read_categories, read_numbers
from treadle.control.logs.row_errors import Place, refuse_rows
from treadle.control.logs.tables import LogTable
from treadle.control.spaces import Arrays, join, select
from treadle.errors import UserError

FLAG_ROLES = ("terminated", "truncated")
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

    def __len__(self) -> int:
        return len(self.rewards)

    def contents(self, rows: np.ndarray) -> np.ndarray:
        """Return all that these rows hold, side by side, as [rows, numbers]."""
        arrays = [*self._readings(), self.terminated, self.ended]
        return np.column_stack([array[rows] for array in arrays])

    def outages(self) -> np.ndarray:
        """Say for each row whether it lacks a reading."""
        is_outage = np.zeros(len(self), bool)
        for array in self._readings():
            is_outage |= np.isnan(array).any(axis=1)
        return is_outage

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
        # The new function must not refer to `self`, which would keep the old arrays alive.
        old_place = self.place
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
        )

    def _readings(self) -> list[np.ndarray]:
        """Return the arrays of measured values, each as [rows, numbers]."""
        return [
            *self.observations.values(),
            *self.next_observations.values(),
            self.actions,
            self.rewards[:, None],
        ]


def concatenate_steps(tables: Sequence[LoggedSteps]) -> LoggedSteps:
    """Join tables that have the same columns. An episode's name means the same in all of them."""
    if len(tables) == 1:
        return tables[0]
    first_rows = np.cumsum([0, *map(len, tables)])
    places = [table.place for table in tables]

    def place(row: int) -> str:
        table_number = np.searchsorted(first_rows, row, "right") - 1
        return places[table_number](row - first_rows[table_number])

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
        place=place,
        observations=join([table.observations for table in tables]),
        next_observations=join([table.next_observations for table in tables]),
        actions=np.concatenate([table.actions for table in tables]),
        rewards=np.concatenate([table.rewards for table in tables]),
        terminated=np.concatenate([table.terminated for table in tables]),
        ended=np.concatenate([table.ended for table in tables]),
        episodes=np.concatenate(episodes),
        episode_names=list(index_of_name),
    )


def read_steps(
    table: LogTable,
    columns: Columns,
    parts: Collection[str],
    *,
    imitates: bool,
    may_terminate: bool,
) -> LoggedSteps:
    """Parse the columns that have a role, in the table's own order of rows.

    An algorithm that `imitates` needs no rewards and no flags. Any other needs `terminated` too,
    unless the user has said that the task never terminates.
    """
    required = [*parts, "action"]
    if not imitates:
        required.append("reward")
        if may_terminate:
            required.append("terminated")
    for role in required:
        if role not in columns:
            raise UserError(_missing_column_message(table, role))

    observations = {key: _read_role(table, columns, key) for key in parts}
    actions = _read_role(table, columns, "action")
    row_count = len(actions)
    rewards = _read_scalar(table, columns, "reward", row_count)
    terminated = _read_flag(table, columns, "terminated", row_count)
    truncated = _read_flag(table, columns, "truncated", row_count)
    next_observations = _read_next_observations(table, columns, observations)
    episodes, episode_names = _read_episodes(table, columns, row_count)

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
        advice = " Without rewards there is only --algorithm bc."
    return (
        f"{table.name} has no column for the {description}. It has: {', '.join(table.columns)}. "
        f"Call one '{role}', or name it with --set columns.{role}=NAME.{advice}"
    )


def _read_role(table: LogTable, columns: Columns, role: str) -> np.ndarray:
    """Return a role's columns as [rows, numbers]."""
    # A logger that keeps the time writes a row also when a sensor fails. It never lacks a flag.
    allows_outages = TIME in columns and role not in FLAG_ROLES
    return read_numbers(table, columns[role], allows_outages=allows_outages)


def _read_scalar(table: LogTable, columns: Columns, role: str, row_count: int) -> np.ndarray:
    """Return a role's one number as [rows], or zeros if the table has no column for it."""
    if role not in columns:
        return np.zeros(row_count)
    values = _read_role(table, columns, role)
    if values.shape[1] != 1:
        (column,) = columns[role]
        raise UserError(
            f"{table.place(0)}: '{column}' must be one number, and has {values.shape[1]}."
        )
    return values[:, 0]


def _read_flag(table: LogTable, columns: Columns, role: str, row_count: int) -> np.ndarray:
    values = _read_scalar(table, columns, role, row_count)
    refuse_rows(
        table.place,
        ~np.isin(values, (0, 1)),
        lambda row: f"'{columns[role][0]}' must be 0 or 1, and is {values[row]:g}.",
    )
    return values == 1


def _read_next_observations(table: LogTable, columns: Columns, observations: Arrays) -> Arrays:
    """Return the next observations if the table has them for every part, and otherwise nothing."""
    if not all(NEXT + key in columns for key in observations):
        return {}
    next_observations = {key: _read_role(table, columns, NEXT + key) for key in observations}
    for key, values in next_observations.items():
        if values.shape != observations[key].shape:
            raise UserError(
                f"{table.place(0)}: '{NEXT}{key}' has {values.shape[1]} numbers, "
                f"and '{key}' has {observations[key].shape[1]}."
            )
    return next_observations


def _read_episodes(
    table: LogTable, columns: Columns, row_count: int
) -> tuple[np.ndarray, list[str]]:
    """Return each row's episode, and the episodes' names. Without a column there is one name."""
    if "episode" not in columns:
        return np.zeros(row_count, np.int32), [""]
    (column,) = columns["episode"]
    table.refuse_faults(column)
    episodes, names = read_categories(table, column)
    is_name_missing = np.isin(names, ("", "None", "nan"))
    refuse_rows(table.place, is_name_missing[episodes], f"'{column}' is missing. Fill it in.")
    return episodes, names
