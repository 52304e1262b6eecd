"""Steps one Gymnasium environment directly. A vector of one takes several times as long."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from treadle.control.envs.copies import check_observation, checked_reset, checked_step
from treadle.control.envs.outputs import (
    read_mask,
    read_observation,
    read_override,
    refuse_late_mask,
)
from treadle.control.envs.steps import EpisodeOutcome, Step
from treadle.control.spaces import MASK, OVERRIDE, SOLO, Arrays, Team, find_mask


class SingleEnv:
    """The `Envs` of one slot, for episodes that each begin with a call of `reset`.

    Its outcomes have no metrics, since the probe on the plant reads `info`.
    """

    def __init__(self, env: gymnasium.Env, team: Team) -> None:
        self._env = env
        self._team = team
        self._parts = team.parts
        self._has_mask_method = env.has_wrapper_attr("action_masks")
        self._valid = np.ones(1, bool)

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start an episode."""
        self._return = 0.0
        self._length = 0
        observation, info = checked_reset(self._env.reset(seed=seed))
        return {SOLO: self._read(observation, info)}

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take the action."""
        result = checked_step(self._env.step(actions[SOLO][0]))
        observation, reward, terminated, truncated, info = result
        self._return += reward
        self._length += 1
        observations = self._read(observation, info)
        overrides = {}
        if info.get(OVERRIDE) is not None:
            overrides[0] = read_override(info[OVERRIDE], self._team.actions)

        has_ended = terminated or truncated
        step = Step(
            observations=observations,
            rewards=np.array([reward], np.float32),
            valid=self._valid,
            ended=np.array([has_ended]),
            terminated=np.array([terminated]),
            final_observations=observations if has_ended else None,
            overrides=overrides,
        )
        episodes = []
        if has_ended:
            episodes.append(EpisodeOutcome(self._return, self._length, not terminated, {}))
        return {SOLO: step}, episodes

    def _read(self, observation: Any, info: Mapping[str, Any]) -> Arrays:
        check_observation(observation, self._parts)
        arrays = read_observation(observation, self._parts)
        if not self._team.masked:
            refuse_late_mask(info)
        elif self._has_mask_method:
            mask = self._env.get_wrapper_attr("action_masks")()
            arrays[MASK] = read_mask(mask, self._team.actions)
        else:
            arrays[MASK] = read_mask(find_mask(observation, info), self._team.actions)
        return {key: array[None] for key, array in arrays.items()}

    def unfinished(self) -> EpisodeOutcome:
        """Return the episode so far."""
        return EpisodeOutcome(self._return, self._length, truncated=True, metrics={})

    def render(self) -> Any:
        """Return the environment's picture."""
        return self._env.render()

    def close(self) -> None:
        """Close the environment."""
        self._env.close()
