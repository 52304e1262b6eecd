"""Settings come in layers: a preset, a recipe, a stage or a policy, and flags. Later ones win."""

from collections.abc import Mapping
from typing import Any

from treadle.config.recipe import LanguageRecipe
from treadle.lm.presets import PARTS, PRESETS, SEAMS
from treadle.runtime.settings import as_list, omit, pick
from treadle.tasks.functions import name_of

# A setting replaces its alternative, where an earlier layer has set that.
ALTERNATIVES = (
    {"steps", "epochs"},
    {"steps", "env_steps"},
    {"reward", "task"},
    {"command", "task"},
    {"prompt_column", "prompt_template"},
)
# These are tables, but each is one value: a later layer replaces it whole.
NOT_MERGED = ("eval_data", "max_turns")


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one layer over another. `above` wins, key by key, also inside sections.

    Options go with the reward, the task or the method that they belonged to.
    """
    given = {key for key, value in above.items() if value is not None}
    kept = dict(below)
    for alternatives in ALTERNATIVES:
        if alternatives & given:
            kept = omit(kept, alternatives - given)

    if "reward" in above or "task" in above:
        old_rewards = _reward_names(below)
        new_rewards = _reward_names(above)
        if len(old_rewards) != len(new_rewards):
            kept.pop("reward_weights", None)
        _drop_options(kept, "reward_options", set(old_rewards) - set(new_rewards))

    new_task = above.get("task")
    if isinstance(new_task, str) and new_task != below.get("task"):
        kept.pop("task_options", None)

    if "method_options" in kept:
        replaced_methods = _method_names(below) - _method_names({**below, **above})
        _drop_options(kept, "method_options", replaced_methods)
    return _merged(kept, above)


def without_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the values that only spell out the algorithm, so that they do not outlast it."""
    keys_of_presets = set[str]().union(*PRESETS.values())
    only_the_algorithm = {"algorithm": values.get("algorithm")}
    implied = [
        key
        for key, value in pick(values, keys_of_presets).items()
        if value == _in_effect(only_the_algorithm, key)
    ]
    return omit(values, implied)


def _drop_options(values: dict[str, Any], key: str, names: set[str]) -> None:
    # A value that is no table is left for validation to name.
    if isinstance(values.get(key), dict):
        values[key] = omit(values[key], names)


def _in_effect(values: Mapping[str, Any], key: str) -> Any:
    """Return a setting's value, or else that of the algorithm's preset, or else its default."""
    if key in values:
        return values[key]
    preset = PRESETS.get(str(values.get("algorithm")), {})
    return preset.get(key, LanguageRecipe.model_fields[key].default)


def _method_names(values: Mapping[str, Any]) -> set[str]:
    names: set[str] = set()
    for key in (*PARTS, *SEAMS):
        methods = as_list(_in_effect(values, key) or [])
        names.update(name_of(method) for method in methods)
    return names


def _reward_names(values: Mapping[str, Any]) -> list[str]:
    return [name_of(reward) for reward in as_list(values.get("reward") or [])]


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        are_both_tables = type(value) is dict and isinstance(below.get(key), dict)
        if are_both_tables and key not in NOT_MERGED:
            merged[key] = _merged(below[key], value)
        else:
            merged[key] = value
    return merged
