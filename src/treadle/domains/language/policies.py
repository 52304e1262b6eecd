"""The models of a recipe's policies. `config/policies.py` works out the policies' settings."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from treadle.config.policies import policies_of
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.domains.language.model_names import model_name
from treadle.errors import UserError
from treadle.lm.settings import DEFAULT_POLICY
from treadle.runtime.storage.folder import RunFolder


@contextmanager
def errors_of_policy(name: str) -> Iterator[None]:
    """Put the policy's name before the message of any UserError in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"policies.{name}: {error}") from None


def local_models(recipe: LanguageRecipe | EvalRecipe) -> list[str]:
    """Return the names of the models that are loaded here, and refuse one that is missing."""
    policies = policies_of(recipe).values()
    names = [policy.recipe.model for policy in policies if not policy.settings.base_url]
    if not names:
        names = [recipe.model]
    return list(dict.fromkeys(map(model_name, names)))


def with_models(recipe: LanguageRecipe, change: Callable[[str, str], str | None]) -> LanguageRecipe:
    """Return the recipe, with `change(name, setting)` in place of each local model and teacher."""

    def changes_to(values: Mapping[str, Any]) -> dict[str, Any]:
        if values.get("base_url"):
            return {}
        keys = [key for key in ("model", "teacher") if values.get(key)]
        return {key: change(os.fspath(values[key]), key) for key in keys}

    policies = {name: table | changes_to(table) for name, table in recipe.policies.items()}
    return recipe.model_copy(update=changes_to(dict(recipe)) | {"policies": policies})


def policies_as_trained(stored: Mapping[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Return a run's `policies`, each with the model that the run wrote for it.

    One that played another's past gets the model which that one started from.
    """
    # This refuses a run that has not written its models yet.
    model_name(str(folder.path), several=True)
    tables = {DEFAULT_POLICY: {}} | stored["policies"]
    policies = dict(stored["policies"])
    for name, table in tables.items():
        if (folder.adapter / name).is_dir():
            policies[name] = table | {"model": str(folder.adapter / name)}
        elif (folder.model / name).is_dir():
            policies[name] = table | {"model": str(folder.model / name)}
        elif table.get("past_of"):
            source = tables[table["past_of"]]
            policies[name] = table | {"model": source.get("model", stored.get("model"))}
    return policies
