"""Settings come in layers: a preset, a recipe, a stage or a policy, and flags. Later ones win."""

from collections.abc import Mapping
from typing import Any

from treadle.config.recipe import LanguageRecipe
from treadle.lm.presets import PARTS, PRESETS, SEAMS
from treadle.runtime.settings import as_list
from treadle.tasks.functions import name_of

# Setting one of a kind replaces the others, where an earlier layer set them.
ALTERNATIVES = (
    {"steps", "epochs"},
    {"steps", "env_steps"},
    {"reward", "task"},
    {"command", "task"},
)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins, key by key, also inside sections."""
    given = {key for key, value in above.items() if value is not None}
    replaced = {key for kind in ALTERNATIVES if kind & given for key in kind - given}
    kept = {key: value for key, value in below.items() if key not in replaced}
    if {
        "reward",
        "task",
    } & above.keys():  # weights and options go with the rewards that they no longer fit
        old, new = _reward_names(below), _reward_names(above)
        if len(old) != len(new):
            kept.pop("reward_weights", None)
        if isinstance(options := kept.get("reward_options"), dict):
            kept["reward_options"] = {
                name: own for name, own in options.items() if name in new or name not in old
            }
    if "task" in given and above["task"] != below.get("task") and isinstance(above["task"], str):
        kept.pop("task_options", None)
    if isinstance(options := kept.get("method_options"), dict):
        replaced = _method_names(below) - _method_names({**below, **above})
        kept["method_options"] = {
            name: own for name, own in options.items() if name not in replaced
        }
    return _merged(kept, above)


def _in_effect(values: Mapping[str, Any], key: str) -> Any:
    preset = PRESETS.get(str(values.get("algorithm")), {})
    return values.get(key, preset.get(key, LanguageRecipe.model_fields[key].default))


def _method_names(values: Mapping[str, Any]) -> set[str]:
    return {
        name_of(method)
        for key in (*PARTS, *SEAMS)
        for method in as_list(_in_effect(values, key) or [])
    }


def without_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own recipe spells its algorithm out, and those values must not outlast it."""
    keys, bare = (
        {key for preset in PRESETS.values() for key in preset},
        {"algorithm": values.get("algorithm")},
    )
    return {
        key: value
        for key, value in values.items()
        if key not in keys or value != _in_effect(bare, key)
    }


def _reward_names(values: Mapping[str, Any]) -> list[str]:
    return [name_of(reward) for reward in as_list(values.get("reward") or [])]


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        nested = (
            type(value) is dict
            and isinstance(below.get(key), dict)
            and key not in ("eval_data", "max_turns")
        )
        merged[key] = _merged(below[key], value) if nested else value
    return merged
