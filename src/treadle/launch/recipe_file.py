"""Recipes on disk: the ones that people write, and the one that a run folder keeps."""

import os
import tomllib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from treadle.errors import UserError
from treadle.launch.recipe import OutputSettings, TrainRecipe, overlay, validate
from treadle.runtime.settings import Settings, as_list, user_path
from treadle.tasks.data.load import data_names, is_file_name
from treadle.tasks.functions import name_of

FORMAT = 1
FACTS = "treadle"  # the table that holds facts about a run, not settings
FROM_PYTHON = "<given in Python>:"
PACKAGES = ("treadle", "torch", "transformers", "peft")

StrPath = str | os.PathLike[str]


def read_recipe(path: StrPath) -> dict[str, Any]:
    """Paths in a recipe are relative to its folder."""
    path = Path(path) / "recipe.toml" if Path(path).is_dir() else Path(path)
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"Cannot read the recipe {path}: {error.strerror}. `treadle init` writes one. "
            "If this was a second value for a flag, repeat the flag."
        ) from None
    except ValueError as error:
        remedy = "If it is data, pass it with --data." if is_file_name(path.name) else "Mend it there."
        raise UserError(f"{path} is not a TOML recipe in UTF-8: {error}. {remedy}") from None
    facts = values.pop(FACTS, {})
    if not isinstance(facts, dict) or facts.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} is not in format {FORMAT}, which this version reads. Upgrade Treadle.")
    return _with_paths(values, lambda name: path.parent / user_path(name))


def load_recipe(path: StrPath | None, overrides: Mapping[str, Any]) -> TrainRecipe:
    written = read_recipe(path) if path else {}
    values = overlay(written, overrides)
    refuse_placeholders(values)
    return validate(TrainRecipe, values, dict.fromkeys(written.keys() - overrides.keys(), str(path)))


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    for key in ("reward", "task", "data", "eval_data"):
        value = values.get(key)
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
            if isinstance(item, str) and item.startswith(FROM_PYTHON):
                raise UserError(
                    f"This run's {key} ({name_of(item)}) was given in Python, so its folder does not hold it. "
                    f"Pass it again: {key}=... in Python, or --{key.replace('_', '-')} on the command line."
                )


def _with_paths(values: Mapping[str, Any], locate: Callable[[str], Path]) -> dict[str, Any]:
    """Apply `locate` to every value that is a path, as opposed to a Hub id, a built-in name or an object."""

    def place(name: Any) -> Any:
        is_path = isinstance(name, str) and name and (is_file_name(name) or locate(name).exists())
        return str(locate(name)) if is_path else name

    def data(value: Any) -> Any:
        if type(value) is dict:
            return {name: data(item) for name, item in value.items()}
        names = [place(name) for name in data_names(value)]
        return value if not names else names if isinstance(value, list | tuple) else names[0]

    def function(value: Any) -> Any:
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{locate(file)}:{name}" if file.endswith(".py") else value

    rules: dict[str, Callable[[Any], Any]] = {
        "model": place,
        "data": data,
        "eval_data": data,
        "task": function,
        "reward": lambda value: [function(item) for item in as_list(value)],
        "out": lambda value: str(locate(value)) if isinstance(value, str) else value,
    }
    return {key: rules[key](value) if key in rules else value for key, value in values.items()}


def stored_values(recipe: TrainRecipe) -> dict[str, Any]:
    """Every setting that has a value, with paths made absolute so that the run resumes from anywhere."""
    values = {key: value for key, value in recipe if key not in OutputSettings.model_fields}
    values |= {key: value.model_dump(exclude_none=True) for key, value in values.items() if isinstance(value, Settings)}
    values = _with_paths(values, lambda name: user_path(name).resolve())
    values["reward"] = [item if isinstance(item, str) else FROM_PYTHON + name_of(item) for item in values["reward"]]
    if callable(recipe.task):
        values["task"] = FROM_PYTHON + name_of(recipe.task)
    return {key: value for key, value in values.items() if value is not None}


def recipe_text(values: Mapping[str, Any], facts: Mapping[str, Any]) -> str:
    versions = {package: version(package) for package in PACKAGES}
    try:
        return tomli_w.dumps({**values, FACTS: {"format": FORMAT, **facts, "versions": versions}})
    except TypeError as error:
        raise UserError(
            f"reward_options and chat_template_kwargs hold text, numbers, lists and tables only: {error}."
        ) from None
