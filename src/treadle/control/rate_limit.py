"""Limits how far an action may change from one step to the next.

A limited actor sees its previous action as one more part of the observation, and its head's action
decides a move from there. Everything outside the actor and its learner, such as environments,
controllers and recordings, keeps to whole actions in the environment's units.

    move = clip((1 + pull) * head's action - pull * position, -1, 1)

The move is a share of the limit, and the position is the previous action on a scale of -1 to 1.
Without the pull towards the middle, an untrained actor drifts at random, and learns more slowly.
With much more pull, the head's action is a target that is clipped, and the actuator chatters.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from treadle.control.names import ACTION, Label, labels
from treadle.control.spaces import PREVIOUS_ACTION, Arrays, Space, Team
from treadle.errors import UserError

MAX_PULL = 2.0


class MoveScale(NamedTuple):
    """A move is `gain * head's action - slope * (previous - centre)`. Each is [dimensions]."""

    gain: np.ndarray
    slope: np.ndarray
    centre: np.ndarray
    max_change: np.ndarray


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
    """Return the action, [dimensions], from which an episode starts.

    That is the one that the environment has declared, or else the one nearest to 0.
    """
    return np.clip(space.initial or 0, space.low, space.high).astype(np.float32)


@lru_cache(maxsize=64)
def move_scale(space: Space) -> MoveScale:
    """Return the arrays that convert between a head's actions and moves, in float32."""
    _, _, centre, radius = space.scale
    limits = np.array(space.max_change)
    has_middle = np.array(space.bounded) & (limits > 0)
    # Under a loose limit, a stronger pull would overshoot the middle in one step.
    slope = np.zeros(space.size)
    slope[has_middle] = np.minimum(MAX_PULL / radius[has_middle], 1 / limits[has_middle])
    arrays = (1 + slope * radius, slope, centre, limits)
    return MoveScale(*(array.astype(np.float32) for array in arrays))


def actions_for_env(space: Space, head_actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Convert a head's actions to the environment's, given the observations that they answer."""
    if not space.max_change:
        return space.for_env(head_actions)
    low, high, _, _ = space.scale
    gain, slope, centre, limits = move_scale(space)
    previous = observations[PREVIOUS_ACTION].reshape(-1, space.size)
    moves = gain * head_actions.astype(np.float32) - slope * (previous - centre)
    reach = np.maximum(limits - rounding_margin(space) * (np.abs(previous) + limits), 0)
    values = previous + reach * moves.clip(-1, 1)
    return values.clip(low, high).reshape(-1, *space.shape).astype(space.dtype, copy=False)


def actions_from_env(space: Space, actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Convert the environment's actions to a head's, as if no move were clipped to the limit."""
    if not space.max_change:
        return space.from_env(actions)
    gain, slope, centre, limits = move_scale(space)
    previous = observations[PREVIOUS_ACTION].reshape(-1, space.size)
    values = actions.reshape(-1, space.size).clip(space.low, space.high)
    moves = (values - previous) / np.where(limits == 0, 1, limits)
    return ((moves + slope * (previous - centre)) / gain).astype(np.float32)


def nearest_head_actions(space: Space, actions: np.ndarray, observations: Arrays) -> np.ndarray:
    """Return the head's actions that come as near to these as the limit allows."""
    head_actions = actions_from_env(space, actions, observations)
    if not space.max_change:
        return head_actions
    return head_actions.clip(-1, 1)
