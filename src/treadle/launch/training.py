"""The public functions `train` and `resume`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.config.files import StrPath, read_recipe
from treadle.errors import UserError
from treadle.launch.recipes import load_recipes
from treadle.launch.run import Run
from treadle.launch.single_run import OnStep, train_run
from treadle.launch.studies.given import given_settings
from treadle.launch.studies.seeds import train_seeds
from treadle.launch.studies.tuning import tune
from treadle.runtime.security.redaction import redacting_errors
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import SEEDS, StudyFolder


@redacting_errors()
def train(recipe: StrPath | None = None, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Train a language model or a control policy.

    Keyword arguments are settings, and override the recipe file's. `on_step` gets each training
    step's metrics, and ends the run early by returning true. Ctrl-C, SIGTERM and a closed terminal
    save a checkpoint and raise `Interrupted`. With `seeds`, the result is a `Study`.
    """
    stages = load_recipes(recipe, settings)
    last_stage = list(stages.values())[-1]
    if last_stage.seeds is None:
        if settings.get("parallel"):
            raise UserError(
                "parallel is how many seeds run at once. Add --seeds, or spread one run over "
                "processes with --workers."
            )
        return train_run(stages, on_step)
    # Loading a recipe with stages has used up any iterator of rows.
    for key in ("data", "eval_data"):
        if isinstance(settings.get(key), Iterator):
            settings[key] = getattr(last_stage, key)
    return train_seeds(stages, given_settings(recipe, settings), on_step)


def resume(path: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Go on from a run's last checkpoint. Functions from Python have to be given again."""
    folder = RunFolder(user_path(path))
    study = StudyFolder(folder.path)
    recipe = study.recipe if study.exists() else _stored_recipe(folder, path)
    if "out" in settings:
        raise UserError("A resumed run stays in its folder. Remove out, or copy the folder first.")
    # Only a language model that learned from live traffic has none of these.
    stored = read_recipe(recipe)
    has_inputs = any(stored.get(key) for key in ("data", "env", "stages", "tasks"))
    if "group_size" in stored and not has_inputs:
        raise UserError(f"{path} learned from live traffic. Give its treadle serve command again.")
    settings |= {"out": folder.path, "resume": True}
    if study.exists() and study.kind != SEEDS:
        if on_step:
            raise UserError("on_step does not apply to tuning. Remove it.")
        return tune(recipe, **settings)
    return train(recipe, on_step=on_step, **settings)


def _stored_recipe(folder: RunFolder, given_path: StrPath) -> Path:
    """Return a run's recipe, or the plan of its stages if it has not reached the last."""
    if folder.is_run():
        return folder.recipe
    if folder.plan.exists():
        return folder.plan
    if folder.path.is_dir() and folder.is_empty():
        raise UserError(
            f"{given_path} is not a run folder: no run got started in it. Give the train command "
            "again."
        )
    raise UserError(
        f"{given_path} is not a run folder: it needs recipe.toml and metrics.jsonl. Check the path."
    )
