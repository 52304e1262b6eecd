"""From a table to transitions: where its episodes end, and what each row led to."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from treadle.control.logs.columns import NEXT
from treadle.control.logs.log import Rows, refuse
from treadle.control.logs.tables import Table
from treadle.control.spaces import WHOLE, Arrays, Team
from treadle.errors import UserError

MOST_CHOICES = 100  # whole numbers that span more are taken for a quantity
OUTCOMES = ("reward", "terminated", "truncated")
UNFLAGGED = "and is neither terminated nor truncated. Set the flag that is missing."
SAME = 1e-4  # relative to a column's largest value: what two copies of an observation may differ by


def read_rows(
    table: Table, columns: Mapping[str, list[str]], parts: Collection[str], *, imitates: bool, may_terminate: bool
) -> Rows:
    """To learn by imitating needs no rewards, flags or next observations."""
    for role in (*parts, "action", *(() if imitates else OUTCOMES[: 1 + may_terminate])):
        if role not in columns:
            raise UserError(_lacking(table, role))
    now, actions = {key: table.numbers(columns[key]) for key in parts}, table.numbers(columns["action"])
    rewards, terminated, truncated = (_single(table, columns, role, len(actions)) for role in OUTCOMES)
    terminated, ended = terminated > (truncated if _is_done(columns) else 0), terminated + truncated > 0
    after = {key: table.numbers(columns[NEXT + key]) for key in parts if NEXT + key in columns}
    has_next = len(after) == len(now)
    jumps = _jumps(table, now, after, ended) if has_next else np.zeros_like(ended)
    if jumps.sum() > max(1, (~ended).sum() / 2):
        warnings = [f"The rows of {table.name} do not follow each other, so its episodes' returns are unknown."]
        return Rows(table.place, now, after, actions, rewards, terminated, ended | True, ended | True, [], warnings)
    ended |= _last_of_episodes(table, columns, ended) if "episode" in columns else False
    refuse(table.place, jumps & ~ended, lambda _: f"the row below does not start where this one led, {UNFLAGGED}")
    is_whole, warnings = ended.copy(), _doubts(table, columns, ended, terminated)
    ended[-1] = True
    after = after if has_next else {key: values[np.arange(len(values)) + ~ended] for key, values in now.items()}
    sums = np.add.reduceat(rewards, np.append(0, ended.nonzero()[0][:-1] + 1))
    returns = sums[is_whole[ended]].tolist() if "reward" in columns else []
    usable = ~ended | terminated | has_next | imitates
    return Rows(table.place, now, after, actions, rewards, terminated, ended, usable, returns, warnings)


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


def _single(table: Table, columns: Mapping[str, list[str]], role: str, count: int) -> np.ndarray:
    values = table.numbers(columns[role]) if role in columns else np.zeros((count, 1))
    if values.shape[1] != 1:
        raise UserError(f"{table.place(0)}: '{columns[role][0]}' must be one number, and has {values.shape[1]}.")
    if role != "reward":
        wrong = ~np.isin(values[:, 0], (0, 1))
        refuse(table.place, wrong, lambda row: f"'{columns[role][0]}' must be 0 or 1, and is {values[row, 0]:g}.")
    return values[:, 0]


def _last_of_episodes(table: Table, columns: Mapping[str, list[str]], ended: np.ndarray) -> np.ndarray:
    """The rows after which another episode is named."""
    (column,) = columns["episode"]
    episodes = np.array([str(cell).strip() for cell in table.columns[column]])
    refuse(table.place, np.isin(episodes, ("", "None", "nan")), lambda _: f"'{column}' is missing. Fill it in.")
    is_last = np.append(episodes[1:] != episodes[:-1], False)
    if "truncated" in columns:
        refuse(table.place, is_last & ~ended, lambda row: f"episode {episodes[row]} ends here, {UNFLAGGED}")
    is_back = np.append(False, (is_last & ~ended)[:-1])
    is_back[np.unique(episodes, return_index=True)[1]] = False
    refuse(table.place, is_back, lambda row: f"episode {episodes[row]} comes up again. Sort by episode, then by time.")
    return is_last


def _is_done(columns: Mapping[str, list[str]]) -> bool:
    """Such a column is set at time limits too."""
    return columns.get("terminated", [""])[0] in ("done", "dones")


def _doubts(table: Table, columns: Mapping[str, list[str]], ended: np.ndarray, terminated: np.ndarray) -> list[str]:
    lengths = np.diff(ended.nonzero()[0], prepend=-1)
    is_timed = len(lengths) and lengths.max() > 1 and terminated[ended][lengths == lengths.max()].sum() > 2
    if not (is_timed and _is_done(columns) and "truncated" not in columns):
        return []
    return [
        f"In {table.name}, '{columns['terminated'][0]}' often comes after {lengths.max()} steps and never later, like "
        "a time limit. It is learned as the task's end. Mark time limits in a column 'truncated', or if all are: "
        f"--set columns.truncated={columns['terminated'][0]} --set columns.terminated=[]"
    ]


def _jumps(table: Table, now: Arrays, after: Arrays, ended: np.ndarray) -> np.ndarray:
    """The rows that the next does not follow from. Most of them do not if it is shuffled, and some if flags lack."""
    jumps = np.zeros_like(ended)
    for key, values in now.items():
        if after[key].shape != values.shape:
            sizes = f"has {after[key].shape[1]} numbers, and '{key}' has {values.shape[1]}"
            raise UserError(f"{table.place(0)}: '{NEXT}{key}' {sizes}.")
        jumps[:-1] |= (abs(after[key][:-1] - values[1:]) > SAME * abs(values).max(0)).any(1) & ~ended[:-1]
    return jumps


def team_of(sources: Sequence[Rows], action_range: Sequence[float], *, may_choose: bool) -> Team:
    """For tables that come without an environment."""
    first = sources[0]
    size, seen = first.actions.shape[1], spaces.Box(-np.inf, np.inf, first.observations[WHOLE].shape[1:])
    actions = np.concatenate([rows.actions for rows in sources if rows.actions.shape[1] == size])
    actions = np.where(np.isfinite(actions), actions, 0)  # those rows are named later
    low, high = actions.min(0), actions.max(0)
    if action_range:
        low, high = bounds(action_range, size)
    elif may_choose and (actions == actions.round()).all() and (high - low).max() < MOST_CHOICES:
        n, start = (high - low + 1).astype(int), low.astype(int)
        choices = spaces.MultiDiscrete(n, start=start) if size > 1 else spaces.Discrete(n[0], start=start[0])
        return Team.of(seen, choices, (), masked=False)
    return Team.of(seen, spaces.Box(low.astype(np.float32), high.astype(np.float32)), (), masked=False)


def bounds(action_range: Sequence[float], size: int) -> np.ndarray:
    """[2, size]"""
    if len(action_range) not in (2, 2 * size) or any(np.diff(action_range)[::2] < 0):
        raise UserError(f"action_range must be LOW,HIGH, once or for each of the action's {size} numbers.")
    return np.broadcast_to(np.reshape(action_range, (-1, 2)), (size, 2)).T
