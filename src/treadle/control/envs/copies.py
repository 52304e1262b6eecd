"""A vector of single environments, each held to Gymnasium's contract where the culprit is still plain."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from treadle.control.spaces import MASK, OVERRIDE, observation_parts, pick
from treadle.errors import EnvFailed


def copies(make: Callable[[], gymnasium.Env], size: int) -> VectorEnv:
    return SyncVectorEnv(
        [lambda: _Checked(make())] * size, copy=False, autoreset_mode=AutoresetMode.DISABLED
    )


class _Checked(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._parts = dict(observation_parts(env.observation_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options or None)  # a vector leaves {} of its own
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise EnvFailed("reset() must return (observation, info), where info is a dictionary.")
        return self._observation(result[0]), dict(_mergeable(result[1]))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise EnvFailed(
                "step() must return (observation, reward, terminated, truncated, info), as in Gymnasium."
            )
        observation, reward, terminated, truncated, info = result
        if (number := np.asarray(reward)).size != 1 or number.dtype.kind not in "biuf":
            raise EnvFailed(f"Its reward must be one number, and was {reward!r:.80}.")
        return (
            self._observation(observation),
            number.item(),
            bool(terminated),
            bool(truncated),
            dict(_mergeable(info)),
        )

    def _observation(self, observation: Any) -> Any:
        for key, part in self._parts.items():
            array = np.asarray(pick(observation, part))
            if array.shape != part.shape:
                raise EnvFailed(
                    f"'{key}' has the shape {array.shape}, and its space says {part.shape}."
                )
            if array.dtype.kind not in ("biuf" if part.dtype == "float32" else "biu"):
                raise EnvFailed(f"'{key}' holds {array.dtype}, and its space is {part.text}.")
        return observation


def _mergeable(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What is used of it. A vector gives each key the type of the first copy's value, so that must never vary."""
    for key, value in info.items():
        if key == MASK and value is not None:
            yield prefix + key, np.array(value, bool)
        elif key == OVERRIDE and value is not None:
            yield prefix + key, [value]  # a vector keeps lists as objects
        elif isinstance(value, Mapping):
            yield from _mergeable(value, f"{prefix}{key}/")
        elif isinstance(value, Real | np.bool_):
            yield f"{prefix}{key}", float(value)
