"""Works out the settings with which a model is evaluated: its run's, its own and the given."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath, read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.recipe import AnalysisSettings, EvalRecipe
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.domains.language.held_out import EVAL
from treadle.domains.language.holdout import tasks_with_test_rows
from treadle.domains.language.picking import PickedRecipe, with_picks
from treadle.domains.language.policies import local_models, policies_as_trained
from treadle.domains.language.scoring import score_rows
from treadle.domains.language.usage import (
    Warn,
    as_scored,
    for_evaluation,
    needs_float32,
    usage_of,
    with_dtype,
)
from treadle.errors import UserError
from treadle.lm.settings import EngineSettings
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import omit, pick, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.catalogues.table import is_catalogue_task, refuse_misspelt_catalogue


class Evaluation(NamedTuple):
    """All that is needed to score a model."""

    picked: PickedRecipe[EvalRecipe]
    # The run whose training rows are left out, if the model does not say that itself.
    origin: RunFolder | None = None


def run_named(model: object) -> RunFolder | None:
    """Return the run of that name. With a provider, there may be no model at all."""
    if isinstance(model, str | os.PathLike) and RunFolder(user_path(model)).is_run():
        return RunFolder(user_path(model))
    return None


def plan_evaluation(
    model: StrPath, settings: Mapping[str, Any], fixed: Mapping[str, Any] = {}
) -> Evaluation:
    """Check how a model, an adapter or a run is to be scored. A run supplies what is not given.

    The `fixed` settings hold just as they are. Nothing of the run's is merged into them.
    """
    run = run_named(model)
    is_run = run is not None
    values = _with_settings_of_run(model, settings) if is_run else dict(settings)
    if not is_run and settings.get("test_rows_of"):
        values = overlay(_columns_of_run(settings["test_rows_of"]), values)
    values |= fixed
    # A run of several policies has a model for each, which its settings now name.
    if not (run and read_recipe(run.recipe).get("policies")):
        values["model"] = model
    refuse_placeholders(values)
    recipe = validate(EvalRecipe, values)
    _check_settings(recipe, is_run=is_run)

    warn = Terminal().warn
    if not is_run:
        return Evaluation(_with_picks_and_usage(recipe, warn))
    if recipe.base_url:
        return Evaluation(PickedRecipe(recipe), origin=run)
    if not recipe.policies:
        recipe = _with_model(recipe, os.fspath(as_scored(model)), keeps_dtype="dtype" in settings)
    recipe = with_dtype(recipe, warn)
    # A run that only imitated may have no reward.
    if not (recipe.reward or recipe.task):
        return Evaluation(with_picks(recipe, usage_of(recipe.model)))
    picked = PickedRecipe(recipe)
    if not recipe.policies:
        # The run may never have played this task, and so lack its limits and its opponent.
        picked.add_catalogue_defaults()
    return Evaluation(picked)


def _columns_of_run(run: StrPath) -> dict[str, Any]:
    """Return the setting that says where a run's rows have their answers, if it has one."""
    folder = RunFolder(user_path(run))
    if not folder.is_run():
        return {}
    return pick(read_recipe(folder.recipe), ["answer_column"])


def _with_picks_and_usage(recipe: EvalRecipe, warn: Warn) -> PickedRecipe[EvalRecipe]:
    """Fill in what the settings leave unset: from the model, or else from the rows."""
    if recipe.base_url:
        return with_picks(recipe)
    picked = with_picks(recipe, usage_of(recipe.model))
    picked.recipe = for_evaluation(picked.recipe, warn)
    return picked


def held_out_sets(run: RunFolder) -> dict[str, dict[str, Any]]:
    """Return, for each of a run's held-out sets, the settings that make an evaluation score it."""
    stored = read_recipe(run.recipe)
    tasks = stored.get("tasks")
    set_aside = tasks_with_test_rows(run)
    if tasks:
        names = [name for name, task in tasks.items() if task.get("eval_data") or name in set_aside]
        return {name: {"task": name} for name in names}
    held_out = stored.get("eval_data")
    if isinstance(held_out, dict):
        return {name: {"data": data} for name, data in held_out.items()}
    if held_out or set_aside:
        return {EVAL: {}}
    return {}


def score_in_its_run(
    model: str, run: RunFolder, policy: str, settings: Mapping[str, Any]
) -> Metrics:
    """Score a model in the place of a run's own, or of one of its policies."""
    values = _with_settings_of_run(run.path, settings)
    refuse_placeholders(values)
    if policy:
        values = overlay(values, {"policies": {policy: {"model": model}}})
        recipe = validate(EvalRecipe, values)
    else:
        recipe = _with_model(validate(EvalRecipe, values), model, keeps_dtype=False)
    return score_rows(PickedRecipe(with_dtype(recipe, Terminal().warn)), origin=run).summary()


def _with_settings_of_run(run: StrPath, given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the given settings over those with which a run evaluates."""
    folder = RunFolder(user_path(run))
    stored = read_recipe(folder.recipe)
    if stored.get("policies"):
        stored["policies"] = policies_as_trained(stored, folder)

    tasks = stored.get("tasks", {})
    task_name = ""
    if tasks and given.get("task") in tasks:
        task_name = given["task"]
        # Here `task` only picks one of the mix.
        stored = overlay(stored, tasks[given["task"]])
        given = omit(given, ["task"])
    elif tasks and "data" not in given:
        raise UserError(
            f"The run {run} has several tasks. Pick one with --task: {', '.join(tasks)}."
        )

    held_out = stored.get("eval_data")
    if "data" not in given and held_out is None and task_name in tasks_with_test_rows(folder):
        held_out = stored.get("data")
        stored["test_rows_of"] = str(folder.path)
    if "data" not in given and (held_out is None or isinstance(held_out, dict)):
        subject = "That task of the run" if tasks else "The run"
        problem = "no eval_data"
        if held_out:
            problem = f"several held-out sets ({', '.join(map(str, held_out.values()))})"
        raise UserError(f"{subject} {run} has {problem}. Name the rows to score with --data.")

    # Evaluation has its own sampling, and may run where the run's engine is not installed.
    training_only = {"temperature", "top_p", "top_k", "device_memory", *EngineSettings.model_fields}
    # An adapter says itself how its base is quantised, and a merged model is not quantised again.
    training_only.add("quantize")
    # The run's `out` is its folder.
    training_only.update(AnalysisSettings.model_fields)
    values = pick(stored, EvalRecipe.model_fields.keys() - training_only)
    values |= stored.get("eval", {})
    values["data"] = held_out
    return overlay(values, given)


def _check_settings(recipe: EvalRecipe, *, is_run: bool) -> None:
    refuse_conflicts(recipe, Scope.EVALUATION)
    refuse_conflicts(recipe, Scope.SCORING)
    if not recipe.base_url:
        # This refuses a model whose folder does not exist.
        local_models(recipe)
    elif not recipe.base_url.startswith(("http://", "https://")):
        raise UserError(f"base_url must start with http:// or https://, and is {recipe.base_url}.")
    elif is_run and not recipe.provider_model:
        raise UserError(
            f"{recipe.model} supplies the task and rows. "
            "Name the provider's model with --provider-model."
        )
    refuse_misspelt_catalogue(recipe.task)
    if recipe.data is None and not is_catalogue_task(recipe.task):
        raise UserError(
            f"{recipe.model} is not a run folder, so it brings no rows. "
            "Check the path, or pass --data FILE."
        )


def _with_model(recipe: EvalRecipe, model: str, *, keeps_dtype: bool) -> EvalRecipe:
    """Put another model into a run's settings.

    One that needs float32 gets it, even if its run computed in bfloat16 with the adapter unmerged.
    """
    changes = {"model": model}
    if needs_float32(model) and not keeps_dtype:
        changes["dtype"] = "float32"
    return recipe.model_copy(update=changes)
