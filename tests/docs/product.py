"""The names that the product has, to be compared with those that the manual shows."""

import ast
import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path

import treadle
from treadle.algorithms.advantages import ADVANTAGES
from treadle.algorithms.aggregations import AGGREGATIONS
from treadle.algorithms.corrections import CORRECTIONS
from treadle.algorithms.losses import KL_ESTIMATORS, LOSSES
from treadle.algorithms.merging import MERGES
from treadle.cli.main import COMMANDS, load_command
from treadle.cli.topics import choices, topics
from treadle.config import recipe
from treadle.config.prediction import LoadRecipe
from treadle.config.tuning import ControllerRecipe, SearchSettings
from treadle.control.policy import Policy
from treadle.lm.learner.advantages import BY_EPISODE, BY_GROUP, BY_TOKEN
from treadle.lm.learner.loss import INPUTS, KL_INPUTS, LOSS_INPUTS
from treadle.lm.strategies.tables import FUNCTIONS, TABLES
from treadle.tasks.functions import BUILT_IN, load_function

SOURCE = Path(treadle.__file__).parent
RECIPES = (
    recipe.LanguageRecipe,
    recipe.ControlRecipe,
    recipe.EvalRecipe,
    recipe.PlayRecipe,
    recipe.ServeRecipe,
    LoadRecipe,
    type("Search", (SearchSettings,), {}),  # a recipe's topics are its bases
    ControllerRecipe,
)
# The methods of a language model's run, by the setting that chooses them.
METHODS = {
    "advantage": ADVANTAGES,
    "aggregation": AGGREGATIONS,
    "loss": LOSSES,
    "correction": CORRECTIONS,
    "kl_estimator": KL_ESTIMATORS,
    **TABLES,
}
# What a user's own function can ask for, by the same settings.
METHOD_INPUTS = {
    "advantage": BY_EPISODE + BY_TOKEN,
    "aggregation": BY_GROUP,
    "loss": LOSS_INPUTS,
    "correction": INPUTS,
    "kl_estimator": KL_INPUTS,
    **{setting: adapter.inputs for setting, adapter in FUNCTIONS.items()},
}
# What the manual's usual variables hold.
VARIABLES = {
    "treadle": treadle,
    "episode": treadle.Episode,
    "planner": treadle.Role,
    "events": treadle.events,
    "reply": treadle.Reply,
    "run": treadle.Run,
    "study": treadle.Study,
    "sandbox": treadle.Sandbox,
    "policy": Policy,
    "prediction": treadle.Prediction,
}


@cache
def settings():
    """Return the values that each setting has names for. A section's keys are `section.key`."""
    values = {}
    for recipe_class in RECIPES:
        for topic in topics(recipe_class):
            for name, field in topic.fields.items():
                values.setdefault(name, set()).update(choices(field))
    for name, table in (METHODS | BUILT_IN).items():
        values[name].update(table)
    return values


def sections():
    return {name.partition(".")[0] for name in settings() if "." in name}


def named_values(name):
    """Return the names that a setting, a flag or `treadle init` takes. Most have none."""
    if name == "treadle init":
        return {path.parent.name for path in SOURCE.glob("examples/*/recipe.toml")}
    if name == "--method":
        return set(MERGES)
    return settings().get(name.removeprefix("--").replace("-", "_"), set())


@cache
def flags(command=None):
    """Return the flags of a command, or of all commands."""
    if command:
        return set(load_command(command).flags())
    return set().union(*map(flags, COMMANDS))


def options(setting, name):
    """Return the parameters of a built-in method or reward, by name."""
    if setting in BUILT_IN:
        function = load_function(name, setting)
    else:
        function = METHODS[setting][name]
    return inspect.signature(function).parameters


def has_member(owner, name):
    """Return whether a module, or an instance of a class, has this attribute."""
    if hasattr(owner, name):
        return True
    if dataclasses.is_dataclass(owner):
        return name in {field.name for field in dataclasses.fields(owner)}
    return name in inspect.get_annotations(owner)


@cache
def _syntax():
    """Return the source's syntax nodes, without the dashboard, which shows what others wrote."""
    nodes = []
    for path in SOURCE.rglob("*.py"):
        if path.relative_to(SOURCE).parts[0] != "dashboard":
            nodes.extend(ast.walk(ast.parse(path.read_text())))
    return nodes


@cache
def keys_in_source():
    """Return the words that the source can use as keys: in strings, as keywords and as fields.

    Sentences, such as docstrings and messages, do not count.
    """
    keys = set()
    for node in _syntax():
        match node:
            case ast.Constant(value=str(text)) if " " not in text:
                keys.update(re.findall(r"\w+", text))
            case ast.keyword(arg=str(name)) | ast.AnnAssign(target=ast.Name(id=name)):
                keys.add(name)
    return keys


@cache
def parameters_in_source():
    return {node.arg for node in _syntax() if isinstance(node, ast.arg)}


def is_key_in_source(word):
    """Return whether the source has this key, whole or with an affix like `eval_` or `_seconds`."""
    keys = keys_in_source()
    for underscore in re.finditer("_", word):
        start = word[: underscore.start()]
        end = word[underscore.end() :]
        if {f"{start}_", end} <= keys or {start, f"_{end}"} <= keys:
            return True
    return word in keys
