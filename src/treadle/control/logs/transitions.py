"""From steps in their order to transitions: where episodes end, and what each row led to."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from treadle.control.logs.log import Rows, refuse
from treadle.control.logs.steps import Steps, is_done
from treadle.control.logs.timeline import Timeline
from treadle.control.spaces import WHOLE, Team
from treadle.errors import UserError

MOST_CHOICES = 100  # whole numbers that span more are taken for a quantity
UNFLAGGED = "and is neither terminated nor truncated. Set the flag that is missing."


def read_rows(timeline: Timeline, *, imitates: bool) -> Rows:
    """To learn by imitating needs no next observations."""
    steps = timeline.steps
    is_cut = timeline.is_gap | timeline.is_restart | timeline.is_open
    jumps = steps.jumps() & ~steps.ended & ~is_cut
    if jumps.sum() > max(
        1, (~steps.ended).sum() / 2
    ):  # the rows are shuffled. A few jumps are missing flags
        return _separate_transitions(timeline)

    is_finished = steps.ended | timeline.is_restart | _last_of_episodes(timeline, is_cut)
    ended = is_finished | is_cut
    refuse(
        steps.place,
        jumps & ~ended,
        lambda _: f"the row below does not start where this one led, {UNFLAGGED}",
    )
    following = np.arange(len(steps)) + ~ended
    after = steps.after or {key: values[following] for key, values in steps.now.items()}

    lasts = np.flatnonzero(ended)
    firsts = np.append(0, lasts[:-1] + 1)
    follows_gap = np.append(False, timeline.is_gap[lasts[:-1]])
    is_whole = is_finished[lasts] & ~follows_gap & ("reward" in steps.columns)
    return Rows(
        place=steps.place,
        observations=steps.now,
        next_observations=after,
        actions=steps.actions,
        rewards=steps.rewards,
        terminated=steps.terminated,
        ended=ended,
        usable=~ended | steps.terminated | bool(steps.after) | imitates,
        whole_episodes=list(map(slice, firsts[is_whole], lasts[is_whole] + 1)),
        warnings=[*timeline.warnings, *_doubts(steps, is_finished)],
    )


def _separate_transitions(timeline: Timeline) -> Rows:
    steps = timeline.steps
    every = np.ones(len(steps), bool)
    warning = (
        f"The rows of {steps.name} do not follow each other, so its episodes' returns are unknown."
    )
    return Rows(
        place=steps.place,
        observations=steps.now,
        next_observations=steps.after,
        actions=steps.actions,
        rewards=steps.rewards,
        terminated=steps.terminated,
        ended=every,
        usable=every,
        whole_episodes=[],
        warnings=[*timeline.warnings, warning],
    )


def _last_of_episodes(timeline: Timeline, is_cut: np.ndarray) -> np.ndarray:
    """The rows after which another episode is named."""
    steps = timeline.steps

    def episode(row: int) -> str:
        return f"episode {steps.episode_names[steps.episodes[row]]}"

    is_last = np.append(np.diff(steps.episodes) != 0, False) & ~is_cut
    if "truncated" in steps.columns:
        refuse(
            steps.place,
            is_last & ~steps.ended,
            lambda row: f"{episode(row)} ends here, {UNFLAGGED}",
        )
    if not timeline.is_by_time:
        is_back = np.append(False, (is_last & ~steps.ended)[:-1])
        is_back[np.unique(steps.episodes, return_index=True)[1]] = False
        remedy = "Add a column with the time, or sort by episode."
        refuse(steps.place, is_back, lambda row: f"{episode(row)} comes up again. {remedy}")
    return is_last


def _doubts(steps: Steps, ended: np.ndarray) -> list[str]:
    lengths = np.diff(ended.nonzero()[0], prepend=-1)
    is_timed = (
        len(lengths)
        and lengths.max() > 1
        and steps.terminated[ended][lengths == lengths.max()].sum() > 2
    )
    if not (is_timed and is_done(steps.columns) and "truncated" not in steps.columns):
        return []
    (column,) = steps.columns["terminated"]
    return [
        f"In {steps.name}, '{column}' often comes after {lengths.max()} steps and never later, like "
        "a time limit. It is learned as the task's end. Mark time limits in a column 'truncated', or if all are: "
        f"--set columns.truncated={column} --set columns.terminated=[]"
    ]


def team_of(sources: Sequence[Rows], action_range: Sequence[float], *, may_choose: bool) -> Team:
    """For tables that come without an environment."""
    first = sources[0]
    size, seen = (
        first.actions.shape[1],
        spaces.Box(-np.inf, np.inf, first.observations[WHOLE].shape[1:]),
    )
    actions = np.concatenate([rows.actions for rows in sources if rows.actions.shape[1] == size])
    actions = np.where(np.isfinite(actions), actions, 0)  # those rows are named later
    low, high = actions.min(0), actions.max(0)
    if action_range:
        low, high = bounds(action_range, size)
    elif may_choose and (actions == actions.round()).all() and (high - low).max() < MOST_CHOICES:
        n, start = (high - low + 1).astype(int), low.astype(int)
        choices = (
            spaces.MultiDiscrete(n, start=start)
            if size > 1
            else spaces.Discrete(n[0], start=start[0])
        )
        return Team.of(seen, choices, (), masked=False)
    return Team.of(
        seen, spaces.Box(low.astype(np.float32), high.astype(np.float32)), (), masked=False
    )


def bounds(action_range: Sequence[float], size: int) -> np.ndarray:
    """[2, size]"""
    if len(action_range) not in (2, 2 * size) or any(np.diff(action_range)[::2] < 0):
        raise UserError(
            f"action_range must be LOW,HIGH, once or for each of the action's {size} numbers."
        )
    return np.broadcast_to(np.reshape(action_range, (-1, 2)), (size, 2)).T
