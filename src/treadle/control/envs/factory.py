"""Finds out what kind of environment the settings name, and makes many of it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from treadle.control.envs.copies import checked_copies
from treadle.control.envs.making import find_spec, is_parallel, make_env, parameters_of
from treadle.control.envs.parallel import ParallelEnvs, teams_of
from treadle.control.envs.steps import Envs
from treadle.control.envs.vector import VectorEnvs, find_mask_method
from treadle.control.initial_action import with_declared_start
from treadle.control.names import named_by_metadata
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO, Team, find_mask
from treadle.errors import UserError

DEFAULT_FRAMES_PER_SECOND = 30


@dataclass(frozen=True)
class EnvFactory:
    """Makes a run's environments, in any process."""

    settings: EnvSettings
    spec: EnvSpec | None  # None if a function makes the environment
    # "native" is a single environment that has a vector form too. "parallel" is PettingZoo's.
    kind: Literal["single", "native", "vector", "parallel"]
    teams: dict[str, Team]
    fixed_size: int | None = None  # of a vector environment whose function takes no `num_envs`
    frames_per_second: float = DEFAULT_FRAMES_PER_SECOND
    hides_autoreset: bool = False  # true of a vector environment that does not declare its mode
    warnings: tuple[str, ...] = ()  # about the names that it declares

    @classmethod
    def from_settings(cls, settings: EnvSettings) -> "EnvFactory":
        """Make the environment once and reset it, to learn its kind and its spaces."""
        spec = find_spec(settings.env)
        takes_size = (
            spec is None
            and "num_envs" in parameters_of(settings)
            and "num_envs" not in settings.env_args
        )
        arguments = {"num_envs": 1} if takes_size else {}
        with closing(make_env(settings, spec, **arguments)) as env:
            new_factory = partial(cls._with_metadata, settings, spec, getattr(env, "metadata", {}))
            if is_parallel(env):
                return new_factory(kind="parallel", teams=teams_of(env, settings))
            if settings.central_critic or settings.policies != "shared":
                raise UserError(
                    "mappo, central_critic and policies are for PettingZoo's environments, and "
                    "this one has one agent. Use ppo; its critic can see more through privileged."
                )
            if isinstance(env, VectorEnv):
                return new_factory(
                    kind="vector",
                    fixed_size=None if takes_size else env.num_envs,
                    hides_autoreset="autoreset_mode" not in env.metadata,
                    teams=_only_team(env, settings),
                )
            teams = _only_team(checked_copies(lambda: env, 1), settings)
            if _has_native_vector(spec, settings, teams):
                return new_factory(kind="native", teams=teams)
            return new_factory(kind="single", teams=teams)

    @classmethod
    def _with_metadata(
        cls,
        settings: EnvSettings,
        spec: EnvSpec | None,
        metadata: dict[str, Any],
        teams: dict[str, Team],
        **fields: Any,
    ) -> "EnvFactory":
        """Return a factory with the environment's frame rate, names and initial action."""
        named_teams = {}
        warnings = []
        for name, team in teams.items():
            named_teams[name], misfits = named_by_metadata(
                with_declared_start(team, metadata), metadata, settings.frame_stack or 1
            )
            warnings += misfits
        return cls(
            settings,
            spec,
            teams=named_teams,
            frames_per_second=metadata.get("render_fps") or DEFAULT_FRAMES_PER_SECOND,
            warnings=tuple(warnings),
            **fields,
        )

    @property
    def is_single(self) -> bool:
        """Return whether it is one Gymnasium environment, of which copies can be made."""
        return self.kind in ("single", "native")

    @property
    def can_split(self) -> bool:
        """Return whether its copies give the same results in any number of processes."""
        return self.kind in ("single", "parallel")

    @property
    def render_arguments(self) -> dict[str, Any]:
        """Return the arguments that make it render pictures."""
        if self.spec or _takes_render_mode(self.settings):
            return {"render_mode": "rgb_array"}
        # The function may have chosen a mode itself.
        return {}

    def make(self, size: int, *, native: bool = True, **arguments: Any) -> Envs:
        """Return that many environments in this process, each made with `arguments`.

        `native` allows a single environment's own vector form. Otherwise it is copied.
        """
        make_one = partial(make_env, self.settings, self.spec, **arguments)
        if self.kind == "parallel":
            return ParallelEnvs([make_one() for _ in range(size)], self.teams)
        if self.kind == "vector":
            env = self._make_vector(make_one, size)
        elif self.kind == "native" and native:
            env = _make_native_vector(self.spec, self.settings, size)
        else:
            env = checked_copies(make_one, size)
        return VectorEnvs(env, self.teams[SOLO])

    def _make_vector(self, make: Callable[..., VectorEnv], size: int) -> VectorEnv:
        env = make() if self.fixed_size else make(num_envs=size)
        if env.num_envs != size:
            raise UserError(
                f"env: asked for num_envs={size}, the function made {env.num_envs} environments."
            )
        return env


def _takes_render_mode(settings: EnvSettings) -> bool:
    return any(
        parameter.name == "render_mode" or parameter.kind == parameter.VAR_KEYWORD
        for parameter in parameters_of(settings).values()
    )


def _only_team(env: VectorEnv, settings: EnvSettings) -> dict[str, Team]:
    """Return the one team of a Gymnasium environment, under its name."""
    build_team = partial(
        Team.of, env.single_observation_space, env.single_action_space, settings.privileged
    )
    # This names an unsupported space before it can break the reset.
    build_team(masked=False)
    observation, info = env.reset(seed=0)
    masked = find_mask(observation, info) is not None or find_mask_method(env) is not None
    return {SOLO: build_team(masked=masked)}


def _make_native_vector(spec: Any, settings: EnvSettings, size: int) -> VectorEnv:
    arguments = dict(settings.env_args)
    if settings.max_episode_steps:
        arguments["max_episode_steps"] = settings.max_episode_steps
    return gymnasium.make_vec(spec, size, "vector_entry_point", **arguments)


def _has_native_vector(spec: EnvSpec | None, settings: EnvSettings, teams: dict[str, Team]) -> bool:
    """Return whether there is a vector form that takes the same arguments and has these spaces."""
    if spec is None or not spec.vector_entry_point:
        return False
    if settings.wrappers or settings.atari or settings.frame_stack or settings.env_processes:
        return False
    if settings.env_ranges or settings.observation_noise:
        return False
    try:
        with closing(_make_native_vector(spec, settings, 1)) as env:
            return _only_team(env, settings) == teams
    except TypeError:
        return False
