"""Limits how far an action may change from one step to the next.

A limited actor sees its previous action as one more part of the observation. Its head chooses a
move from -1 to 1, as a share of the limit. Everything outside the actor and its learner, such as
environments, controllers and recordings, keeps to whole actions in the environment's units.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.control.names import ACTION, Label, labels
from treadle.control.spaces import PREVIOUS_ACTION, Arrays, Space, Team
from treadle.errors import UserError


def with_rate_limit(team: Team, max_change: Sequence[float]) -> Team:
    """Return the team under a limit, which has one value, or one for each dimension."""
    actions = team.actions
    if actions.kind == "choice":
        raise UserError(
            f"max_action_change needs Box actions, and these are {actions.text}. Remove it."
        )
    if len(max_change) not in (1, actions.size):
        raise UserError(
            f"max_action_change has {len(max_change)} values, and an action has {actions.size}. "
            "Give one value, or one for each dimension."
        )
    # A move beyond the width of the bounds would only waste a part of the head's range.
    limits = np.minimum(max_change, np.subtract(actions.high, actions.low))
    limited = replace(actions, max_change=tuple(limits.tolist()))
    _refuse_unless_movable(limited)

    names = [str(Label(f"previous {name}", unit)) for name, unit in labels(ACTION, actions)]
    previous = replace(actions, dtype="float32", path=(PREVIOUS_ACTION,), names=tuple(names))
    observations = team.observations | {PREVIOUS_ACTION: previous}
    return replace(team, observations=observations, actions=limited)


def _refuse_unless_movable(space: Space) -> None:
    """Refuse a limit of which the margin for rounding would take more than a half."""
    limits = np.array(space.max_change)
    largest = np.where(space.bounded, np.maximum(np.abs(space.low), np.abs(space.high)), 0)
    least_limits = 2 * rounding_margin(space) * largest
    is_too_fine = (limits < least_limits) & np.less(space.low, space.high)
    if is_too_fine.any():
        raise UserError(
            f"max_action_change is {limits[is_too_fine][0]:g}, which rounding would swallow in "
            f"{space.text}. Raise it above {least_limits[is_too_fine][0]:.2g}, or centre the "
            "actions on 0."
        )


def rounding_margin(space: Space) -> float:
    """Return the share of an action's size by which the largest move stays below the limit.

    It covers all rounding on the way, so that two actions never differ by more than the limit.
    """
    return 2 * float(max(np.finfo(np.float32).eps, np.finfo(space.dtype).eps))


def resting_action(space: Space) -> np.ndarray:
    """Return the action nearest to 0, [dimensions], from which an episode starts."""
    return np.clip(0, space.low, space.high).astype(np.float32)


def actions_for_env(space: Space, head_actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Convert a head's actions to the environment's, given the observations that they answer."""
    if not space.max_change:
        return space.for_env(head_actions)
    low, high, _, _ = space.scale
    previous = observations[PREVIOUS_ACTION].reshape(-1, space.size)
    limits = np.array(space.max_change, np.float32)
    reach = np.maximum(limits - rounding_margin(space) * (np.abs(previous) + limits), 0)
    values = previous + reach * head_actions.astype(np.float32).clip(-1, 1)
    return values.clip(low, high).reshape(-1, *space.shape).astype(space.dtype, copy=False)


def actions_from_env(space: Space, actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Convert the environment's actions to a head's. One that breaks the limit is beyond ±1."""
    if not space.max_change:
        return space.from_env(actions)
    previous = observations[PREVIOUS_ACTION].reshape(-1, space.size)
    values = actions.reshape(-1, space.size).clip(space.low, space.high)
    limits = np.array(space.max_change)
    return ((values - previous) / np.where(limits == 0, 1, limits)).astype(np.float32)


def nearest_head_actions(space: Space, actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Return the head's actions that come as near to these as the limit allows."""
    head_actions = actions_from_env(space, actions, observations)
    if not space.max_change:
        return head_actions
    return head_actions.clip(-1, 1)
