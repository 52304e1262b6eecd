"""The cells of `--grid`. An axis is an argument of the environment, or noise on observations."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.config.recipe import PlayRecipe
from treadle.config.validation import validate
from treadle.control.env_variation import ALL_OBSERVATIONS
from treadle.control.evaluation.figures import Cell
from treadle.runtime.settings import omit

NOISE = "observation_noise"


def is_noise(axis: str) -> bool:
    """Return whether an axis is `observation_noise`, or `observation_noise.NAME`."""
    return axis.partition(".")[0] == NOISE


def cells_of(grid: Mapping[str, Sequence[Any]]) -> list[Cell]:
    """Return every combination of the axes' values. An empty grid has one cell, which is empty."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def recipe_of_cell(recipe: PlayRecipe, cell: Cell) -> PlayRecipe:
    """Return the recipe with a cell's values in place of its own, and of its ranges."""
    if not cell:
        return recipe
    arguments = {}
    noise = dict(recipe.observation_noise)
    for axis, value in cell.items():
        if is_noise(axis):
            _, _, name = axis.partition(".")
            noise[name or ALL_OBSERVATIONS] = value
        else:
            arguments[axis] = value
    changes = {
        "env_args": recipe.env_args | arguments,
        "env_ranges": omit(recipe.env_ranges, arguments),
        NOISE: noise,
    }
    return validate(PlayRecipe, dict(recipe) | changes)
