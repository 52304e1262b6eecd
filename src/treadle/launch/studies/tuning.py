"""The public function `tune`."""

from pathlib import Path
from typing import Any

from treadle.config.files import StrPath
from treadle.config.tuning import SearchSettings
from treadle.config.validation import validate
from treadle.domains.control.finding import CONTROLLER
from treadle.errors import UserError, require
from treadle.launch.first_checks import refuse_a_run_within_a_run
from treadle.launch.recipes import load_recipes
from treadle.launch.studies.given import given_settings
from treadle.launch.studies.study import Study
from treadle.runtime.security.redaction import redacting_errors
from treadle.runtime.settings import omit, pick
from treadle.tasks.settings import Function


@redacting_errors()
def tune(recipe: StrPath | Function | None = None, **settings: Any) -> Study:
    """Search for a recipe's best settings, or for the best numbers of a controller.

    `recipe` is a recipe's file, or a controller as a class, a function or `FILE.py:NAME`. Keyword
    arguments are settings, as for `train`, and those of the search: `search`, `trials`, `minutes`
    and `prune`. The result's `report["best"]` has the values to use.
    """
    refuse_a_run_within_a_run()
    if callable(recipe) or CONTROLLER.fullmatch(str(recipe)):
        return tune(controller=recipe, **settings)
    values = given_settings(recipe, settings)
    search = validate(SearchSettings, pick(values, SearchSettings.model_fields))

    if "controller" in values:
        require("cmaes", "Tuning a controller")
        from treadle.launch.studies.controller_tuning import tune_controller

        # As any other path in a recipe, the controller's starts at the recipe's folder.
        home = Path()
        if recipe and "controller" not in settings:
            home = Path(recipe) if Path(recipe).is_dir() else Path(recipe).parent
        return tune_controller(values, home, search)

    stages = load_recipes(recipe, omit(settings, SearchSettings.model_fields))
    if values.get("stages"):
        raise UserError(
            "A recipe with stages cannot be tuned as a whole. Tune one stage as a recipe of its "
            "own, with the model of the stage before as its model."
        )
    require("optuna", "Tuning a recipe")
    from treadle.launch.studies.settings_tuning import tune_settings

    return tune_settings(stages[""], values, search)
