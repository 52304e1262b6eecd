"""A Gymnasium vector environment, in any of its three autoreset modes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from treadle.control.envs.steps import Episode, InfoFigures, Step
from treadle.control.spaces import (
    MASK,
    OVERRIDE,
    SOLO,
    Arrays,
    Team,
    find_mask,
    read,
    read_mask,
    read_override,
    refuse_late_mask,
    select,
    stack,
)
from treadle.errors import EnvFailed


def mask_method(env: Any) -> Callable[[], Any] | None:
    """sb3-contrib's convention, on the vector environment or on each of its copies."""
    for holder in (env, env.unwrapped):
        if hasattr(holder, "action_masks"):
            return holder.action_masks
    has_copies = isinstance(vector := env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    has_method = has_copies and all(vector.call("has_wrapper_attr", "action_masks"))
    return partial(vector.call, "action_masks") if has_method else None


class VectorEnvs:
    def __init__(self, env: VectorEnv, team: Team) -> None:
        self._env, self._team, self._parts = env, team, team.parts
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mask_method, self._lanes = mask_method(env), (env.num_envs,)
        self._all, self._lingers = np.ones(self._lanes, bool), self._mode == AutoresetMode.NEXT_STEP

    def reset(self, seed: int) -> dict[str, Arrays]:
        self._valid, self._clock = self._all, 0
        self._returns, self._began = np.zeros(self._lanes), np.zeros(self._lanes, int)
        self._infos = [InfoFigures() for _ in self._all]
        return {SOLO: self._read(*self._env.reset(seed=seed))}

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        observation, reward, terminated, truncated, info = self._env.step(actions[SOLO])
        valid, self._valid, observations = self._valid, self._all, self._read(observation, info)
        rewards, terminated = np.array(reward, np.float32), np.logical_and(terminated, valid)
        ended = np.logical_or(terminated, truncated) & valid
        self._clock += 1
        self._returns += rewards * valid
        finals, episodes, overrides = None, [], {}
        if info and self._mode == AutoresetMode.SAME_STEP:
            overrides = self._note(info, valid & ~ended) | self._note(
                info.get("final_info", {}), ended
            )
        elif info:
            overrides = self._note(info, valid)
        if np.count_nonzero(ended):
            finals, observations = self._restart(ended, observations, info)
            episodes = [
                self._close_episode(lane, terminated[lane]) for lane in ended.nonzero()[0].tolist()
            ]
        return {
            SOLO: Step(
                observations, rewards, valid, ended, terminated, finals, overrides, self._lingers
            )
        }, episodes

    def _restart(
        self, ended: np.ndarray, observations: Arrays, info: dict[str, Any]
    ) -> tuple[Arrays, Arrays]:
        """The last observations of the episodes that ended, and those to act on."""
        if self._mode == AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise EnvFailed(
                    "Its autoreset mode is SameStep, and an episode ended without info['final_obs']."
                )
            last_info, lanes = info.get("final_info", {}), ended.nonzero()[0].tolist()
            return stack(
                [self._read_final(info["final_obs"][lane], last_info, lane) for lane in lanes]
            ), observations
        finals = select(observations, ended)
        if self._lingers:  # the next step only resets them
            self._valid = ~ended
        else:
            for key, fresh in self._read(
                *self._env.reset(options={"reset_mask": ended.copy()})
            ).items():
                observations[key][ended] = fresh[ended]
        return finals, observations

    def _read(self, observation: Any, info: dict[str, Any]) -> Arrays:
        arrays = read(observation, self._parts, self._lanes)
        if self._team.masked:
            mask = self._mask_method() if self._mask_method else find_mask(observation, info)
            if (
                MASK in info and not self._mask_method
            ):  # a vector's info is zeros or None where a copy gave none
                given = zip(mask, info.get(f"_{MASK}", self._all), strict=True)
                mask = [
                    read_mask(own if has else None, self._team.actions, ()) for own, has in given
                ]
            arrays[MASK] = read_mask(mask, self._team.actions, self._lanes)
        else:
            refuse_late_mask(info)
        return arrays

    def _read_final(self, observation: Any, info: dict[str, Any], lane: int) -> Arrays:
        arrays = read(observation, self._parts, ())
        if self._team.masked:
            mask = find_mask(observation, {MASK: info[MASK][lane]} if MASK in info else {})
            arrays[MASK] = read_mask(mask, self._team.actions, ())
        return arrays

    def _note(self, info: dict[str, Any], lanes: np.ndarray) -> dict[int, np.ndarray]:
        """Keep its figures, and return its overrides."""
        for key, values, given in _numbers(info, lanes):
            for lane in given.nonzero()[0].tolist():
                self._infos[lane].add(key, values[lane])
        if (actions := info.get(OVERRIDE)) is None:
            return {}
        overridden = (lanes & info.get(f"_{OVERRIDE}", True)).nonzero()[0].tolist()
        return {
            i: read_override(actions[i], self._team.actions)
            for i in overridden
            if actions[i] is not None
        }

    def _close_episode(self, lane: int, terminated: bool) -> Episode:
        length, metrics = self._clock - int(self._began[lane]), self._infos[lane].metrics()
        episode = Episode(float(self._returns[lane]), length, not terminated, metrics, lane)
        self._returns[lane], self._infos[lane] = 0, InfoFigures()
        self._began[lane] = self._clock + self._lingers
        return episode

    def unfinished(self) -> Episode:
        return self._close_episode(0, terminated=False)

    def render(self) -> Any:
        return next(iter(self._env.render() or ()), None)

    def close(self) -> None:
        self._env.close()


def _numbers(
    info: dict[str, Any], lanes: np.ndarray, prefix: str = ""
) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each key that holds a number a lane, its values, and which of `lanes` gave one."""
    for key, values in info.items():
        if str(key).startswith(("_", "final_info", OVERRIDE)):
            continue
        if isinstance(values, dict):
            yield from _numbers(values, lanes, f"{prefix}{key}/")
        elif (
            isinstance(values, np.ndarray)
            and values.shape == lanes.shape
            and values.dtype.kind in "biuf"
        ):
            yield f"{prefix}{key}", values.tolist(), lanes & info.get(f"_{key}", True)
