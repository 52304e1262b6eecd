"""All that a program may rely on, a fact a line: `python tests/released/surface.py > tests/released/1.0.txt`."""

import dataclasses
import inspect

import click

import treadle
from treadle.cli.main import COMMANDS, load_command
from treadle.cli.topics import choices, topics
from treadle.config import recipe
from treadle.control.policy import Policy
from treadle.gateway import server as gateway
from treadle.launch.scaffold import EXAMPLES
from treadle.lm.learner import advantages as credit
from treadle.lm.learner import loss as objective
from treadle.lm.strategies.tables import FUNCTIONS, TABLES
from treadle.tasks.chat import Reply, ToolCall
from treadle.tasks.data.examples import Example
from treadle.tasks.functions import BUILT_IN, load_function
from treadle.tasks.rewards import calling
from treadle.tasks.sandbox.sandbox import Result

RECIPES = {
    "train a language model": recipe.LanguageRecipe,
    "train a policy": recipe.ControlRecipe,
    "evaluate a language model": recipe.EvalRecipe,
    "evaluate a policy": recipe.PlayRecipe,
    "serve": recipe.ServeRecipe,
}
METHODS = {
    "advantage": credit.ADVANTAGES,
    "aggregation": credit.AGGREGATIONS,
    "loss": objective.LOSSES,
    "correction": objective.CORRECTIONS,
    "kl_estimator": objective.KL_ESTIMATORS,
}
OFFERED = {
    "advantage": credit.BY_EPISODE + credit.BY_TOKEN,
    "aggregation": credit.BY_GROUP,
    **dict.fromkeys(("loss", "correction"), objective.INPUTS),
    "kl_estimator": objective.KL_INPUTS,
    **{key: offered for key, (_, offered) in FUNCTIONS.items()},
}
RETURNED = {"load()": Policy, "Sandbox.run()": Result, "Reply.tool_calls[]": ToolCall}
INTERNAL = {"load().actors", "load().settings", "load().teams", "RewardModel.is_resident"}
INTERNAL |= {"Reply.tool_calls[].in_message", "Reply.index", "Reply.stop_string"}
REQUIRED = " is required"


def arguments(name, function):
    parameters = [
        own for own in inspect.signature(function).parameters.values() if own.name != "self"
    ]
    for place, own in enumerate(parameters, 1):
        stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
        yield f"{name}: takes {stars}{own.name}" + (
            f" in place {place}" if own.kind < own.VAR_POSITIONAL else ""
        )
        if own.default is own.empty and not stars:
            yield f"{name}: {own.name}{REQUIRED}"


def python():
    for name, value in [
        *((name, getattr(treadle, name)) for name in treadle.__all__),
        *RETURNED.items(),
    ]:
        yield (name := f"treadle.{name}")
        if not inspect.isclass(value):
            yield from arguments(name, value)
        elif issubclass(value, BaseException):
            yield from (f"{name}: is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from members(name, value)


def members(name, kind):
    if kind not in (
        treadle.Episode,
        treadle.Role,
        treadle.Reply,
        *RETURNED.values(),
    ):  # users do not make these
        yield from arguments(name, kind)
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for member in sorted(
        own for own in {*dir(kind), *fields, *inspect.get_annotations(kind)} if own[0] != "_"
    ):
        if f"{name}.{member}".removeprefix("treadle.") in INTERNAL:
            continue
        function = getattr(kind, member, None)
        yield f"{name}.{member}" + (": is async" if inspect.iscoroutinefunction(function) else "")
        if inspect.isfunction(function):
            yield from arguments(f"{name}.{member}", function)


def commands():
    for name in COMMANDS:
        command = load_command(name)
        positional = [param for param in command.params if isinstance(param, click.Argument)]
        for place, argument in enumerate(positional, 1):
            yield f"treadle {name}: takes argument {place}"
            if argument.required:
                yield f"treadle {name}: argument {place}{REQUIRED}"
        for flag, option in command.flags().items():
            yield f"treadle {name}: takes {flag}"
            if option.required:
                yield f"treadle {name}: {flag}{REQUIRED}"


def settings():
    for purpose, kind in RECIPES.items():
        for name, field in (item for _, fields in topics(kind) for item in fields.items()):
            yield f"{purpose}: takes {name}"
            yield from (f"{purpose}: {name} can be {choice}" for choice in choices(field))
    for key, table in {**BUILT_IN, **METHODS, **TABLES}.items():
        yield from (f"train a language model: {key} can be {name}" for name in table)
    yield from (f"treadle init: has {path.parent.name}" for path in EXAMPLES.glob("*/recipe.toml"))


def parts():
    """The options of the built-in ones, and what those that users write can ask for."""
    built_in = {
        key: {name: load_function(name, key) for name in table} for key, table in BUILT_IN.items()
    }
    request = calling.RewardRequest(
        Example("", {}), [calling.Completion(Reply("", [], ""), [])], 0, 0
    )
    single = calling._single_arguments(request, request.completions[0])
    offered = OFFERED | {
        "reward": [*single, *calling._batch_arguments(request, [])],
        "task": ["episode", "row"],
    }
    for key, table in {**built_in, **METHODS, **TABLES}.items():
        yield from (f"your {key}: can ask for {name}" for name in offered.get(key, ()))
        for name, function in table.items():
            options = inspect.signature(function).parameters.keys() - {
                *offered.get(key, ()),
                "args",
                "kwargs",
            }
            yield from (f"the {key} {name}: takes {option}" for option in options)


def routes():
    """/v1/models and /v1/rewards are in no table. tests/docs asks a server for both."""
    yield from (f"gateway: /v1/{route}" for route in gateway.APIS)


def surface():
    return {*python(), *commands(), *settings(), *parts(), *routes()}


if __name__ == "__main__":
    facts = {}
    for fact in sorted(surface()):
        subject, _, rest = fact.partition(": ")
        facts.setdefault(subject, []).extend([rest] * bool(rest))
    for subject, own in facts.items():
        print(subject, *own, sep="\n  ")
