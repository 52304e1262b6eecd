"""The policies of a recipe that has several, each with the recipe that it would have alone."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle.config.layers import overlay, without_preset
from treadle.config.recipe import AllLearnerSettings, EvalRecipe, LanguageRecipe
from treadle.config.validation import validate
from treadle.errors import UserError, did_you_mean
from treadle.lm.presets import PRESETS
from treadle.lm.settings import DEFAULT_POLICY, ModelSettings, PolicySettings, PromptSettings
from treadle.runtime.settings import Settings, pick
from treadle.tasks.role import ROLE_NAME_PATTERN

# The keys that a policy's table may have depend on what kind of policy it is.
RUN_KEYS = ("device", "device_memory", "dtype", "quantize", "max_calls")
MODEL_KEYS = tuple(
    key for key in ModelSettings.model_fields | PromptSettings.model_fields if key not in RUN_KEYS
)
LEARNER_KEYS = (*AllLearnerSettings.model_fields, "staleness", "prompts_per_step")
PROVIDER_KEYS = ("model", "system", "max_tokens", "stop", "base_url", "api_key_variable")
PAST_KEYS = ("past_of", "past_every", "past_versions")

Table = Mapping[str, Any]


class PolicyRecipe(NamedTuple):
    """One of a run's several policies."""

    # It is a LanguageRecipe if the policy is to be trained.
    recipe: LanguageRecipe | EvalRecipe
    settings: PolicySettings
    # False for the recipe's own model, as long as it may turn out to have no role.
    is_needed: bool


def policies_of(recipe: LanguageRecipe | EvalRecipe) -> dict[str, PolicyRecipe]:
    """Check the recipe's `policies` and `roles`, and return the policies by name, if it has any."""
    tables = dict(recipe.policies)
    if recipe.model:
        tables.setdefault(DEFAULT_POLICY, {})
    _refuse_unknown_policies(recipe.roles, tables)
    if not recipe.policies:
        return {}
    # On some systems their folders would be one.
    if len({name.lower() for name in tables}) < len(tables):
        raise UserError("policies: two names differ only in their case. Rename one.")

    settings = {name: _policy_settings(recipe, name, table) for name, table in tables.items()}
    trained = [name for name in settings if settings[name].is_trained]
    if not trained and isinstance(recipe, LanguageRecipe):
        raise UserError(
            "policies: all are frozen, so there is nothing to train. "
            "Set model, for the other roles."
        )
    needed = {*recipe.policies, *recipe.roles.values()}
    if len(trained) == 1:
        needed.update(trained)

    for name in settings:
        source = settings[name].past_of
        if not source:
            continue
        if source not in trained:
            raise UserError(
                f"policies.{name}: past_of must name a trained policy: {', '.join(trained)}."
            )
        tables[name] = overlay(pick(tables[source], MODEL_KEYS), tables[name])
        needed.add(source)

    policies = {}
    for name, table in tables.items():
        if settings[name].is_trained and isinstance(recipe, LanguageRecipe):
            alone: LanguageRecipe | EvalRecipe = _training_recipe(recipe, name, table)
        else:
            alone = _sampling_recipe(recipe, name, table)
        policies[name] = PolicyRecipe(alone, settings[name], is_needed=name in needed)
    return policies


def _refuse_unknown_policies(roles: Mapping[str, str], known: Collection[str]) -> None:
    for role, name in roles.items():
        if name not in known:
            hint = did_you_mean(name, known)
            raise UserError(
                f"roles.{role}: there is no policy '{name}'.{hint} Add [policies.{name}]."
            )


def _policy_settings(
    recipe: LanguageRecipe | EvalRecipe, name: str, table: Table
) -> PolicySettings:
    """Check a policy's table, and return the settings that say what kind of policy it is."""
    if not re.fullmatch(ROLE_NAME_PATTERN, name):
        raise UserError(
            f"A policy cannot be called '{name}'. Use letters, digits, dashes and underscores."
        )
    _refuse_unknown_keys(name, table)

    values = pick(table, PolicySettings.model_fields)
    origin = dict.fromkeys(values, f"policies.{name}")
    if isinstance(recipe, LanguageRecipe):
        values.setdefault("staleness", recipe.staleness)
    settings = validate(PolicySettings, values, origin)
    _refuse_unused_keys(name, table, settings, is_training=isinstance(recipe, LanguageRecipe))

    inherits_model = settings.past_of or (recipe.model and not settings.base_url)
    if not (table.get("model") or inherits_model):
        raise UserError(f"policies.{name} has no model. Set its model.")
    return settings


def _refuse_unknown_keys(name: str, table: Table) -> None:
    known = (*MODEL_KEYS, *LEARNER_KEYS, *PolicySettings.model_fields)
    for key in table:
        if key in known:
            continue
        if key in LanguageRecipe.model_fields:
            raise UserError(
                f"policies.{name}: '{key}' is shared by all policies. "
                "Move it to the top of the recipe."
            )
        raise UserError(f"policies.{name}: there is no setting '{key}'.{did_you_mean(key, known)}")


def _refuse_unused_keys(
    name: str, table: Table, settings: PolicySettings, *, is_training: bool
) -> None:
    allowed = {"frozen", "temperature"}
    if settings.base_url:
        kind = "another provider's"
        allowed.update(PROVIDER_KEYS)
    elif settings.past_of:
        kind = "another one's past"
        allowed.update(PromptSettings.model_fields, PAST_KEYS)
        # In an evaluation, it is given the model that its source started from.
        if not is_training:
            allowed.update(MODEL_KEYS)
    elif settings.frozen:
        kind = "frozen"
        allowed.update(MODEL_KEYS)
    else:
        kind = "trained"
        allowed.update(MODEL_KEYS, LEARNER_KEYS)

    for key in table:
        if key not in allowed:
            raise UserError(
                f"policies.{name}: {key} does not apply to a policy that is {kind}. Remove it."
            )


def _shared_values(
    recipe: LanguageRecipe | EvalRecipe, table: Table, keys: Collection[str]
) -> dict[str, Any]:
    """Return the recipe's values of `keys`, in a form that a policy's table can be laid over."""
    shared = {}
    for key in keys:
        value = getattr(recipe, key)
        if isinstance(value, Settings):
            value = value.model_dump()
        shared[key] = value
    # A processor's arguments belong to one model.
    if table.get("model", recipe.model) != recipe.model:
        shared["processor_kwargs"] = {}
    return shared


def _sampling_recipe(recipe: LanguageRecipe | EvalRecipe, name: str, table: Table) -> EvalRecipe:
    """Return the recipe of a policy that is not trained."""
    values = overlay(_shared_values(recipe, table, MODEL_KEYS), pick(table, MODEL_KEYS))
    values |= {key: getattr(recipe, key) for key in (*RUN_KEYS, "cache_tokens")}
    return validate(EvalRecipe, values, dict.fromkeys(table, f"policies.{name}"))


def _training_recipe(recipe: LanguageRecipe, name: str, table: Table) -> LanguageRecipe:
    """Return the run's recipe, with a trained policy's model and learner in place of its own."""
    keys = (*MODEL_KEYS, *AllLearnerSettings.model_fields, "temperature")
    shared = _shared_values(recipe, table, keys)
    if "algorithm" in table:
        shared = without_preset(shared)
    values = overlay(shared, pick(table, keys))
    alone = validate(LanguageRecipe, values, dict.fromkeys(table, f"policies.{name}"))

    if "algorithm" in table:
        for key in PRESETS[alone.algorithm]:
            if key not in keys and getattr(alone, key) != getattr(recipe, key):
                raise UserError(
                    f"policies.{name}: {alone.algorithm} sets {key}, which all policies share. "
                    "Set it for the run."
                )
    changes = {key: getattr(alone, key) for key in keys}
    return recipe.model_copy(update=changes | {"roles": {}, "policies": {}})
