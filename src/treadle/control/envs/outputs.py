"""Turns what an environment returns into checked arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.control.spaces import MASK, OVERRIDE, Arrays, Space, pick
from treadle.errors import EnvFailed

# Of a Box's width. A joystick may overshoot, but if it does by more it is in other units.
OVERRIDE_SLACK = 0.1


def read_observation(
    observation: Any, parts: Mapping[str, Space], batch_shape: tuple[int, ...] = ()
) -> Arrays:
    """Return a copy of each part, [*batch_shape, ...], since environments reuse their arrays."""
    arrays = {}
    for key, part in parts.items():
        try:
            array = np.array(pick(observation, part), part.dtype)
        except (TypeError, ValueError):
            raise EnvFailed(
                f"'{key}' is not an array of numbers, and its space is {part.text}."
            ) from None
        shape = batch_shape + part.shape
        if array.shape != shape:
            raise EnvFailed(f"'{key}' has the shape {array.shape}, and its space says {shape}.")
        arrays[key] = array
    return arrays


def read_mask(mask: Any, actions: Space, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return a mask as booleans, [*batch_shape, all choices]. A mask of None allows all."""
    shape = (*batch_shape, sum(actions.choices))
    if mask is None:
        return np.ones(shape, bool)
    array = np.array(mask, bool)
    is_stacked_with_frames = array.ndim == len(shape) + 1 and array.size > math.prod(shape)
    if is_stacked_with_frames:
        array = array[..., -1, :]
    if array.size != math.prod(shape):
        raise EnvFailed(
            f"The action mask has the shape {array.shape}, and {actions.text} needs {shape}."
        )
    return array.reshape(shape)


def refuse_late_mask(info: Mapping[str, Any]) -> None:
    """Raise `EnvFailed` if an environment that began without a mask gives one."""
    if info.get(MASK) is not None:
        raise EnvFailed(
            f"step() gives info['{MASK}'], and reset() does not. The first action needs a mask too."
        )


def read_override(action: Any, space: Space) -> np.ndarray:
    """Return the action that a person took in the policy's place, as a flat array."""
    values = space.read_action(action, OVERRIDE_SLACK)
    if values is None:
        raise EnvFailed(
            f"Its info['{OVERRIDE}'] is {action!r:.80}, which is not an action of {space.text}. "
            "It must be the action that was taken, in the units of the outermost wrapper, or None."
        )
    return values
