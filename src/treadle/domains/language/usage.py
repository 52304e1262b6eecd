"""Finds a trained model's usage, and makes that the default of whatever uses the model next.

A model's usage is how it was prompted and sampled in its run, and the dtype that it needs.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from treadle.config.files import StrPath, read_recipe
from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.policies import PROVIDER_KEYS
from treadle.config.prediction import LoadRecipe
from treadle.config.recipe import EvalRecipe, LanguageRecipe, ServeRecipe, is_control
from treadle.config.tasks import tasks_of
from treadle.config.validation import validate
from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import UserError
from treadle.lm.model.pins import current_pins
from treadle.lm.model.usage import (
    COLUMN_KEYS,
    PROMPT_KEYS,
    SAMPLING_KEYS,
    USAGE_FILE,
    TaskUsage,
    Usage,
)
from treadle.lm.settings import EvalSettings, PromptSettings
from treadle.runtime.settings import Settings, pick, user_path
from treadle.runtime.storage.folder import RunFolder, run_of
from treadle.tasks.picking.answers import ANSWER_REWARDS, has_only, weighted_rewards

R = TypeVar("R", LanguageRecipe, EvalRecipe, ServeRecipe, LoadRecipe)
Warn = Callable[[str], None]


def usage_of(model: StrPath | None) -> Usage | None:
    """Return the usage of a run, a model folder or a Hub id, if Treadle has trained that model."""
    if not model:
        return None
    try:
        name = model_name(os.fspath(model))
    except UserError:
        # Whoever loads the model will say what is wrong with its name.
        return None
    folder = Path(name)
    if not folder.is_dir():
        return _usage_on_the_hub(name)
    if (folder / USAGE_FILE).exists():
        return Usage.read(folder / USAGE_FILE)
    return _usage_from_recipe(folder)


def needs_float32(model: StrPath | None) -> bool:
    """Return whether rounding the model to bfloat16 could undo a part of what it has learned."""
    usage = usage_of(model)
    return usage is not None and usage.dtype == "float32"


def _usage_on_the_hub(name: str) -> Usage | None:
    # This is slow to import.
    import huggingface_hub

    # Looking a new revision up would import transformers, which is slower still.
    revision = current_pins().revisions.get(name)
    # Most models have no such file. Without a network, a download would try for it again and again.
    is_listed = False
    # The errors of the Hub's client have no common base class.
    with suppress(Exception):
        is_listed = huggingface_hub.file_exists(name, USAGE_FILE, revision=revision)
    try:
        path = huggingface_hub.hf_hub_download(
            name, USAGE_FILE, revision=revision, local_files_only=not is_listed
        )
    except Exception as error:
        if is_listed:
            raise UserError(
                f"model: the Hub did not serve the {USAGE_FILE} of {name}: {error}"
            ) from None
        # Any other trouble shows when the model is loaded.
        return None
    return Usage.read(Path(path))


def _usage_from_recipe(folder: Path) -> Usage | None:
    """Work out the usage of a model in a run folder of format 1, which may have no usage file."""
    origin = run_of(folder)
    if origin is None:
        return None
    run, policy = origin
    stored = read_recipe(run.recipe)
    if is_control(stored):
        return None
    values = overlay(stored, tables_in(stored, "policies").get(policy, {}))
    prompts = validate(PromptSettings, pick(values, PromptSettings.model_fields))
    usage = Usage.of_run(prompts, validate(EvalSettings, stored.get("eval", {})))

    is_merged = folder.is_relative_to(run.model) and (run.adapter / policy).is_dir()
    ran_in_bfloat16 = str(run.metadata().get("hardware")).endswith("bfloat16")
    if ran_in_bfloat16 and not is_merged:
        return usage.needing("bfloat16")
    return usage.needing("float32")


def as_scored(model: StrPath) -> StrPath:
    """Return a LoRA run's adapter, if its base is small and is as it was. Otherwise the model.

    The adapter on its base is the very model that was scored. The merged one needs float32, and so
    more memory than a base in 16 bits or fewer.
    """
    run = RunFolder(user_path(model))
    adapter_config = run.adapter / "adapter_config.json"
    if not (run.is_run() and adapter_config.exists()):
        return model
    usage = usage_of(run.adapter)
    if usage is None or (usage.dtype == "float32" and not usage.quantize):
        return model
    try:
        base = Path(model_files(model_name(str(run.adapter))).base)
    except UserError:
        # The base is gone.
        return model
    written_at = adapter_config.stat().st_mtime
    if any(file.stat().st_mtime > written_at for file in base.glob("*.safetensors")):
        return model
    return run.adapter


def for_training(recipe: LanguageRecipe, folder: RunFolder | None, warn: Warn) -> LanguageRecipe:
    """Fill in what a recipe leaves unset from the models that it starts from.

    A run that goes on in `folder` keeps the settings that it has had, whatever those models carry.
    """
    usage = usage_of(recipe.model)
    inherited = prompt_defaults(usage, _given(recipe)) | _dtype_default(recipe, warn)
    if usage and not _given(recipe.eval):
        inherited["eval"] = recipe.eval.model_copy(update=_sampling_defaults(usage, {}))
    stored = None
    if folder and folder.is_run():
        stored = read_recipe(folder.recipe)
        inherited = _also_stored(inherited, stored)
    resolved = recipe.model_copy(update=inherited)
    if not recipe.policies:
        return resolved

    policies = {}
    for name, table in recipe.policies.items():
        defaults = _policy_defaults(table, recipe, resolved)
        if stored is not None:
            defaults = _also_stored(defaults, tables_in(stored, "policies").get(name, {}))
        policies[name] = table | defaults
    return resolved.model_copy(update={"policies": policies})


def usage_of_run(recipe: LanguageRecipe) -> Usage:
    """Return what a run saves with its model."""
    usage = Usage.of_run(recipe.part(PromptSettings), recipe.eval)
    if recipe.tasks:
        tasks = {name: task.part(TaskUsage) for name, task in tasks_of(recipe).items()}
        return usage.model_copy(update={"tasks": tasks})
    table = pick(dict(recipe), [*COLUMN_KEYS, "labels"])
    if has_only(recipe, ANSWER_REWARDS) and not recipe.reward_options:
        table["reward"] = weighted_rewards(recipe)
        table["reward_weights"] = [weight for weight in recipe.reward_weights if weight]
    return usage.model_copy(update=table)


def following(recipe: LanguageRecipe, usage: Usage | None) -> LanguageRecipe:
    """Give a stage the prompt settings that it will get from a model which is yet to come."""
    stage = recipe.model_copy(update=prompt_defaults(usage, _given(recipe)))
    return for_training(stage, folder=None, warn=lambda _: None)


def for_evaluation(recipe: EvalRecipe, warn: Warn) -> EvalRecipe:
    """Fill in what the settings leave unset from the model that they score."""
    usage = usage_of(recipe.model)
    given = _given(recipe)
    inherited = prompt_defaults(usage, given)
    if usage:
        inherited |= _sampling_defaults(usage, given)
        inherited["max_tokens"] = given.get("max_tokens", usage.max_tokens)
    resolved = with_dtype(recipe.model_copy(update=inherited), warn)
    policies = {
        name: table | _policy_defaults(table, recipe, resolved)
        for name, table in recipe.policies.items()
    }
    return resolved.model_copy(update={"policies": policies})


def for_serving(recipe: R, warn: Warn) -> R:
    """Fill in what the settings leave unset from the model that they serve."""
    inherited = prompt_defaults(usage_of(recipe.model), _given(recipe))
    model = os.fspath(as_scored(str(recipe.model)))
    return with_dtype(recipe.model_copy(update={**inherited, "model": model}), warn)


def for_prediction(recipe: LoadRecipe, usage: Usage | None, warn: Warn) -> LoadRecipe:
    """Fill in what the settings leave unset from the model that is to answer."""
    given = _given(recipe)
    inherited: dict[str, Any] = {}
    if usage:
        inherited = _sampling_defaults(usage, given)
        inherited["max_tokens"] = given.get("max_tokens", usage.max_tokens)
        if "labels" not in given and recipe.json_schema is None:
            inherited["labels"] = usage.labels
    return for_serving(recipe.model_copy(update=inherited), warn)


def limits_of_run(model: StrPath) -> dict[str, Any]:
    """Return the settings that a run brings, but that a model does not carry."""
    folder = RunFolder(user_path(model))
    if not folder.is_run():
        return {}
    stored = read_recipe(folder.recipe)
    if is_control(stored):
        raise UserError(
            f"{model} is a control run. Use its policy through treadle.load, or treadle export."
        )
    keys = PromptSettings.model_fields.keys() - {*PROMPT_KEYS, "max_tokens", "max_calls"}
    return pick(stored, keys)


def with_dtype(recipe: R, warn: Warn) -> R:
    """Make `auto` mean float32 if one of the recipe's models needs that."""
    return recipe.model_copy(update=_dtype_default(recipe, warn))


def prompt_defaults(usage: Usage | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the prompt settings that the usage adds to the given ones."""
    if usage is None:
        return {}
    defaults = {}
    for key in PROMPT_KEYS:
        if key not in given and getattr(usage, key):
            defaults[key] = getattr(usage, key)
    # Setting one of the template's variables leaves the others, and an empty table clears them.
    given_variables = given.get("chat_template_kwargs")
    if given_variables:
        defaults["chat_template_kwargs"] = usage.chat_template_kwargs | given_variables
    return defaults


def _given(settings: Settings) -> dict[str, Any]:
    """Return the settings that the user has set. None counts as unset, as in a stored recipe."""
    values = {key: getattr(settings, key) for key in settings.model_fields_set}
    return {key: value for key, value in values.items() if value is not None}


def _sampling_defaults(usage: Usage, given: Mapping[str, Any]) -> dict[str, Any]:
    # Greedy sampling is the default for one sample already, and is of no use for several.
    if usage.temperature == 0:
        return {}
    return {key: getattr(usage, key) for key in SAMPLING_KEYS if key not in given}


def _policy_defaults(table: Mapping[str, Any], as_given: R, resolved: R) -> dict[str, Any]:
    """Return the prompt settings that a policy with a model of its own has to add to its table.

    It gets that model's usage, and none of what the recipe's model has brought into `resolved`.
    """
    if "model" not in table:
        return {}
    if table.get("base_url"):
        usage = None
        keys = [key for key in PROMPT_KEYS if key in PROVIDER_KEYS]
    else:
        usage = usage_of(table["model"])
        keys = list(PROMPT_KEYS)

    given = overlay(_given(as_given), table)
    wanted = {"system": "", "chat_template_kwargs": {}, "plain_text": False, "stop": []}
    wanted |= pick(given, PROMPT_KEYS)
    wanted |= prompt_defaults(usage, given)

    in_effect = overlay(dict(resolved), table)
    defaults = {}
    for key in keys:
        are_both_empty = not wanted[key] and not in_effect[key]
        if wanted[key] != in_effect[key] and not are_both_empty:
            defaults[key] = wanted[key]
    return defaults


def _dtype_default(recipe: R, warn: Warn) -> dict[str, Any]:
    """Return float32 as the dtype if a model needs it, or warn if the user has chosen otherwise.

    Loading float32 weights as bfloat16 rounds them to nearest, which undoes small updates.
    """
    if recipe.dtype == "float32":
        return {}
    tables = [{"model": recipe.model}, *getattr(recipe, "policies", {}).values()]
    for table in tables:
        model = table.get("model")
        if table.get("base_url") or not needs_float32(model):
            continue
        if recipe.dtype == "auto":
            return {"dtype": "float32"}
        warn(
            f"Loading {model} as bfloat16 can undo a part of what it learned. Leave dtype unset, "
            f"or use a copy that keeps it: treadle export {model} --dtype bfloat16 --out DIR"
        )
    return {}


def _also_stored(inherited: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the inherited settings that a stored recipe has as well."""
    kept = {}
    for key, value in inherited.items():
        as_stored = value
        if isinstance(value, Settings):
            as_stored = value.model_dump(exclude_none=True)
        if stored.get(key) == as_stored:
            kept[key] = value
    return kept
