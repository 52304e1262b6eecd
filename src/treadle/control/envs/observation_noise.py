"""Adds the noise of sensors to observations. The environment's own state is left alone."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from treadle.control.env_variation import ALL_OBSERVATIONS
from treadle.control.names import OBSERVATION_NAMES, Label
from treadle.control.seeds import observation_noise_generator
from treadle.control.spaces import MASK, WHOLE, PartPath
from treadle.errors import UserError, did_you_mean

SHOWN_NAMES = 12


class ObservationNoise(gymnasium.Wrapper):
    """Adds normal noise, whose standard deviations are in the observations' own units.

    The noise has a stream of its own, which follows from the seed of the reset. So whatever the
    actions are, a step of an episode gets the same noise, and another deviation only scales it.
    """

    def __init__(self, env: gymnasium.Env, deviations: Mapping[str, float]) -> None:
        super().__init__(env)
        self._boxes = dict(_boxes_of_floats(env.observation_space))
        self._deviations = _deviations_by_part(deviations, self._boxes, env.metadata)
        self._generator = observation_noise_generator(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start an episode, and return its first observation with noise."""
        if seed is not None:
            self._generator = observation_noise_generator(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return self._noisy(observation), info

    def step(self, action: Any) -> Any:
        """Take a step, and return its observation with noise."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._noisy(observation), reward, terminated, truncated, info

    def _noisy(self, value: Any, path: PartPath = ()) -> Any:
        """Return a copy of an observation, or of the part of one that is at this path."""
        if path in self._boxes:
            return self._noisy_box(np.asarray(value), path)
        if isinstance(value, Mapping):
            return {key: self._noisy(part, (*path, key)) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(self._noisy(part, (*path, index)) for index, part in enumerate(value))
        return value

    def _noisy_box(self, values: np.ndarray, path: PartPath) -> np.ndarray:
        box = self._boxes[path]
        noisy = values + self._deviations[path] * self._generator.standard_normal(box.shape)
        # A sensor reads nothing beyond its range. A value that was beyond it before is not mended.
        noisy = noisy.clip(np.minimum(box.low, values), np.maximum(box.high, values))
        return noisy.astype(box.dtype)


def _boxes_of_floats(
    space: gymnasium.Space, path: PartPath = ()
) -> list[tuple[PartPath, gymnasium.spaces.Box]]:
    """Return the parts that can take noise, each with its path."""
    if isinstance(space, gymnasium.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return [(path, space)]
    children: dict[Any, gymnasium.Space] = {}
    if isinstance(space, gymnasium.spaces.Dict):
        children = {key: part for key, part in space.items() if key != MASK}
    elif isinstance(space, gymnasium.spaces.Tuple):
        children = dict(enumerate(space))
    boxes = []
    for key, child in children.items():
        boxes += _boxes_of_floats(child, (*path, key))
    return boxes


def _deviations_by_part(
    given: Mapping[str, float],
    boxes: Mapping[PartPath, gymnasium.spaces.Box],
    metadata: Mapping[str, Any],
) -> dict[PartPath, np.ndarray]:
    """Return each part's deviations, in its shape. A number's own entry wins over its part's."""
    if not boxes:
        raise UserError("observation_noise needs a Box of floats to add to, and there is none.")
    known = [ALL_OBSERVATIONS]
    deviations_by_part = {}
    for path, box in boxes.items():
        key = "/".join(map(str, path))
        deviations = np.full(box.low.size, given.get(key, given.get(ALL_OBSERVATIONS, 0.0)))
        indices = _indices_by_name(key, box.low.size, metadata)
        for name in given.keys() & indices.keys():
            deviations[indices[name]] = given[name]
        deviations_by_part[path] = deviations.reshape(box.shape)
        if key:
            known.append(key)
        known += indices

    for name in given.keys() - set(known):
        raise UserError(
            f"observation_noise: no observation is called '{name}'.{did_you_mean(name, known)} "
            f"Choose from these, among others: {', '.join(known[:SHOWN_NAMES])}."
        )
    return deviations_by_part


def _indices_by_name(key: str, size: int, metadata: Mapping[str, Any]) -> dict[str, int]:
    """Return what a part's numbers can be called: by their declared names, or by their indices."""
    declared = metadata.get(OBSERVATION_NAMES) or {}
    if not isinstance(declared, Mapping):
        declared = {WHOLE: declared}
    names = declared.get(key or WHOLE, ())
    if isinstance(names, str):
        names = [names]

    indices = {}
    if len(names) == size:
        indices = {Label.parse(str(name)).name: index for index, name in enumerate(names)}
    prefix = f"{key}/" if key else ""
    return indices | {f"{prefix}{index}": index for index in range(size)}
