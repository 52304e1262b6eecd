"""Finds the policies and the controllers that the user has named, and makes players of them."""

import ast
import inspect
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from treadle.config.files import StrPath
from treadle.config.recipe import PlayRecipe
from treadle.control.acting import ActorRunner
from treadle.control.envs.making import find_function
from treadle.control.evaluation.playing import Player, controller_player
from treadle.control.initial_action import starting_as_in
from treadle.control.policy import Policy
from treadle.control.settings import EnvSettings
from treadle.domains.control.finding import CONTROLLER, SavedPolicy, find_policy
from treadle.domains.control.inputs import env_factory_for_actors
from treadle.errors import UserError
from treadle.runtime.security.redaction import redact
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function


@dataclass(frozen=True)
class Candidate:
    """A trained policy or a controller, under the name that the result gives it."""

    name: str
    source: SavedPolicy | Callable[..., Any]

    @property
    def saved(self) -> SavedPolicy | None:
        """Return the policy on disk, or None for a controller."""
        if isinstance(self.source, SavedPolicy):
            return self.source
        return None

    def players(self, recipes: Sequence[PlayRecipe]) -> list[Player]:
        """Return a player for the environment of each recipe, which is tried once."""
        if isinstance(self.source, SavedPolicy):
            policy = self.source.read(recipes[0].encoder).policy()
            return [_policy_player(policy, recipe.part(EnvSettings)) for recipe in recipes]
        return [controller_player(self.source, recipe.part(EnvSettings)) for recipe in recipes]


def _policy_player(policy: Policy, settings: EnvSettings) -> Player:
    env_factory = env_factory_for_actors(settings, policy.teams)
    teams = starting_as_in(policy.teams, env_factory.teams)
    runners = {
        name: partial(ActorRunner, actor, recordings={}, space=teams[name].actions)
        for name, actor in policy.actors.items()
    }
    return Player(env_factory, runners)


def find_candidates(models: Sequence[StrPath | Function]) -> list[Candidate]:
    """Return a candidate for each model. Those that would share a name get a number after it."""
    seen: Counter[str] = Counter()
    candidates = []
    for candidate in map(_find_candidate, models):
        # The name goes into plots, and may hold a controller's arguments.
        name = redact(candidate.name)
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} #{seen[name]}"
        candidates.append(replace(candidate, name=name))
    return candidates


def _find_candidate(model: StrPath | Function) -> Candidate:
    if callable(model):
        return Candidate(_name_of_callable(model), model)
    name = os.fspath(model) if isinstance(model, os.PathLike) else str(model)
    if CONTROLLER.fullmatch(name):
        return Candidate(name, read_controller(name))
    if name.endswith(".onnx"):
        raise UserError(
            "Name the ONNX file's run, which acts alike, "
            "or a controller that calls it: FILE.py:FUNCTION."
        )
    saved = find_policy(model)
    if saved is None:
        raise UserError(
            f"{name} is not a control run or its model folder. Name one, or a controller as "
            "FILE.py:CLASS."
        )
    return Candidate(name, saved)


def _name_of_callable(controller: Callable[..., Any]) -> str:
    if not isinstance(controller, partial):
        return name_of(controller)
    arguments = [repr(value) for value in controller.args]
    arguments += [f"{key}={value!r}" for key, value in controller.keywords.items()]
    return f"{name_of(controller)}({', '.join(arguments):.60})"


def read_controller(text: str) -> Callable[..., Any]:
    """Return the controller of `FILE.py:NAME`, or of `FILE.py:NAME(kp=0.4)` with its arguments."""
    match = CONTROLLER.fullmatch(text)
    assert match
    function = find_function(match["function"], "controller")
    arguments = {}
    if match["arguments"]:
        arguments = _read_arguments(match["arguments"], text)

    try:
        if inspect.isclass(function):
            inspect.signature(function).bind(**arguments)
        elif arguments:
            inspect.signature(function).bind_partial(**arguments)
    except TypeError as error:
        raise UserError(
            f"{text}: {error}. It takes {inspect.signature(function)}. "
            f"Write arguments as '{match['function']}(NAME=VALUE, ...)'."
        ) from None
    if not arguments:
        return function
    return partial(function, **arguments)


def _read_arguments(brackets: str, text: str) -> dict[str, Any]:
    """Read `(NAME=VALUE, ...)`, whose values are Python's literals. Nothing in it is run."""
    problem = UserError(
        f"{text}: write each argument as NAME=VALUE, with a number, a list or a text in quotes, "
        "as in 'oven.py:PI(kp=0.4, ki=0.001)'."
    )
    try:
        call = ast.parse(f"controller{brackets}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise problem
        arguments = {own.arg: ast.literal_eval(own.value) for own in call.keywords if own.arg}
    except (SyntaxError, ValueError, TypeError):
        raise problem from None
    if len(arguments) < len(call.keywords):
        raise problem
    return arguments
