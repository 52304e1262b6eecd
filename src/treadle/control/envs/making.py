"""Makes one environment from the settings, wrapped as they say."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from treadle.control.envs import pools
from treadle.control.envs.drawn_parameters import DrawnParameters
from treadle.control.envs.observation_noise import ObservationNoise
from treadle.control.settings import EnvSettings
from treadle.errors import UserError, did_you_mean, require
from treadle.tasks.functions import load_function
from treadle.tasks.settings import Function

ATARI_FRAMES = 4
# Gymnasium's wrappers that keep running statistics, and the settings that replace them.
NORMALISERS = {
    "NormalizeObservation": "normalise_observations",
    "NormalizeReward": "normalise_rewards",
}

# The environments that exist in this process, by their `id`.
_made_envs = WeakValueDictionary[int, Any]()


def find_spec(env: Function | None) -> EnvSpec | None:
    """Return the spec of a Gymnasium id, or None if `env` is or names a function.

    A spec works in other processes too, where nobody has registered its id.
    """
    if not isinstance(env, str) or env.startswith(pools.PREFIX):
        return None
    module_name, _, name = env.rpartition(":")
    if module_name.endswith(".py") or name.endswith(".py"):
        return None
    # Importing a package also registers its environments.
    if module_name and hasattr(_import(module_name, "env"), name):
        return None
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale-py", name)
        importlib.import_module("ale_py")

    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec for spec in gymnasium.registry.values() if spec.id.startswith(f"{name}-v")]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    raise UserError(
        f"env: Gymnasium has no environment '{name}'.{did_you_mean(name, gymnasium.registry)} "
        "For one that a package registers, write PACKAGE:ID, and for your own, FILE.py:FUNCTION."
    )


def _import(module_name: str, setting: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"{setting}: cannot import {module_name} ({error}). "
            "Install it, or write FILE.py:FUNCTION."
        ) from None


def find_function(function: Function, setting: str) -> Callable[..., Any]:
    """Return the function that a setting gives, or names as `FILE.py:NAME` or `MODULE:NAME`."""
    if not isinstance(function, str):
        return load_function(function, setting)
    module_name, _, name = function.rpartition(":")
    if not module_name or module_name.endswith(".py"):
        return load_function(function, setting)
    module = _import(module_name, setting)
    if not hasattr(module, name):
        suggestion = did_you_mean(name, dir(module))
        raise UserError(f"{setting}: {module_name} has no '{name}'.{suggestion}")
    return getattr(module, name)


def parameters_of(settings: EnvSettings) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the function that makes the environment."""
    return inspect.signature(_env_function(settings)).parameters


def default_arguments(settings: EnvSettings) -> dict[str, Any]:
    """Return the values of those arguments that the environment can do without."""
    spec = find_spec(settings.env)
    if spec is None:
        parameters = parameters_of(settings)
    elif isinstance(spec.entry_point, str):
        parameters = inspect.signature(load_env_creator(spec.entry_point)).parameters
    else:
        assert spec.entry_point
        parameters = inspect.signature(spec.entry_point).parameters
    defaults = {
        name: own.default for name, own in parameters.items() if own.default is not own.empty
    }
    if spec:
        return defaults | spec.kwargs
    return defaults


def _env_function(settings: EnvSettings) -> Callable[..., Any]:
    assert settings.env
    if isinstance(settings.env, str) and settings.env.startswith(pools.PREFIX):
        return partial(pools.PoolEnv, settings.env.removeprefix(pools.PREFIX))
    return find_function(settings.env, "env")


def is_parallel(env: Any) -> bool:
    """Return whether it is one of PettingZoo's, without importing that optional package."""
    return hasattr(env, "possible_agents")


def make_env(settings: EnvSettings, spec: EnvSpec | None, **arguments: Any) -> Any:
    """Return a new single, vector or parallel environment, with all its wrappers."""

    def make(drawn: dict[str, Any]) -> Any:
        return _make_wrapped(settings, spec, settings.env_args | drawn | arguments)

    if settings.env_ranges:
        return DrawnParameters(make, settings.env_ranges)
    return make({})


def _make_wrapped(settings: EnvSettings, spec: EnvSpec | None, arguments: dict[str, Any]) -> Any:
    env = _make_unwrapped(settings, spec, arguments)
    _refuse_unsupported(env)
    _refuse_reuse(env)
    if not isinstance(env, gymnasium.Env):
        _refuse_settings_of_single_envs(settings)
        return _with_wrappers(env, settings)

    if settings.max_episode_steps and not spec:
        env = gymnasium.wrappers.TimeLimit(_without_time_limits(env), settings.max_episode_steps)
    if settings.observation_noise:
        env = ObservationNoise(env, settings.observation_noise)
    frames = settings.frame_stack or 1
    if settings.atari:
        require("opencv-python-headless", "atari", module="cv2")
        env = gymnasium.wrappers.AtariPreprocessing(env)
        frames = settings.frame_stack or ATARI_FRAMES
    env = _with_wrappers(env, settings)
    if frames > 1:
        env = gymnasium.wrappers.FrameStackObservation(env, frames)
    return env


def _make_unwrapped(settings: EnvSettings, spec: EnvSpec | None, arguments: dict[str, Any]) -> Any:
    if spec is None:
        return _env_function(settings)(**arguments)
    if settings.atari:
        # The preprocessing skips frames itself.
        arguments = {"frameskip": 1} | arguments
    try:
        return gymnasium.make(
            spec, settings.max_episode_steps, disable_env_checker=True, **arguments
        )
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"{spec.id} needs a package: {error}") from None


def _refuse_unsupported(env: Any) -> None:
    if hasattr(env, "agent_iter"):
        raise UserError(
            "env: this PettingZoo environment takes turns. Only parallel ones work: "
            "use its parallel_env."
        )
    if not (isinstance(env, gymnasium.Env | VectorEnv) or is_parallel(env)):
        raise UserError(
            f"env: the function returned {type(env).__name__}. It must return a gymnasium.Env, a "
            "gymnasium.vector.VectorEnv or a pettingzoo.ParallelEnv."
        )


def _refuse_reuse(env: Any) -> None:
    """Remember the environment, and raise `UserError` if it was returned before."""
    unwrapped = getattr(env, "unwrapped", env)
    if id(unwrapped) in _made_envs:
        raise UserError(
            "env: the function returned the same environment twice. "
            "It must make a new one each time."
        )
    _made_envs[id(unwrapped)] = unwrapped


def _refuse_settings_of_single_envs(settings: EnvSettings) -> None:
    for key in ("env_ranges", "observation_noise", "atari", "frame_stack", "max_episode_steps"):
        if getattr(settings, key):
            raise UserError(
                f"{key} applies to single environments only. "
                "Do it in your function, or by wrappers."
            )


def _without_time_limits(env: gymnasium.Env) -> gymnasium.Env:
    """Take every `TimeLimit` out of the wrappers, such as the one that `gymnasium.make` adds."""
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        return _without_time_limits(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limits(env.env)
    return env


def _with_wrappers(env: Any, settings: EnvSettings) -> Any:
    for wrapper in settings.wrappers:
        env = _wrap(env, wrapper)
    _refuse_normalisers(env)
    return env


def _wrap(env: Any, wrapper: Function | dict[str, Any]) -> Any:
    """Apply one entry of `wrappers`: a name, a function, or a table of either and its arguments."""
    if not isinstance(wrapper, dict):
        arguments = {}
        name: Any = wrapper
    else:
        arguments = dict(wrapper)
        name = arguments.pop("name", None)
    if not name:
        raise UserError(
            f"wrappers: {wrapper} has no name. Write it as {{name = ..., ARGUMENT = ...}}."
        )
    is_gymnasiums = isinstance(name, str) and ":" not in name
    if is_gymnasiums and isinstance(env, VectorEnv):
        name = f"gymnasium.wrappers.vector:{name}"
    elif is_gymnasiums:
        name = f"gymnasium.wrappers:{name}"
    return find_function(name, "wrappers")(env, **arguments)


def _refuse_normalisers(env: Any) -> None:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        name = type(env).__name__
        if name in NORMALISERS:
            raise UserError(
                f"The wrapper {name} keeps statistics that the run can neither save nor share "
                f"with its evaluations. Remove it: {NORMALISERS[name]} does that job, and is on by "
                "default for ppo."
            )
        env = env.env
