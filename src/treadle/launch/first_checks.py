"""The checks that come first in a command, before it reads any input."""

import os

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import recipe_text, storable
from treadle.config.paths import with_absolute_paths
from treadle.config.recipe import Recipe
from treadle.domains.registry import domain_of_recipe
from treadle.errors import UserError, require
from treadle.runtime.settings import pick
from treadle.tasks import functions
from treadle.tasks.processes.child import CHILD_MARKER

# These settings take any value in Python, also one that a run's folder cannot store.
FREE_FORM_SETTINGS = (
    "reward_options",
    "task_options",
    "method_options",
    "policies",
    "chat_template_kwargs",
    "processor_kwargs",
    "env_args",
    "env_ranges",
    "eval_env_args",
    "wrappers",
)


def refuse_a_run_within_a_run() -> None:
    """Refuse a command that a user's file gives while a run is importing that file."""
    if os.environ.get(CHILD_MARKER) or functions.importing:
        raise UserError(
            "The file with the reward, task or environment starts a run when it is imported. "
            'Pass the function itself, or put the call under `if __name__ == "__main__":`.'
        )


def check_run_settings(recipe: Recipe) -> None:
    """Refuse settings that conflict, that need a missing package, or that cannot be stored."""
    refuse_a_run_within_a_run()
    for tracker in recipe.log_to:
        require(tracker, f"log_to {tracker}")
    recipe.check_scale()
    refuse_conflicts(recipe, Scope.TRAINING)
    domain_of_recipe(recipe).check_settings(recipe)

    # Writing them out is the test of whether they can be stored.
    free_form = pick(dict(recipe), FREE_FORM_SETTINGS)
    recipe_text(storable(with_absolute_paths(free_form)), {})
