"""Turns a log's actions into the moves that an actor under a rate limit learns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treadle.control.fragments import Fragment
from treadle.control.rate_limit import actions_from_env
from treadle.control.spaces import PREVIOUS_ACTION, Team

# A move of this many limits counts as beyond one, which leaves room for a table's rounding.
BEYOND_LIMIT = 1.01
# If more than this share of a log's moves is beyond the limit, the run warns.
WARNED_SHARE = 0.2


def with_moves(log: Fragment, team: Team) -> Fragment:
    """Return a log's fragment, [rows, 1, ...], as this team learns from it.

    A move beyond the limit is kept as it was, since the next observation followed from all of it.
    """
    space = team.actions
    if not space.max_change:
        return log
    actions, previous = _actions_and_previous(log, team)
    head_actions = actions_from_env(space, actions, {PREVIOUS_ACTION: previous})

    # A fragment has one observation more than it has steps.
    padded = np.concatenate([previous, actions[-1:]])
    return replace(
        log,
        observations=log.observations | {PREVIOUS_ACTION: padded[:, None]},
        finals=log.finals | {PREVIOUS_ACTION: actions[log.ends[:, 0]]},
        actions=head_actions[:, None],
    )


def _actions_and_previous(log: Fragment, team: Team) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's action and the one before it, in the environment's units, [rows, ...]."""
    actions = team.unlimited.actions.for_env(log.actions[:, 0]).astype(np.float32)
    # Where the actuator stood before an episode's first row is unknown, so that row is no move.
    previous = actions.copy()
    followed_rows = np.flatnonzero(log.goes_on[:-1, 0])
    previous[followed_rows + 1] = actions[followed_rows]
    return actions, previous


def fast_moves_warnings(log: Fragment, team: Team) -> Iterator[str]:
    """Yield a warning if many of the logged actions changed faster than the team's may."""
    if not team.actions.max_change:
        return
    actions, previous = _actions_and_previous(log, team)
    changes = np.abs(actions - previous).reshape(len(actions), -1)
    share = (changes > BEYOND_LIMIT * np.array(team.actions.max_change)).any(axis=1).mean()
    if share > WARNED_SHARE:
        yield (
            f"{share:.0%} of the logged actions changed by more than max_action_change, so the "
            "log shows little of what a policy within that limit can do."
        )
