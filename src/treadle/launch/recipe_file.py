"""Recipes on disk: the ones that people write, and the one that a run folder keeps."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from treadle.errors import UserError
from treadle.launch.recipe import ControlRecipe, LanguageRecipe, OutputSettings, Recipe, overlay, validate
from treadle.runtime.settings import Settings, as_list, user_path
from treadle.tasks.data.load import data_names, is_file_name
from treadle.tasks.functions import name_of

FORMAT = 1
FACTS = "treadle"  # the table that holds facts about a run, not settings
FROM_PYTHON = "<given in Python>:"
PACKAGES = ("treadle", "torch", "transformers", "peft", "gymnasium")
ONE_FUNCTION, MANY_FUNCTIONS = ("task", "env", "eval_env", "encoder"), ("reward", "wrappers")  # settings that name code

StrPath = str | os.PathLike[str]


def read_recipe(path: StrPath) -> dict[str, Any]:
    """Paths in a recipe are relative to its folder."""
    path = Path(path) / "recipe.toml" if Path(path).is_dir() else Path(path)
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        if re.search(r"-v\d+$", path.name):
            raise UserError(f"There is no recipe {path}. An environment is given as env= or --env.") from None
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


def load_recipe(path: StrPath | None, overrides: Mapping[str, Any]) -> Recipe:
    written = read_recipe(path) if path else {}
    values = overlay(written, overrides)
    refuse_placeholders(values)
    kind: type[Recipe] = LanguageRecipe if values.get("env") is None else ControlRecipe
    return validate(kind, values, dict.fromkeys(written.keys() - overrides.keys(), str(path)))


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    for key in (*ONE_FUNCTION, *MANY_FUNCTIONS, "data", "eval_data"):
        value = values.get(key)
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for item in functions_in({key: value}) or items:
            if isinstance(item, str) and item.startswith(FROM_PYTHON):
                raise UserError(
                    f"This run's {key} ({name_of(item)}) was given in Python, so its folder does not hold it. "
                    f"Pass it again: {key}=... in Python, or --{key.replace('_', '-')} on the command line."
                )


def with_functions(values: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `change` to everything that names code."""

    def one(item: Any) -> Any:
        return item | {"name": change(item["name"])} if isinstance(item, dict) and "name" in item else change(item)

    changed = {key: change(values[key]) for key in ONE_FUNCTION if values.get(key)}
    changed |= {key: [one(item) for item in as_list(values[key])] for key in MANY_FUNCTIONS if values.get(key)}
    return {**values, **changed}


def functions_in(values: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    with_functions(values, found.append)
    return found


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

    def code(function: Any) -> Any:
        file, _, name = function.rpartition(":") if isinstance(function, str) else ("", "", "")
        return f"{locate(file)}:{name}" if file.endswith(".py") else function

    rules: dict[str, Callable[[Any], Any]] = {
        "model": place,
        "data": data,
        "eval_data": data,
        "out": lambda value: str(locate(value)) if isinstance(value, str) else value,
    }
    return {key: rules[key](value) if key in rules else value for key, value in with_functions(values, code).items()}


def stored_values(recipe: Recipe) -> dict[str, Any]:
    """Every setting that has a value, with paths made absolute so that the run resumes from anywhere."""
    values = {key: value for key, value in recipe if key not in OutputSettings.model_fields}
    values |= {key: value.model_dump(exclude_none=True) for key, value in values.items() if isinstance(value, Settings)}
    values = _with_paths(values, lambda name: user_path(name).resolve())
    values = with_functions(values, lambda code: FROM_PYTHON + name_of(code) if callable(code) else code)
    return {key: value for key, value in values.items() if value is not None}


def recipe_text(values: Mapping[str, Any], facts: Mapping[str, Any]) -> str:
    versions = {package: version(package) for package in PACKAGES}
    try:
        return tomli_w.dumps({**values, FACTS: {"format": FORMAT, **facts, "versions": versions}})
    except TypeError as error:
        raise UserError(
            f"Options and arguments are stored with the run, so they hold text, numbers, lists and tables only: "
            f"{error}. Keep anything else inside your function."
        ) from None
