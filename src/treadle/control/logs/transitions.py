"""From a table to transitions: where its episodes end, and what each row led to."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from treadle.control.logs.columns import NAMES, NEXT
from treadle.control.logs.log import Rows, refuse
from treadle.control.logs.tables import Table
from treadle.control.spaces import WHOLE, Arrays, Team
from treadle.errors import UserError

MOST_CHOICES = 100  # whole numbers that span more are taken for a quantity
SAME = 1e-4  # relative to a column's largest value: what two copies of an observation may differ by


def read_rows(table: Table, columns: Mapping[str, list[str]], parts: Collection[str], *, imitates: bool) -> Rows:
    """To learn by imitating needs no rewards, flags or next observations."""
    for role in (*parts, "action", *(() if imitates else ("reward", "terminated"))):
        if role not in columns:
            raise UserError(_lacking(table, role))
    if absent := [column for own in columns.values() for column in own if column not in table.columns]:
        raise UserError(f"{table.name} lacks the column '{absent[0]}', which the table before it has.")
    now, actions = {key: table.numbers(columns[key]) for key in parts}, table.numbers(columns["action"])
    rewards = _single(table, columns, "reward", len(actions))
    terminated, ended = _ends(table, columns, len(actions))
    is_whole, warnings = ended.copy(), list(_doubts(table, columns, ended))
    ended[-1] = True
    if has_next := all(NEXT + key in columns for key in parts):
        after = {key: table.numbers(columns[NEXT + key]) for key in parts}
        if _is_shuffled(table, now, after, ended):
            warnings.append(f"The rows of {table.name} do not follow each other, so its episodes' returns are unknown.")
            ended[:], is_whole[:] = True, False
    else:
        after = {key: values[np.arange(len(values)) + ~ended] for key, values in now.items()}
    sums = np.add.reduceat(rewards, np.append(0, ended.nonzero()[0][:-1] + 1))
    returns = sums[is_whole[ended]].tolist() if "reward" in columns else []
    usable = ~ended | terminated | has_next | imitates
    return Rows(table.place, now, after, actions, rewards, terminated, ended, usable, returns, warnings)


def _lacking(table: Table, role: str) -> str:
    meaning = {"terminated": " It is 1 where a task is over for good, and 0 elsewhere, also at a time limit."}
    return (
        f"{table.name} has no column for the {role}{' flag' * (role == 'terminated')}.{meaning.get(role, '')} "
        f"Call one '{role}', or name it with --set columns.{role}=NAME. It has: {', '.join(table.columns)}."
    )


def _single(table: Table, columns: Mapping[str, list[str]], role: str, count: int) -> np.ndarray:
    values = table.numbers(columns[role]) if role in columns else np.zeros((count, 1))
    if values.shape[1] != 1:
        raise UserError(f"{table.place(0)}: '{columns[role][0]}' must be one number, and has {values.shape[1]}.")
    if role != "reward":
        wrong = ~np.isin(values[:, 0], (0, 1))
        refuse(table.place, wrong, lambda row: f"'{columns[role][0]}' must be 0 or 1, and is {values[row, 0]:g}.")
    return values[:, 0]


def _ends(table: Table, columns: Mapping[str, list[str]], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which rows terminate, and which end their episode in any way."""
    terminated, truncated = (_single(table, columns, role, count) > 0 for role in ("terminated", "truncated"))
    if _is_done(columns):  # which is set at time limits too
        terminated &= ~truncated
    ended = terminated | truncated
    if "episode" not in columns:
        return terminated, ended
    episodes = np.array(list(map(str, table.columns[columns["episode"][0]])))
    is_last = np.append(episodes[1:] != episodes[:-1], "truncated" not in columns)
    if "truncated" in columns:
        refuse(table.place, is_last & ~ended, lambda row: f"episode {episodes[row]} ends here, {_UNFLAGGED}")
    firsts = np.append(0, is_last[:-1].nonzero()[0] + 1)
    is_back = np.isin(np.arange(count), np.delete(firsts, np.unique(episodes[firsts], return_index=True)[1]))
    is_back &= ~np.append(False, ended[:-1])
    refuse(table.place, is_back, lambda row: f"episode {episodes[row]} comes up again. Sort by episode, then by time.")
    return terminated, ended | is_last


_UNFLAGGED = "and is neither terminated nor truncated. Set the flag that is missing."


def _is_done(columns: Mapping[str, list[str]]) -> bool:
    return columns.get("terminated", [""])[0] in NAMES["terminated"][-2:]


def _doubts(table: Table, columns: Mapping[str, list[str]], ended: np.ndarray) -> Sequence[str]:
    lengths = np.diff(ended.nonzero()[0], prepend=-1)
    is_timed = len(lengths) > 2 and lengths.max() > 1 and (lengths == lengths.max()).sum() > 2
    if not (is_timed and _is_done(columns) and "truncated" not in columns):
        return []
    return [
        f"In {table.name}, '{columns['terminated'][0]}' often comes after {lengths.max()} steps and never later, like "
        "a time limit. It is learned as the task's end. Mark time limits in a column 'truncated'."
    ]


def _is_shuffled(table: Table, now: Arrays, after: Arrays, ended: np.ndarray) -> bool:
    """If only some rows fail to follow from the one before, flags are missing."""
    jumps = np.zeros_like(ended)
    for key, values in now.items():
        if after[key].shape != values.shape:
            sizes = f"has {after[key].shape[1]} numbers, and '{key}' has {values.shape[1]}"
            raise UserError(f"{table.place(0)}: '{NEXT}{key}' {sizes}.")
        jumps[:-1] |= (abs(after[key][:-1] - values[1:]) > SAME * abs(values).max(0)).any(1) & ~ended[:-1]
    if jumps.sum() > max(1, (~ended).sum() / 2):
        return True
    refuse(table.place, jumps, lambda _: f"the row below does not start where this one led, {_UNFLAGGED}")
    return False


def team_of(sources: Sequence[Rows], action_range: Sequence[float], *, may_choose: bool) -> Team:
    """For tables that come without an environment."""
    first = sources[0]
    size, seen = first.actions.shape[1], spaces.Box(-np.inf, np.inf, first.observations[WHOLE].shape[1:])
    actions = np.concatenate([rows.actions for rows in sources if rows.actions.shape[1] == size])
    actions = np.where(np.isfinite(actions), actions, 0)  # those rows are named later
    low, high = actions.min(0), actions.max(0)
    if action_range:
        if len(action_range) not in (2, 2 * size) or any(np.diff(action_range)[::2] <= 0):
            raise UserError(f"action_range must be LOW,HIGH, once or for each of the action's {size} numbers.")
        low, high = np.broadcast_to(np.reshape(action_range, (-1, 2)), (size, 2)).T
    elif may_choose and (actions == actions.round()).all() and (high - low).max() < MOST_CHOICES:
        counts, starts = (high - low + 1).astype(int), low.astype(int)
        choices = (
            spaces.MultiDiscrete(counts, start=starts) if size > 1 else spaces.Discrete(counts[0], start=starts[0])
        )
        return Team.of(seen, choices, (), masked=False)
    return Team.of(seen, spaces.Box(low.astype(np.float32), high.astype(np.float32)), (), masked=False)
