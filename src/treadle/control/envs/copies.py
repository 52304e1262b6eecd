"""Makes a vector out of single environments, and holds each to Gymnasium's contract."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from treadle.control.spaces import MASK, OVERRIDE, Space, observation_parts, pick
from treadle.errors import EnvFailed

# numpy's codes for kinds of dtype: boolean, signed, unsigned and floating.
INTEGER_KINDS = "biu"
NUMBER_KINDS = "biuf"
PLAIN_NUMBERS = (float, int, np.floating, np.bool_)


def checked_copies(make: Callable[[], gymnasium.Env], size: int) -> VectorEnv:
    """Return a vector of `size` environments, which its user must reset when they end."""
    makers = [lambda: _CheckedEnv(make())] * size
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)


class _CheckedEnv(gymnasium.Wrapper):
    """Checks what one environment returns, before the vector's own errors can hide the cause."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._parts = dict(observation_parts(env.observation_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and check its observation."""
        # The vector passes on an empty dictionary once it has taken its own options out.
        observation, info = checked_reset(self.env.reset(seed=seed, options=options or None))
        check_observation(observation, self._parts)
        return observation, _mergeable(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the environment, and check its observation and its reward."""
        observation, reward, terminated, truncated, info = checked_step(self.env.step(action))
        check_observation(observation, self._parts)
        return observation, reward, terminated, truncated, _mergeable(info)


def checked_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return what `reset` returned, or raise `EnvFailed` if it has another form."""
    if not _is_tuple_with_info(result, length=2):
        raise EnvFailed("reset() must return (observation, info), where info is a dictionary.")
    return result


def checked_step(result: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    """Return what `step` returned, with a plain number and plain flags, or raise `EnvFailed`."""
    if not _is_tuple_with_info(result, length=5):
        raise EnvFailed(
            "step() must return (observation, reward, terminated, truncated, info), "
            "as in Gymnasium."
        )
    observation, reward, terminated, truncated, info = result
    if not isinstance(reward, float):
        number = np.asarray(reward)
        if number.size != 1 or number.dtype.kind not in NUMBER_KINDS:
            raise EnvFailed(f"Its reward must be one number, and was {reward!r:.80}.")
        reward = number.item()
    return observation, float(reward), bool(terminated), bool(truncated), info


def check_observation(observation: Any, parts: Mapping[str, Space]) -> None:
    """Raise `EnvFailed` unless each part has the shape and the kind of numbers of its space."""
    for key, part in parts.items():
        array = np.asarray(pick(observation, part))
        if array.shape != part.shape:
            raise EnvFailed(
                f"'{key}' has the shape {array.shape}, and its space says {part.shape}."
            )
        allowed_kinds = NUMBER_KINDS if part.dtype == "float32" else INTEGER_KINDS
        if array.dtype.kind not in allowed_kinds:
            raise EnvFailed(f"'{key}' holds {array.dtype}, and its space is {part.text}.")


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """Return the numbers in `info` that are logged, with the keys of nested tables joined."""
    return {
        key: value
        for key, value in _mergeable(info).items()
        if type(value) is float and not key.startswith("_")
    }


def _is_tuple_with_info(result: Any, length: int) -> bool:
    if not isinstance(result, tuple) or len(result) != length:
        return False
    # Testing for a plain dictionary first is much quicker.
    return isinstance(result[-1], (dict, Mapping))


def _mergeable(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the entries of `info` that a run uses, flat, and each in one fixed type.

    A vector gives each key the type of the first copy's value, so that type must never vary.
    """
    entries: dict[str, Any] = {}
    for key, value in info.items():
        name = f"{prefix}{key}"
        if key == MASK and value is not None:
            entries[name] = np.array(value, bool)
        elif key == OVERRIDE and value is not None:
            # A vector keeps a list as an object, whatever it holds.
            entries[name] = [value]
        elif isinstance(value, PLAIN_NUMBERS):
            # These are the usual values, and are told much faster than the kinds below.
            entries[name] = float(value)
        elif isinstance(value, Mapping):
            entries |= _mergeable(value, f"{name}/")
        elif isinstance(value, Real):
            entries[name] = float(value)
    return entries
