"""The domains, by the class of their recipes."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from treadle.config.recipe import ControlRecipe, LanguageRecipe, Recipe
from treadle.runtime.folder import RunFolder

if TYPE_CHECKING:  # it imports torch, which is slow
    from treadle.domains.base import Domain

# A domain is imported only when it is used, because each takes seconds.
OPENERS = {
    LanguageRecipe: "treadle.domains.language.opening:open_language",
    ControlRecipe: "treadle.domains.control.opening:open_control",
}


def open_domain(
    recipe: Recipe, folder: RunFolder, warn: Callable[[str], None], later_stages: Sequence[Recipe]
) -> AbstractContextManager["Domain"]:
    """Read and check a run's inputs, and return its domain for as long as the run lasts."""
    opener = pkgutil.resolve_name(OPENERS[type(recipe)])
    return opener(recipe, folder, warn, later_stages)
