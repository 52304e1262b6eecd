"""A table's rows as numbers, by what they mean."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treadle.control.logs.columns import NEXT, TIME
from treadle.control.logs.log import refuse
from treadle.control.logs.tables import Table
from treadle.control.spaces import Arrays, join, select
from treadle.errors import UserError

OUTCOMES = ("reward", "terminated", "truncated")
SAME = 1e-4  # relative to a column's largest value: what two copies of an observation may differ by


@dataclass(frozen=True)
class Steps:
    """Each array is [rows, ...]."""

    name: str
    columns: Mapping[str, list[str]]  # of the table, by what they hold
    place: Callable[[int], str]
    now: Arrays
    after: Arrays  # empty unless the table has next observations
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated
    episodes: np.ndarray  # indices into `episode_names`
    episode_names: Sequence[str]

    def __len__(self) -> int:
        return len(self.rewards)

    def values(self, rows: np.ndarray) -> np.ndarray:
        """All that these rows hold, side by side."""
        arrays = [
            *self.now.values(),
            *self.after.values(),
            self.actions,
            self.rewards,
            self.terminated,
            self.ended,
        ]
        return np.column_stack([array[rows] for array in arrays])

    def outages(self) -> np.ndarray:
        """Which rows lack a reading."""
        arrays = [*self.now.values(), *self.after.values(), self.actions, self.rewards[:, None]]
        return np.any([np.isnan(array).any(1) for array in arrays], 0)

    def jumps(self) -> np.ndarray:
        """Which rows have a next observation that is not the observation of the row below."""
        jumps = np.zeros(len(self), bool)
        for key, after in self.after.items():
            now = self.now[key]
            jumps[:-1] |= (abs(after[:-1] - now[1:]) > SAME * np.nanmax(abs(now), 0)).any(1)
        return jumps

    def take(self, rows: np.ndarray) -> "Steps":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        place = self.place  # so that the new function does not keep the old arrays alive
        return replace(
            self,
            place=lambda row: place(rows[row]),
            now=select(self.now, rows),
            after=select(self.after, rows),
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            terminated=self.terminated[rows],
            ended=self.ended[rows],
            episodes=self.episodes[rows],
        )

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        """Of tables that have the same columns."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts)])
        places = [part.place for part in parts]

        def place(row: int) -> str:
            number = np.searchsorted(starts, row, "right") - 1
            return places[number](row - starts[number])

        names = list(dict.fromkeys(name for part in parts for name in part.episode_names))
        indices = {name: index for index, name in enumerate(names)}
        episodes = [
            np.array([indices[name] for name in part.episode_names])[part.episodes]
            for part in parts
        ]
        return cls(
            name=f"{parts[0].name} and {len(parts) - 1} more",
            columns=parts[0].columns,
            place=place,
            now=join([part.now for part in parts]),
            after=join([part.after for part in parts]),
            actions=np.concatenate([part.actions for part in parts]),
            rewards=np.concatenate([part.rewards for part in parts]),
            terminated=np.concatenate([part.terminated for part in parts]),
            ended=np.concatenate([part.ended for part in parts]),
            episodes=np.concatenate(episodes),
            episode_names=names,
        )


def read_steps(
    table: Table,
    columns: Mapping[str, list[str]],
    parts: Collection[str],
    *,
    imitates: bool,
    may_terminate: bool,
) -> Steps:
    """To learn by imitating needs no rewards, flags or next observations."""
    outcomes = () if imitates else OUTCOMES[: 1 + may_terminate]
    for role in (*parts, "action", *outcomes):
        if role not in columns:
            raise UserError(_lacking(table, role))
    now = {key: _measured(table, columns, key) for key in parts}
    actions = _measured(table, columns, "action")
    rewards, terminated, truncated = (
        _single(table, columns, role, len(actions)) for role in OUTCOMES
    )
    after = {}
    if all(NEXT + key in columns for key in parts):
        after = {key: _measured(table, columns, NEXT + key) for key in parts}
    for key, values in after.items():
        if values.shape != now[key].shape:
            sizes = f"has {values.shape[1]} numbers, and '{key}' has {now[key].shape[1]}"
            raise UserError(f"{table.place(0)}: '{NEXT}{key}' {sizes}.")
    episodes, episode_names = _episodes(table, columns, len(actions))
    return Steps(
        name=table.name,
        columns=columns,
        place=table.place,
        now=now,
        after=after,
        actions=actions,
        rewards=rewards,
        terminated=terminated > (truncated if is_done(columns) else 0),
        ended=terminated + truncated > 0,
        episodes=episodes,
        episode_names=episode_names,
    )


def is_done(columns: Mapping[str, list[str]]) -> bool:
    """Whether the column for `terminated` is called `done`. Such a column is set at time limits too."""
    return columns.get("terminated", [""])[0] in ("done", "dones")


def _lacking(table: Table, role: str) -> str:
    more = {
        "terminated": " It is 1 where a task is over for good, not just cut off. If that never happens, name none: "
        "--set columns.terminated=[]",
        "reward": " Without rewards there is only --algorithm bc.",
    }
    return (
        f"{table.name} has no column for the {role}{' flag' * (role == 'terminated')}. "
        f"It has: {', '.join(table.columns)}. Call one '{role}', or name it with --set columns.{role}=NAME."
        f"{more.get(role, '')}"
    )


def _measured(table: Table, columns: Mapping[str, list[str]], role: str) -> np.ndarray:
    """A logger that keeps the time writes a row also when a sensor fails. It never lacks a flag."""
    is_flag = role in ("terminated", "truncated")
    return table.numbers(columns[role], allows_outages=TIME in columns and not is_flag)


def _single(table: Table, columns: Mapping[str, list[str]], role: str, count: int) -> np.ndarray:
    values = _measured(table, columns, role) if role in columns else np.zeros((count, 1))
    if values.shape[1] != 1:
        raise UserError(
            f"{table.place(0)}: '{columns[role][0]}' must be one number, and has {values.shape[1]}."
        )
    if role != "reward":
        wrong = ~np.isin(values[:, 0], (0, 1))
        refuse(
            table.place,
            wrong,
            lambda row: f"'{columns[role][0]}' must be 0 or 1, and is {values[row, 0]:g}.",
        )
    return values[:, 0]


def _episodes(
    table: Table, columns: Mapping[str, list[str]], count: int
) -> tuple[np.ndarray, list[str]]:
    if "episode" not in columns:
        return np.zeros(count, np.int32), [""]
    (column,) = columns["episode"]
    table.refuse_faults(column)
    episodes, names = table.categories(column)
    is_missing = np.isin(names, ("", "None", "nan"))[episodes]
    refuse(table.place, is_missing, lambda _: f"'{column}' is missing. Fill it in.")
    return episodes, names
