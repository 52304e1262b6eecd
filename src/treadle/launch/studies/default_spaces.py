"""The space that is searched when a user gives none: the few settings that matter most."""

from typing import Any

from treadle.config.recipe import ControlRecipe, Recipe
from treadle.control.defaults import unused_settings
from treadle.control.settings import OFFLINE, ON_POLICY
from treadle.launch.studies.space import Choices, Dimension, Range, Space, is_number, rounded

# A rate is searched from this factor below the recipe's own to this factor above it.
RATE_FACTOR = 10

_DISCOUNTS = Choices((0.9, 0.95, 0.98, 0.99, 0.995, 0.999))
# In each of these three, an algorithm gets the settings that it uses.
_ON_POLICY: Space = {
    "gamma": _DISCOUNTS,
    "gae_lambda": Range(0.8, 1.0),
    "entropy_coef": Choices((0.0, 0.001, 0.01)),
    "rollout_steps": Range(16, 256, log=True),
    "update_epochs": Range(2, 20, log=True),
}
_OFF_POLICY: Space = {
    "gamma": _DISCOUNTS,
    "n_step": Range(1, 5),
    "tau": Range(0.002, 0.05, log=True),
    "initial_temperature": Range(0.01, 1.0, log=True),
    "exploration": Range(0.02, 0.4, log=True),
}
_OFFLINE: Space = {
    "hidden": Choices(([64, 64], [128, 128], [256, 256])),
    "imitation_coef": Range(0.0005, 0.5, log=True),
    "critic_imitation_coef": Range(0.0001, 0.1, log=True),
    "expectile": Range(0.6, 0.95),
    "advantage_coef": Range(0.3, 10.0, log=True),
}

_SAMPLING: Space = {"temperature": Range(0.6, 1.4), "update_epochs": Choices((1, 2))}
# Any other algorithm for language models gets `_SAMPLING`.
_LANGUAGE: dict[str, Space] = {
    # Its rate sets itself, and it samples only as much of a group as it needs.
    "auto": {"temperature": Range(0.6, 1.4), "group_size": Choices((4, 8, 16))},
    "sft": {
        "lr_schedule": Choices(("constant", "linear", "cosine")),
        "weight_decay": Choices((0.0, 0.01, 0.1)),
    },
}


def default_space(recipe: Recipe) -> Space:
    """Return the space for a recipe whose defaults are filled in. It includes the recipe itself."""
    values = dict(recipe)
    space: Space = {}
    rate = values.get("lr")
    if is_number(rate) and rate:
        highest = min(1.0, rounded(rate * RATE_FACTOR))
        space["lr"] = Range(rounded(rate / RATE_FACTOR), highest, log=True)
    if isinstance(recipe, ControlRecipe):
        space |= _control_space(recipe.algorithm)
    else:
        space |= _LANGUAGE.get(values["algorithm"], _SAMPLING)
    return {name: _including(dimension, values[name]) for name, dimension in space.items()}


def _control_space(algorithm: str) -> Space:
    space = _OFF_POLICY
    if algorithm in ON_POLICY:
        space = _ON_POLICY
    elif algorithm in OFFLINE:
        space = _OFFLINE
    unused = unused_settings(algorithm)
    return {name: dimension for name, dimension in space.items() if name not in unused}


def _including(dimension: Dimension, value: Any) -> Dimension:
    if value is None or value in dimension:
        return dimension
    if isinstance(dimension, Choices):
        return Choices((*dimension.values, value))
    if dimension.log and value <= 0:
        return dimension
    return Range(min(dimension.low, value), max(dimension.high, value), dimension.log)
