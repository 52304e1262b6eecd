"""From settings to one environment, wrapped as they say."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

from treadle.control.settings import EnvSettings
from treadle.errors import UserError, did_you_mean, require
from treadle.tasks.functions import load_function
from treadle.tasks.settings import Function

ATARI_STACK = 4
NORMALISERS = {
    "NormalizeObservation": "normalise_observations",
    "NormalizeReward": "normalise_rewards",
}

_made = WeakValueDictionary[int, Any]()  # by id


def find_spec(env: Function | None) -> EnvSpec | None:
    """None if it names a function. A spec works in other processes too, where nobody has registered its id."""
    if not isinstance(env, str):
        return None
    home, _, name = env.rpartition(":")
    if (
        home.endswith(".py")
        or name.endswith(".py")
        or (home and hasattr(_module(home, "env"), name))
    ):
        return None
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale-py", name)
        importlib.import_module("ale_py")
    versions = {
        spec.version or 0: spec
        for spec in gymnasium.registry.values()
        if spec.id.startswith(f"{name}-v")
    }
    if spec := gymnasium.registry.get(name) or versions.get(max(versions, default=0)):
        return spec
    raise UserError(
        f"env: Gymnasium has no environment '{name}'.{did_you_mean(name, gymnasium.registry)} "
        "For one that a package registers, write PACKAGE:ID, and for your own, FILE.py:FUNCTION."
    )


def _module(name: str, key: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"{key}: cannot import {name} ({error}). Install it, or write FILE.py:FUNCTION."
        ) from None


def find_function(function: Function, key: str) -> Callable[..., Any]:
    home, _, name = function.rpartition(":") if isinstance(function, str) else ("", "", "")
    if not home or home.endswith(".py"):
        return load_function(function, key)
    if not hasattr(module := _module(home, key), name):
        raise UserError(f"{key}: {home} has no '{name}'.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def parameters_of(settings: EnvSettings) -> Mapping[str, inspect.Parameter]:
    """Those of the function that makes the environment."""
    assert settings.env
    return inspect.signature(find_function(settings.env, "env")).parameters


def is_parallel(env: Any) -> bool:
    return hasattr(env, "possible_agents")


def make_env(settings: EnvSettings, spec: EnvSpec | None, **arguments: Any) -> Any:
    arguments = (
        ({"frameskip": 1} if settings.atari and spec else {}) | settings.env_args | arguments
    )
    if spec:
        try:
            env = gymnasium.make(
                spec, settings.max_episode_steps, disable_env_checker=True, **arguments
            )
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"{spec.id} needs a package: {error}") from None
    else:
        assert settings.env
        env = find_function(settings.env, "env")(**arguments)
    if hasattr(env, "agent_iter"):
        raise UserError(
            "env: this PettingZoo environment takes turns. Only parallel ones work: use its parallel_env."
        )
    if not (isinstance(env, gymnasium.Env | VectorEnv) or is_parallel(env)):
        raise UserError(
            f"env: the function returned {type(env).__name__}. It must return a gymnasium.Env, a "
            "gymnasium.vector.VectorEnv or a pettingzoo.ParallelEnv."
        )
    if id(core := getattr(env, "unwrapped", env)) in _made:
        raise UserError(
            "env: the function returned the same environment twice. It must make a new one each time."
        )
    _made[id(core)] = core
    if not isinstance(env, gymnasium.Env):
        for key in ("atari", "frame_stack", "max_episode_steps"):
            if getattr(settings, key):
                raise UserError(
                    f"{key} applies to single environments only. Do it in your function, or by wrappers."
                )
        return _wrapped(env, settings)
    if settings.max_episode_steps and not spec:
        env = gymnasium.wrappers.TimeLimit(_without_time_limits(env), settings.max_episode_steps)
    if settings.atari:
        require("opencv-python-headless", "atari", module="cv2")
        env = gymnasium.wrappers.AtariPreprocessing(env)
    frames = settings.frame_stack or (ATARI_STACK if settings.atari else 1)
    env = _wrapped(env, settings)
    return gymnasium.wrappers.FrameStackObservation(env, frames) if frames > 1 else env


def _without_time_limits(env: gymnasium.Env) -> gymnasium.Env:
    """Take every `TimeLimit` out of the wrappers, such as the one that `gymnasium.make` adds."""
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        return _without_time_limits(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limits(env.env)
    return env


def _wrapped(env: Any, settings: EnvSettings) -> Any:
    for wrapper in settings.wrappers:
        arguments = dict(wrapper) if isinstance(wrapper, dict) else {"name": wrapper}
        if not (name := arguments.pop("name", None)):
            raise UserError(
                f"wrappers: {wrapper} has no name. Write it as {{name = ..., ARGUMENT = ...}}."
            )
        if isinstance(name, str) and ":" not in name:
            name = (
                f"gymnasium.wrappers.vector:{name}"
                if isinstance(env, VectorEnv)
                else f"gymnasium.wrappers:{name}"
            )
        env = find_function(name, "wrappers")(env, **arguments)
    _refuse_normalisers(env)
    return env


def _refuse_normalisers(env: Any) -> None:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        if setting := NORMALISERS.get(type(env).__name__):
            raise UserError(
                f"The wrapper {type(env).__name__} keeps statistics that the run can neither save nor share with its "
                f"evaluations. Remove it: {setting} does that job, and is on by default for ppo."
            )
        env = env.env
