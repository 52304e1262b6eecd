"""Adapts a Gymnasium vector environment, in any of its three autoreset modes.

When an episode ends, `NEXT_STEP` spends the following step on the reset. `SAME_STEP` resets at
once, and puts the last observation into `info`. `DISABLED` leaves the reset to its user.

In a vector's `info` each key holds a value for every slot, and `_KEY` says which slots gave one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from treadle.control.envs.copies import NUMBER_KINDS
from treadle.control.envs.outputs import (
    read_mask,
    read_observation,
    read_override,
    refuse_late_mask,
)
from treadle.control.envs.steps import COST, EpisodeOutcome, InfoMetrics, Step
from treadle.control.spaces import MASK, OVERRIDE, SOLO, Arrays, Team, find_mask, select, stack
from treadle.errors import EnvFailed


def find_mask_method(env: Any) -> Callable[[], Any] | None:
    """Return `action_masks`, sb3-contrib's convention, if the vector or all its copies have it."""
    vector = env.unwrapped
    for holder in (env, vector):
        if hasattr(holder, "action_masks"):
            return holder.action_masks
    has_copies = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    if has_copies and all(vector.call("has_wrapper_attr", "action_masks")):
        return partial(vector.call, "action_masks")
    return None


class VectorEnvs:
    """The `Envs` of one team, with a slot for each environment of the vector."""

    def __init__(self, env: VectorEnv, team: Team) -> None:
        self._env = env
        self._team = team
        self._parts = team.parts
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_next_step = self._mode == AutoresetMode.NEXT_STEP
        self._mask_method = find_mask_method(env)
        self._batch_shape = (env.num_envs,)
        self._all_slots = np.ones(env.num_envs, bool)

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start a new episode in every slot."""
        slots = len(self._all_slots)
        self._next_valid = self._all_slots
        self._step_count = 0
        # These describe each slot's present episode.
        self._returns = np.zeros(slots)
        self._first_steps = np.zeros(slots, int)
        self._info_metrics = [InfoMetrics() for _ in range(slots)]
        observation, info = self._env.reset(seed=seed)
        return {SOLO: self._read(observation, info)}

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take an action in every slot, and start new episodes where they end."""
        observation, reward, terminated, truncated, info = self._env.step(actions[SOLO])
        valid = self._next_valid
        self._next_valid = self._all_slots
        observations = self._read(observation, info)
        rewards = np.array(reward, np.float32)
        terminated = np.logical_and(terminated, valid)
        ended = np.logical_or(terminated, truncated) & valid
        self._step_count += 1
        self._returns += rewards * valid

        overrides = {}
        if info and self._mode == AutoresetMode.SAME_STEP:
            # Where an episode ended, `info` is already the next episode's.
            overrides = self._read_info(info, valid & ~ended)
            overrides |= self._read_info(info.get("final_info", {}), ended)
        elif info:
            overrides = self._read_info(info, valid)

        finals = None
        episodes = []
        if np.count_nonzero(ended):
            finals = self._final_observations(ended, observations, info)
            self._restart(ended, observations)
            episodes = [self._end_episode(slot, terminated[slot]) for slot in _indices(ended)]
        step = Step(
            observations=observations,
            rewards=rewards,
            valid=valid,
            ended=ended,
            terminated=terminated,
            final_observations=finals,
            overrides=overrides,
            resets_next_step=self._resets_next_step,
            costs=self._read_costs(info, valid, ended),
        )
        return {SOLO: step}, episodes

    def _read_costs(
        self, info: dict[str, Any], valid: np.ndarray, ended: np.ndarray
    ) -> np.ndarray | None:
        """Return each slot's cost, or None if the environment gives none."""
        final_info = info.get("final_info", {})
        if COST not in info and COST not in final_info:
            return None
        costs = self._costs_in(info)
        if self._mode == AutoresetMode.SAME_STEP:
            costs = np.where(ended, self._costs_in(final_info), costs)
        return np.where(valid, costs, 0).astype(np.float32)

    def _costs_in(self, info: dict[str, Any]) -> np.ndarray:
        if not self._is_a_number_for_each_slot(info.get(COST)):
            return np.full(self._batch_shape, np.nan)
        return np.where(info.get(f"_{COST}", True), info[COST], np.nan)

    def _final_observations(
        self, ended: np.ndarray, observations: Arrays, info: dict[str, Any]
    ) -> Arrays:
        """Return a copy of the last observation of each episode that ended."""
        if self._mode != AutoresetMode.SAME_STEP:
            return select(observations, ended)
        if "final_obs" not in info:
            raise EnvFailed(
                "Its autoreset mode is SameStep, and an episode ended without info['final_obs']."
            )
        return stack([self._read_final(info, slot) for slot in _indices(ended)])

    def _restart(self, ended: np.ndarray, observations: Arrays) -> None:
        """See that the ended slots start anew. If that is done here, update their observations."""
        if self._mode == AutoresetMode.NEXT_STEP:
            self._next_valid = ~ended
        elif self._mode == AutoresetMode.DISABLED:
            observation, info = self._env.reset(options={"reset_mask": ended.copy()})
            for key, values in self._read(observation, info).items():
                observations[key][ended] = values[ended]

    def _read(self, observation: Any, info: dict[str, Any]) -> Arrays:
        arrays = read_observation(observation, self._parts, self._batch_shape)
        if self._team.masked:
            masks = self._find_masks(observation, info)
            arrays[MASK] = read_mask(masks, self._team.actions, self._batch_shape)
        else:
            refuse_late_mask(info)
        return arrays

    def _find_masks(self, observation: Any, info: dict[str, Any]) -> Any:
        if self._mask_method:
            return self._mask_method()
        masks = find_mask(observation, info)
        if MASK not in info:
            return masks
        # Where a copy gave no mask, which allows all, the vector has put zeros or None.
        filled = []
        for mask, was_given in zip(masks, info.get(f"_{MASK}", self._all_slots), strict=True):
            filled.append(read_mask(mask if was_given else None, self._team.actions))
        return filled

    def _read_final(self, info: dict[str, Any], slot: int) -> Arrays:
        observation = info["final_obs"][slot]
        arrays = read_observation(observation, self._parts)
        if self._team.masked:
            final_info = info.get("final_info", {})
            slot_info = {}
            if MASK in final_info:
                slot_info[MASK] = final_info[MASK][slot]
            arrays[MASK] = read_mask(find_mask(observation, slot_info), self._team.actions)
        return arrays

    def _read_info(self, info: dict[str, Any], slots: np.ndarray) -> dict[int, np.ndarray]:
        """Add the numbers in `info` to these slots' metrics, and return their overrides."""
        self._add_metrics(info, slots)
        actions = info.get(OVERRIDE)
        if actions is None:
            return {}
        overrides = {}
        for slot in _indices(slots & info.get(f"_{OVERRIDE}", True)):
            if actions[slot] is not None:
                overrides[slot] = read_override(actions[slot], self._team.actions)
        return overrides

    def _add_metrics(self, info: dict[str, Any], slots: np.ndarray, prefix: str = "") -> None:
        for key, values in info.items():
            if str(key).startswith(("_", "final_info", OVERRIDE)):
                continue
            name = f"{prefix}{key}"
            if isinstance(values, dict):
                self._add_metrics(values, slots, f"{name}/")
            elif self._is_a_number_for_each_slot(values):
                numbers = values.tolist()
                for slot in _indices(slots & info.get(f"_{key}", True)):
                    self._info_metrics[slot].add(name, numbers[slot])

    def _is_a_number_for_each_slot(self, values: Any) -> bool:
        return (
            isinstance(values, np.ndarray)
            and values.shape == self._batch_shape
            and values.dtype.kind in NUMBER_KINDS
        )

    def _end_episode(self, slot: int, terminated: bool) -> EpisodeOutcome:
        """Return a slot's episode, and start counting its next one."""
        episode = EpisodeOutcome(
            reward=float(self._returns[slot]),
            length=self._step_count - int(self._first_steps[slot]),
            truncated=not terminated,
            metrics=self._info_metrics[slot].metrics(),
            env=slot,
            extremes=self._info_metrics[slot].extremes(),
        )
        self._returns[slot] = 0
        self._info_metrics[slot] = InfoMetrics()
        self._first_steps[slot] = self._step_count
        if self._resets_next_step:
            self._first_steps[slot] += 1
        return episode

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far."""
        return self._end_episode(0, terminated=False)

    def render(self) -> Any:
        """Return the first environment's picture, or None if there is none."""
        pictures = self._env.render()
        if not pictures:
            return None
        return next(iter(pictures))

    def close(self) -> None:
        """Close the vector."""
        self._env.close()


def _indices(flags: np.ndarray) -> list[int]:
    return flags.nonzero()[0].tolist()
