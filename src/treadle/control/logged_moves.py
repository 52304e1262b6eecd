"""Turns a log's actions into the moves that an actor under a rate limit learns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treadle.control.fragments import Fragment
from treadle.control.rate_limit import actions_from_env
from treadle.control.spaces import PREVIOUS_ACTION, Team

# A move counts as beyond the limit from here on, which leaves room for the rounding of a table.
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
    actions = team.unlimited.actions.for_env(log.actions[:, 0]).astype(np.float32)
    follows_a_row = np.append(False, log.goes_on[:-1, 0])
    # Where the actuator stood before an episode's first row is unknown, so that row is no move.
    previous = actions.copy()
    previous[follows_a_row] = actions[:-1][follows_a_row[1:]]
    moves = actions_from_env(space, actions, {PREVIOUS_ACTION: previous})

    # A fragment has one observation more than it has steps.
    padded = np.concatenate([previous, actions[-1:]])
    return replace(
        log,
        observations=log.observations | {PREVIOUS_ACTION: padded[:, None]},
        finals=log.finals | {PREVIOUS_ACTION: actions[log.ends[:, 0]]},
        actions=moves[:, None],
    )


def fast_moves_warnings(log: Fragment, team: Team) -> Iterator[str]:
    """Yield a warning if many of the logged actions changed faster than the team's may."""
    if not team.actions.max_change:
        return
    moves = with_moves(log, team).actions
    share = (np.abs(moves) > BEYOND_LIMIT).any(axis=2).mean()
    if share > WARNED_SHARE:
        yield (
            f"{share:.0%} of the logged actions changed by more than max_action_change, so the "
            "log shows little of what a policy within that limit can do."
        )
