"""What kind of environment the settings name, and how to run many of it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from treadle.control.envs.copies import copies
from treadle.control.envs.making import find_spec, is_parallel, make_env, parameters_of
from treadle.control.envs.parallel import ParallelEnvs, teams_of
from treadle.control.envs.steps import Envs
from treadle.control.envs.vector import VectorEnvs, mask_method
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO, Team, find_mask
from treadle.errors import UserError

Wrap = Callable[[gymnasium.Env], gymnasium.Env]


@dataclass(frozen=True)
class EnvFactory:
    settings: EnvSettings
    spec: EnvSpec | None
    kind: Literal[
        "single", "native", "vector", "parallel"
    ]  # native: a single one that has a vector form too
    teams: dict[str, Team]
    fixed_size: int | None = None  # of a vector environment whose function takes no `num_envs`
    frames_per_second: float = 30
    hides_autoreset: bool = False  # a vector environment that does not declare its mode

    @classmethod
    def survey(cls, settings: EnvSettings) -> "EnvFactory":
        """Makes the environment once, and resets it."""
        spec = find_spec(settings.env)
        is_sized = (
            not spec
            and "num_envs" in parameters_of(settings)
            and "num_envs" not in settings.env_args
        )
        with closing(make_env(settings, spec, **({"num_envs": 1} if is_sized else {}))) as env:
            rate = getattr(env, "metadata", {}).get("render_fps") or cls.frames_per_second
            if is_parallel(env):
                return cls(settings, spec, "parallel", teams_of(env, settings), None, rate)
            if settings.central_critic or settings.policies != "shared":
                raise UserError(
                    "mappo, central_critic and policies are for PettingZoo's environments, and this one has one agent. "
                    "Use ppo; its critic can see more through privileged."
                )
            if isinstance(env, VectorEnv):
                size, hides_autoreset = (
                    None if is_sized else env.num_envs,
                    "autoreset_mode" not in env.metadata,
                )
                return cls(
                    settings, spec, "vector", _solo(env, settings), size, rate, hides_autoreset
                )
            teams = _solo(copies(lambda: env, 1), settings)
            return cls(
                settings,
                spec,
                "native" if _has_native(spec, settings, teams) else "single",
                teams,
                None,
                rate,
            )

    @property
    def can_split(self) -> bool:
        """Its copies give the same results in any process."""
        return self.kind in ("single", "parallel")

    @property
    def filming(self) -> dict[str, Any]:
        """The arguments that make it render. One that takes no `render_mode` may have chosen its own."""
        parameters = () if self.spec else parameters_of(self.settings).values()
        takes_it = self.spec or any(
            own.name == "render_mode" or own.kind == own.VAR_KEYWORD for own in parameters
        )
        return {"render_mode": "rgb_array"} if takes_it else {}

    def make(
        self, size: int, *, native: bool = True, around: Wrap = lambda env: env, **arguments: Any
    ) -> Envs:
        """That many environments, in this process. Copies of a single one get `around` as their last wrapper."""
        one = partial(make_env, self.settings, self.spec, **arguments)
        if self.kind == "parallel":
            return ParallelEnvs([one() for _ in range(size)], self.teams)
        if self.kind == "vector":
            env = one() if self.fixed_size else one(num_envs=size)
            if env.num_envs != size:
                raise UserError(
                    f"env: asked for num_envs={size}, the function made {env.num_envs} environments."
                )
        elif self.kind == "native" and native:
            env = _native(self.spec, self.settings, size)
        else:
            env = copies(lambda: around(one()), size)
        return VectorEnvs(env, self.teams[SOLO])


def _solo(env: VectorEnv, settings: EnvSettings) -> dict[str, Team]:
    spaces = env.single_observation_space, env.single_action_space, settings.privileged
    Team.of(*spaces, masked=False)  # an unsupported space is named before it can break the reset
    masked = find_mask(*env.reset(seed=0)) is not None or bool(mask_method(env))
    return {SOLO: Team.of(*spaces, masked=masked)}


def _native(spec: Any, settings: EnvSettings, size: int) -> VectorEnv:
    limit: dict[str, Any] = (
        {"max_episode_steps": settings.max_episode_steps} if settings.max_episode_steps else {}
    )
    return gymnasium.make_vec(spec, size, "vector_entry_point", **settings.env_args | limit)


def _has_native(spec: EnvSpec | None, settings: EnvSettings, teams: dict[str, Team]) -> bool:
    """One that is the same task: it takes the same arguments, and has the same spaces."""
    if not (spec and spec.vector_entry_point):
        return False
    if settings.wrappers or settings.atari or settings.frame_stack or settings.env_processes:
        return False
    try:
        with closing(_native(spec, settings, 1)) as env:
            return _solo(env, settings) == teams
    except TypeError:
        return False
