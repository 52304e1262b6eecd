"""EnvPool's environments, which run in C++ on a pool of threads, as `envpool:TASK`."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from treadle.errors import UserError, did_you_mean, require

PREFIX = "envpool:"
# EnvPool's own entries of `info`, which say nothing about an episode.
BOOKKEEPING = ("env_id", "players", "elapsed_step")


class PoolEnv(VectorEnv):
    """A pool that follows the seed of a reset. EnvPool takes a seed only when a pool is made."""

    def __init__(self, task: str, num_envs: int, **arguments: Any) -> None:
        require("envpool", f"{PREFIX}{task}")
        self._task = task
        self._arguments = arguments
        self.num_envs = num_envs
        self._pool = self._new_pool(seed=0)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self._pool.single_observation_space
        self.single_action_space = self._pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _new_pool(self, seed: int) -> Any:
        import envpool

        tasks = envpool.list_all_envs()
        if self._task not in tasks:
            hint = did_you_mean(self._task, tasks)
            raise UserError(f"env: EnvPool has no environment '{self._task}'.{hint}")
        arguments = self._arguments | {"num_envs": self.num_envs, "seed": seed}
        # Gymnasium warns that EnvPool's bounds are rounded to float32, which no user can change.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            try:
                pool = envpool.make_gymnasium(self._task, **arguments)
            except TypeError as error:
                raise UserError(f"env_args do not fit EnvPool's {self._task}: {error}") from None
            _ = pool.single_observation_space, pool.single_action_space
        if pool.is_async:
            raise UserError(
                "env_args: all of a pool's environments step at once, so omit batch_size."
            )
        return pool

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes. With a seed, environment i gets `seed + i`."""
        if seed is not None:
            self._pool.close()
            self._pool = self._new_pool(seed)
        observation, info = self._pool.reset(options=options)
        return observation, _without_bookkeeping(info)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take an action in each environment."""
        observation, rewards, terminated, truncated, info = self._pool.step(actions)
        return observation, rewards, terminated, truncated, _without_bookkeeping(info)

    def render(self) -> Any:
        """Return the first environment's picture in a sequence, if pictures were asked for."""
        if self._arguments.get("render_mode") is None:
            return None
        return list(self._pool.render())

    def close_extras(self, **kwargs: Any) -> None:
        """End the pool's threads."""
        self._pool.close()


def _without_bookkeeping(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in BOOKKEEPING}
