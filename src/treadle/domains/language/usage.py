"""Finds the usage that a trained model carries, and makes it the default of whatever uses the model next."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from treadle.config.files import StrPath, read_recipe
from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.recipe import EvalRecipe, LanguageRecipe, ServeRecipe, is_control
from treadle.config.validation import validate
from treadle.domains.language.inputs import model_files, model_name
from treadle.domains.language.policies import OF_A_PROVIDER
from treadle.errors import UserError
from treadle.lm.model.pins import current_pins
from treadle.lm.model.usage import PROMPT_KEYS, SAMPLING_KEYS, USAGE_FILE, Usage
from treadle.lm.settings import EvalSettings, PromptSettings
from treadle.runtime.folder import RunFolder, run_of
from treadle.runtime.settings import Settings, user_path

R = TypeVar("R", LanguageRecipe, EvalRecipe, ServeRecipe)
Warn = Callable[[str], None]


def usage_of(model: StrPath | None) -> Usage | None:
    """Return the usage of a run, a model folder or a Hub id. A model that Treadle did not train has none."""
    try:
        name = model_name(os.fspath(model) if model else None)
    except UserError:  # whoever loads the model will say this, in its place
        return None
    folder = Path(name)
    if not folder.is_dir():
        return _on_the_hub(name)
    if (folder / USAGE_FILE).exists():
        return Usage.read(folder / USAGE_FILE)
    return _from_its_recipe(folder)


def _on_the_hub(name: str) -> Usage | None:
    import huggingface_hub

    revision = current_pins().revisions.get(
        name
    )  # to look one up would import transformers, which is slow
    # Most models have no such file. Without a network, a download would try for it again and again.
    is_listed = False
    with suppress(Exception):  # the Hub's client has no common base class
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
        return None  # any other trouble shows when the model is loaded
    return Usage.read(Path(path))


def _from_its_recipe(folder: Path) -> Usage | None:
    """The models in run folders of format 1 may have no usage file."""
    origin = run_of(folder)
    if origin is None:
        return None
    run, policy = origin
    stored = read_recipe(run.recipe)
    if is_control(stored):
        return None
    values = overlay(stored, tables_in(stored, "policies").get(policy, {}))
    prompts = validate(
        PromptSettings, {key: values[key] for key in values.keys() & PromptSettings.model_fields}
    )
    usage = Usage.of_run(prompts, validate(EvalSettings, stored.get("eval", {})))

    is_merged = folder.is_relative_to(run.model) and (run.adapter / policy).is_dir()
    ran_in_bfloat16 = str(run.metadata().get("hardware")).endswith("bfloat16")
    return usage.needing("bfloat16" if ran_in_bfloat16 and not is_merged else "float32")


def as_scored(model: StrPath) -> StrPath:
    """Return a bfloat16 LoRA run's adapter, if its base is still as it was. Any other model is returned as it is.

    The adapter on its base is the very model that was scored. The merged one needs float32, and twice the memory.
    """
    run = RunFolder(user_path(model))
    if not (run.is_run() and (run.adapter / "adapter_config.json").exists()):
        return model
    usage = usage_of(run.adapter)
    if usage is None or usage.dtype == "float32":
        return model
    try:
        base = Path(model_files(model_name(str(run.adapter))).base)
    except UserError:  # the base is gone
        return model
    written = (run.adapter / "adapter_config.json").stat().st_mtime
    has_changed = any(file.stat().st_mtime > written for file in base.glob("*.safetensors"))
    return model if has_changed else run.adapter


def for_training(recipe: LanguageRecipe, folder: RunFolder | None, warn: Warn) -> LanguageRecipe:
    """Fill in what a recipe leaves unset from the models that it starts from. `folder` is its run's."""
    usage = usage_of(recipe.model)
    inherited = prompt_defaults(usage, _given(recipe)) | _dtype_default(recipe, warn)
    if usage and not _given(recipe.eval):
        inherited["eval"] = recipe.eval.model_copy(update=_sampling_defaults(usage, {}))

    # A run that goes on keeps the settings that it has had, whatever its starting model carries by now.
    stored = read_recipe(folder.recipe) if folder and folder.is_run() else None
    resolved = recipe.model_copy(update=_unless_new(inherited, stored))

    policies = {}
    for name, table in recipe.policies.items():
        stored_table = None if stored is None else tables_in(stored, "policies").get(name, {})
        policies[name] = table | _unless_new(
            _policy_defaults(table, recipe, resolved), stored_table
        )
    return resolved.model_copy(update={"policies": policies}) if policies else resolved


def for_checking(stages: Mapping[str, LanguageRecipe]) -> dict[str, LanguageRecipe]:
    """Give each stage the prompt settings that it will have, although the model that it starts from is yet to come."""
    resolved: dict[str, LanguageRecipe] = {}
    usage = None
    for name, recipe in stages.items():
        stage = recipe.model_copy(update=prompt_defaults(usage, _given(recipe)))
        resolved[name] = for_training(stage, None, lambda _: None)
        usage = Usage.of_run(resolved[name].part(PromptSettings), stage.eval)
    return resolved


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


def for_serving(recipe: ServeRecipe, warn: Warn) -> ServeRecipe:
    """Fill in what the settings leave unset from the model that they serve."""
    inherited = prompt_defaults(usage_of(recipe.model), _given(recipe))
    model = os.fspath(as_scored(str(recipe.model)))
    return with_dtype(recipe.model_copy(update={**inherited, "model": model}), warn)


def with_dtype(recipe: R, warn: Warn) -> R:
    """Make `auto` mean float32 if one of the recipe's models needs that."""
    return recipe.model_copy(update=_dtype_default(recipe, warn))


def prompt_defaults(usage: Usage | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the prompt settings that the usage adds to the given ones."""
    if usage is None:
        return {}
    defaults = {
        key: getattr(usage, key) for key in PROMPT_KEYS if key not in given and getattr(usage, key)
    }
    if given.get(
        "chat_template_kwargs"
    ):  # setting one variable leaves the others, and an empty table clears them
        defaults["chat_template_kwargs"] = (
            usage.chat_template_kwargs | given["chat_template_kwargs"]
        )
    return defaults


def _given(settings: Settings) -> dict[str, Any]:
    """None counts as unset, since a stored recipe cannot tell the two apart."""
    values = {key: getattr(settings, key) for key in settings.model_fields_set}
    return {key: value for key, value in values.items() if value is not None}


def _sampling_defaults(usage: Usage, given: Mapping[str, Any]) -> dict[str, Any]:
    if usage.temperature == 0:  # which is the default for one sample, and of no use for several
        return {}
    return {key: getattr(usage, key) for key in SAMPLING_KEYS if key not in given}


def _policy_defaults(table: Mapping[str, Any], as_given: R, resolved: R) -> dict[str, Any]:
    """A policy with a model of its own gets that model's usage, and none of what the recipe's model brought."""
    if "model" not in table:
        return {}
    given = overlay(_given(as_given), table)
    usage = None if table.get("base_url") else usage_of(table["model"])
    wanted = {"system": "", "chat_template_kwargs": {}, "plain_text": False, "stop": []}
    wanted |= {key: given[key] for key in PROMPT_KEYS if key in given} | prompt_defaults(
        usage, given
    )

    in_effect = overlay(dict(resolved), table)
    keys = [key for key in PROMPT_KEYS if key in OF_A_PROVIDER or not table.get("base_url")]
    return {key: wanted[key] for key in keys if (wanted[key] or None) != (in_effect[key] or None)}


def _dtype_default(recipe: R, warn: Warn) -> dict[str, Any]:
    """Loading float32 weights as bfloat16 rounds them to nearest, which undoes small updates."""
    if recipe.dtype == "float32":
        return {}
    tables = [{"model": recipe.model}, *getattr(recipe, "policies", {}).values()]
    for table in tables:
        usage = None if table.get("base_url") else usage_of(table.get("model"))
        if usage is None or usage.dtype != "float32":
            continue
        if recipe.dtype == "auto":
            return {"dtype": "float32"}
        warn(
            f"Loading {table['model']} as bfloat16 can undo a part of what it learned. Leave dtype unset, or use a "
            f"copy that keeps it: treadle export {table['model']} --dtype bfloat16 --out DIR"
        )
    return {}


def _unless_new(inherited: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return those of the inherited settings that the stored recipe has as well, or all if there is none."""
    if stored is None:
        return dict(inherited)

    def as_stored(value: Any) -> Any:
        return value.model_dump(exclude_none=True) if isinstance(value, Settings) else value

    return {key: value for key, value in inherited.items() if stored.get(key) == as_stored(value)}
