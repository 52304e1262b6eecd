"""Works out the settings of rollouts: those of a recipe or a run, under the given ones.

Rows are read and episodes are played as in training, so the result is a training recipe. Nothing
of a learner is ever built from it.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath, read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.policies import MODEL_KEYS, PAST_KEYS
from treadle.config.recipe import EvalRecipe, LanguageRecipe, is_control
from treadle.config.rollouts import DestinationSettings, RolloutRecipe, RolloutSettings
from treadle.config.validation import validate
from treadle.domains.language.evaluation import run_named
from treadle.domains.language.policies import policies_as_trained
from treadle.domains.language.usage import as_scored, needs_float32
from treadle.errors import UserError
from treadle.lm.settings import EngineSettings, ModelSettings, MultiPolicySettings, PromptSettings
from treadle.runtime.settings import omit, pick
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.settings import MixedTask

# What a recipe or a run gives to its rollouts.
INHERITED = RolloutRecipe.model_fields.keys() - DestinationSettings.model_fields.keys()
# These say which rows a recipe holds out, and over how many steps its schedules run.
OF_TRAINING = ("eval_data", "holdout", "steps", "epochs")
# A run's engine may not be installed here, and its adapter says itself how its base is quantised.
NOT_FROM_A_RUN = ("device_memory", "quantize", *EngineSettings.model_fields)
MODEL_PARTS = (ModelSettings, PromptSettings, EngineSettings, MultiPolicySettings)


class RolloutPlan(NamedTuple):
    """The checked settings of one command."""

    recipe: LanguageRecipe
    settings: RolloutSettings
    destination: DestinationSettings
    # The rows that these two hold out are marked. The recipe has its own data and whole mix here.
    as_trained: LanguageRecipe | None
    run: RunFolder | None


def plan_rollouts(
    model: StrPath | None, written: Mapping[str, Any], given: Mapping[str, Any]
) -> RolloutPlan:
    """Check the settings. `written` are those of a recipe, and `model` may be a run."""
    # This refuses a setting that rollouts do not have.
    destination = validate(RolloutRecipe, given).part(DestinationSettings)
    if not destination.serve and ("host" in given or "port" in given):
        raise UserError("host and port apply only with --serve.")
    run = run_named(model)
    if written:
        values = _inherited(written) | pick(written, OF_TRAINING)
        if run:
            values |= _trained_models(run)
        elif model:
            values["model"] = model
    elif run:
        values = _of_run(run)
    else:
        values = {"model": model}

    given = omit(given, DestinationSettings.model_fields)
    in_effect = _with_given(values, given)
    refuse_placeholders(in_effect)
    settings = validate(RolloutSettings, pick(in_effect, RolloutSettings.model_fields))
    # With `out` among its settings, an agent's command cannot read the earlier episodes.
    recipe = _training_recipe(in_effect | {"out": destination.out})
    refuse_conflicts(recipe, Scope.SCORING)

    as_trained = None
    if values.get("tasks") and written:
        as_trained = _training_recipe(values)
    elif written:
        as_trained = _training_recipe(in_effect | pick(values, ["data"]))
    return RolloutPlan(recipe, settings, destination, as_trained, run)


def _training_recipe(values: Mapping[str, Any]) -> LanguageRecipe:
    values = omit(values, ("samples", "temperature", "top_p", "top_k"))
    if values.get("policies"):
        values["policies"] = _with_frozen_pasts(values["policies"])
    return validate(LanguageRecipe, values)


def model_recipe(recipe: LanguageRecipe) -> EvalRecipe:
    """Return the settings from which the models are loaded. They are frozen, as in evaluation."""
    keys = [key for part in MODEL_PARTS for key in part.model_fields]
    return validate(EvalRecipe, pick(dict(recipe), keys))


def _inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    if is_control(values):
        raise UserError(
            "treadle rollout is for language models. To record a control policy's episodes, "
            "use treadle eval with --record."
        )
    inherited = pick(values, INHERITED)
    if "group_size" in values:
        inherited["samples"] = values["group_size"]
    return inherited


def _of_run(run: RunFolder) -> dict[str, Any]:
    """Return a run's settings, with the models that it has trained."""
    stored = read_recipe(run.recipe)
    values = omit(_inherited(stored), NOT_FROM_A_RUN) | pick(stored, ["steps"])
    return values | _trained_models(run)


def _trained_models(run: RunFolder) -> dict[str, Any]:
    stored = read_recipe(run.recipe)
    if stored.get("policies"):
        return {"policies": policies_as_trained(stored, run)}
    model = os.fspath(as_scored(run.path))
    if needs_float32(model):
        return {"model": model, "dtype": "float32"}
    return {"model": model}


def _with_given(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the given settings over the others. In a mix, `task` picks one of the tasks."""
    tasks = tables_in(values)
    name = given.get("task")
    if isinstance(name, str) and name in tasks:
        given = omit(given, ["task"])
        task = overlay(tasks[name], pick(given, MixedTask.model_fields))
        return overlay({**values, "tasks": {name: task}}, omit(given, MixedTask.model_fields))
    if tasks and (name or "data" in given):
        raise UserError(f"This is a mix of tasks. Pick one with --task: {', '.join(tasks)}.")
    return overlay(values, given)


def _with_frozen_pasts(policies: Any) -> Any:
    """Let a policy that plays another's past be the model which that one started from."""
    tables = tables_in({"policies": policies}, "policies")
    pasts = {}
    for name, table in tables.items():
        if table.get("past_of"):
            source = pick(tables.get(table["past_of"], {}), MODEL_KEYS)
            pasts[name] = overlay(source, omit(table, PAST_KEYS)) | {"frozen": True}
    if not pasts:
        return policies
    return tables | pasts
