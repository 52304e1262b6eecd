"""Fills in the settings that a catalogue's task brings with it: its rows, limits and opponent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.layers import overlay
from treadle.config.recipe import EvalRecipe, LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.config.validation import validate
from treadle.domains.language.chat_format import renderer_for, thinks_first
from treadle.errors import UserError
from treadle.runtime.settings import Settings, omit, pick
from treadle.tasks.catalogues.table import (
    defaults_of,
    is_catalogue_task,
    refuse_misspelt_catalogue,
)
from treadle.tasks.settings import MixedTask

Values = dict[str, Any]

AGAINST_ITSELF = (
    "The model plays against itself, so its reward says nothing of its strength. Name another with "
    "--set policies.opponent.model=MODEL --set policies.opponent.frozen=true."
)
WITHOUT_OPPONENT = (
    "The game's held-out score is against a frozen copy of the model, which is a second policy. "
    "To do without that score, add --set task_options.opponent_plays=never --holdout 0."
)


class CataloguePicks(NamedTuple):
    """The settings that were picked, and the recipe's fields with those in them."""

    picked: Values
    fields: Values


def catalogue_picks(recipe: LanguageRecipe | EvalRecipe) -> CataloguePicks:
    """Return the defaults of the recipe's catalogue tasks, where the recipe says nothing itself."""
    tasks = tasks_of(recipe)
    for task in tasks.values():
        refuse_misspelt_catalogue(task.task)
    if not any(is_catalogue_task(task.task) for task in tasks.values()):
        return CataloguePicks({}, {})

    defaults = {name: _defaults_of_task(recipe, task) for name, task in tasks.items()}
    picked = _for_the_run(recipe, list(defaults.values()))
    for name, task in tasks.items():
        own = _unset_in(task if name else recipe, pick(defaults[name], MixedTask.model_fields))
        if not name:
            picked |= own
        elif own:
            picked.setdefault("tasks", {})[name] = own

    fields = _as_fields(recipe, picked)
    if "policies" in picked:
        with_opponent = recipe.model_copy(update=fields)
        refuse_conflicts_of_opponent(with_opponent, Scope.SCORING, _scope_of(recipe))
    return CataloguePicks(picked, fields)


def refuse_conflicts_of_opponent(recipe: LanguageRecipe | EvalRecipe, *scopes: Scope) -> None:
    """Check again a recipe that had no conflict before it was given an opponent."""
    try:
        for scope in scopes:
            refuse_conflicts(recipe, scope)
    except UserError as error:
        raise UserError(f"{error} {WITHOUT_OPPONENT}") from None


def _scope_of(recipe: LanguageRecipe | EvalRecipe) -> Scope:
    if isinstance(recipe, EvalRecipe):
        return Scope.EVALUATION
    return Scope.LANGUAGE


def _defaults_of_task(recipe: LanguageRecipe | EvalRecipe, task: MixedTask) -> Values:
    if not is_catalogue_task(task.task):
        return {}
    defaults = defaults_of(task.task, task.task_options)
    if imitates(recipe):
        # A catalogue's rows are no transcripts.
        del defaults["data"]
        if task.eval_data is None:
            # No game is played, so it needs no opponent.
            defaults = omit(defaults, ["policies", "task_options"])
    for role in defaults.get("policies", {}):
        is_given = role in recipe.policies or role in recipe.roles
        if is_given:
            defaults = omit(defaults, ["policies"])
            # Whoever names an opponent means to train against it.
            defaults["task_options"] = {"opponent_plays": "always"}
    return defaults


def _unset_in(task: Settings, defaults: Values) -> Values:
    """Return those of a task's defaults for which it has no value."""
    unset = {}
    for key, value in defaults.items():
        current = getattr(task, key)
        if key == "task_options":
            value = omit(value, current)
            if value:
                unset[key] = value
        elif current is MixedTask.model_fields[key].default:
            unset[key] = value
    return unset


def _for_the_run(recipe: LanguageRecipe | EvalRecipe, defaults: Sequence[Values]) -> Values:
    """Merge the defaults that all tasks share. Of a limit, each gets at least what it asks for."""
    fields = type(recipe).model_fields
    merged: Values = {}
    for values in defaults:
        merged = overlay(merged, omit(values, MixedTask.model_fields))

    picked = pick(merged, ["policies"])
    for key in merged:
        if key in fields and key not in recipe.model_fields_set and isinstance(merged[key], int):
            picked[key] = max(values.get(key, fields[key].default) for values in defaults)
    if "max_tokens" in picked and _thinks(recipe):
        # Thoughts need far more room than a move does.
        picked["max_tokens"] = max(picked["max_tokens"], fields["max_tokens"].default)

    evaluation = recipe if isinstance(recipe, EvalRecipe) else recipe.eval
    sampling = omit(merged.get("eval", {}), evaluation.model_fields_set)
    if isinstance(recipe, EvalRecipe):
        picked |= sampling
    elif sampling:
        picked["eval"] = sampling
    return picked


def _thinks(recipe: LanguageRecipe | EvalRecipe) -> bool:
    renderer = renderer_for(recipe.model_copy(update={"policies": {}}))
    return renderer is not None and thinks_first(renderer, {})


def _as_fields(recipe: LanguageRecipe | EvalRecipe, picked: Mapping[str, Any]) -> Values:
    """Return the picks as a recipe holds them, with each table merged into the recipe's own."""
    current = {}
    for key in picked:
        value = getattr(recipe, key)
        if key == "eval":
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, dict):
            current[key] = value
    validated = validate(type(recipe), overlay(current, picked))
    return pick(dict(validated), picked)
