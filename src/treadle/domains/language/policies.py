"""The policies of a recipe that has several, each with the recipe that it would have alone."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle.config.layers import overlay, without_preset
from treadle.config.recipe import AllLearnerSettings, EvalRecipe, LanguageRecipe
from treadle.config.validation import validate
from treadle.domains.language.inputs import model_name
from treadle.errors import UserError, did_you_mean
from treadle.lm.presets import PRESETS
from treadle.lm.settings import (
    DEFAULT_POLICY,
    ModelSettings,
    PolicySettings,
    PromptSettings,
)
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import Settings
from treadle.tasks.role import NAME

OF_THE_RUN = ("device", "dtype", "max_calls")
OF_A_MODEL = tuple(
    key for key in ModelSettings.model_fields | PromptSettings.model_fields if key not in OF_THE_RUN
)
OF_A_LEARNER = (*AllLearnerSettings.model_fields, "staleness", "prompts_per_step")
OF_A_PROVIDER = ("model", "system", "max_tokens", "stop", "base_url", "api_key_variable")
OF_THE_PAST = ("past_of", "past_every", "past_versions")


class PolicyRecipe(NamedTuple):
    recipe: LanguageRecipe | EvalRecipe  # the first, if it is to be trained
    settings: PolicySettings
    is_certain: bool  # to be needed. The recipe's own policy may turn out to have no role


def policies_of(recipe: LanguageRecipe | EvalRecipe) -> dict[str, PolicyRecipe]:
    tables = dict(recipe.policies)
    if recipe.model:
        tables.setdefault(DEFAULT_POLICY, {})
    for role, name in recipe.roles.items():
        if name not in tables:
            hint = did_you_mean(name, tables)
            raise UserError(
                f"roles.{role}: there is no policy '{name}'.{hint} Add [policies.{name}]."
            )
    if not recipe.policies:
        return {}
    if recipe.has_server:
        raise UserError(
            "Several policies need --engine builtin. A frozen one can be at any server's base_url."
        )
    if len({name.lower() for name in tables}) < len(
        tables
    ):  # their folders would be one on some systems
        raise UserError("policies: two names differ only in their case. Rename one.")
    settings = {name: _own_settings(recipe, name, table) for name, table in tables.items()}
    trained = [name for name, own in settings.items() if own.is_trained]
    if not trained and isinstance(recipe, LanguageRecipe):
        raise UserError(
            "policies: all are frozen, so there is nothing to train. Set model, for the other roles."
        )
    certain = {*recipe.policies, *recipe.roles.values(), *(trained if len(trained) == 1 else ())}
    for name, own in settings.items():
        if source := own.past_of:
            if source not in trained:
                raise UserError(
                    f"policies.{name}: past_of must name a trained policy: {', '.join(trained)}."
                )
            inherited = {key: tables[source][key] for key in tables[source].keys() & OF_A_MODEL}
            tables[name] = overlay(inherited, tables[name])
            certain.add(source)
    recipes = {name: _recipe(recipe, name, tables[name], own) for name, own in settings.items()}
    return {
        name: PolicyRecipe(recipes[name], own, name in certain) for name, own in settings.items()
    }


def _own_settings(
    recipe: LanguageRecipe | EvalRecipe, name: str, table: Mapping[str, Any]
) -> PolicySettings:
    if not re.fullmatch(NAME, name):
        raise UserError(
            f"A policy cannot be called '{name}'. Use letters, digits, dashes and underscores."
        )
    known, is_training = (
        (*OF_A_MODEL, *OF_A_LEARNER, *PolicySettings.model_fields),
        isinstance(recipe, LanguageRecipe),
    )
    for key in table.keys() - set(known):
        if key in LanguageRecipe.model_fields:
            raise UserError(
                f"policies.{name}: '{key}' is shared by all policies. Move it to the top of the recipe."
            )
        raise UserError(f"policies.{name}: there is no setting '{key}'.{did_you_mean(key, known)}")
    values = {key: table[key] for key in table.keys() & PolicySettings.model_fields.keys()}
    shared = {"staleness": recipe.staleness} if isinstance(recipe, LanguageRecipe) else {}
    own = validate(PolicySettings, shared | values, dict.fromkeys(values, f"policies.{name}"))
    allowed: tuple[str, ...]
    if own.base_url:
        kind, allowed = "another provider's", OF_A_PROVIDER
    elif own.past_of:
        kind = "another one's past"
        allowed = (*PromptSettings.model_fields, *OF_THE_PAST, *([] if is_training else OF_A_MODEL))
    else:
        kind, allowed = (
            ("frozen", OF_A_MODEL) if own.frozen else ("trained", (*OF_A_MODEL, *OF_A_LEARNER))
        )
    for key in table.keys() - {*allowed, "frozen", "temperature"}:
        raise UserError(
            f"policies.{name}: {key} does not apply to a policy that is {kind}. Remove it."
        )
    if not (table.get("model") or own.past_of or (recipe.model and not own.base_url)):
        raise UserError(f"policies.{name} has no model. Set its model.")
    return own


def _recipe(
    recipe: LanguageRecipe | EvalRecipe, name: str, table: Mapping[str, Any], own: PolicySettings
) -> LanguageRecipe | EvalRecipe:
    origin, learns = (
        dict.fromkeys(table, f"policies.{name}"),
        own.is_trained and isinstance(recipe, LanguageRecipe),
    )
    keys = (*OF_A_MODEL, *AllLearnerSettings.model_fields, "temperature") if learns else OF_A_MODEL
    shared = {
        key: v.model_dump() if isinstance(v := getattr(recipe, key), Settings) else v
        for key in keys
    }
    if table.get("model", recipe.model) != recipe.model:
        shared["processor_kwargs"] = {}  # they are one model's
    if "algorithm" in table and learns:
        shared = without_preset(shared)
    values = overlay(shared, {key: table[key] for key in table.keys() & keys})
    if not learns:
        of_the_run = {key: getattr(recipe, key) for key in (*OF_THE_RUN, "cache_tokens")}
        return validate(EvalRecipe, values | of_the_run, origin)
    alone = validate(LanguageRecipe, values, origin)
    for key in PRESETS[alone.algorithm].keys() - set(keys) if "algorithm" in table else ():
        if getattr(alone, key) != getattr(recipe, key):
            raise UserError(
                f"policies.{name}: {alone.algorithm} sets {key}, which all policies share. Set it for the run."
            )
    if alone.algorithm == "sft":
        raise UserError(
            "sft trains one policy. Make it an earlier stage, which the policies then start from."
        )
    return recipe.model_copy(
        update={key: getattr(alone, key) for key in keys} | {"roles": {}, "policies": {}}
    )


def local_models(recipe: LanguageRecipe | EvalRecipe) -> list[str]:
    recipes = [own.recipe for own in policies_of(recipe).values() if not own.settings.base_url] or [
        recipe
    ]
    return list(dict.fromkeys(model_name(own.model) for own in recipes))


def with_models(recipe: LanguageRecipe, change: Callable[[str, str], str | None]) -> LanguageRecipe:
    """Apply `change` to each local model and teacher, and the name of its setting."""

    def changed(values: Mapping[str, Any]) -> dict[str, Any]:
        keys = () if values.get("base_url") else ("model", "teacher")
        return {key: change(os.fspath(values[key]), key) for key in keys if values.get(key)}

    policies = {name: table | changed(table) for name, table in recipe.policies.items()}
    return recipe.model_copy(update=changed(dict(recipe)) | {"policies": policies})


def as_trained(stored: Mapping[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A run's policies, with the models that it wrote. One that played another's past is that one's start."""
    model_name(str(folder.path), several=True)
    tables, trained = {DEFAULT_POLICY: {}} | stored["policies"], {}
    for name, table in tables.items():
        if homes := [
            home / name for home in (folder.adapter, folder.model) if (home / name).is_dir()
        ]:
            trained[name] = table | {"model": str(homes[0])}
        elif source := table.get("past_of"):
            trained[name] = table | {"model": tables[source].get("model", stored.get("model"))}
    return stored["policies"] | trained
