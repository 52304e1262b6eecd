"""Recipes on disk: the ones that people write, and the one that a run folder keeps."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from treadle.config.layers import without_preset
from treadle.config.paths import (
    MANY_FUNCTIONS,
    NAMED_TABLES,
    ONE_FUNCTION,
    functions_in,
    tables_in,
    with_absolute_paths,
    with_functions,
    with_paths,
)
from treadle.config.recipe import OutputSettings, Recipe
from treadle.errors import UserError
from treadle.runtime.migration import upgrade_recipe
from treadle.runtime.security.redaction import remember, without_secrets
from treadle.runtime.settings import Settings, omit, user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import FORMAT, METADATA, STAGES, refuse_newer_format
from treadle.tasks.data.limits import refuse_if_huge
from treadle.tasks.data.load import data_names, is_file_name
from treadle.tasks.functions import name_of

# A stored recipe has this, and a name, in the place of a function or of rows that no file holds.
FROM_PYTHON = "<given in Python>:"
MAX_RECIPE_BYTES = 16 * 2**20
# A stored recipe records the versions of these.
PACKAGES = ("treadle", "torch", "transformers", "peft", "gymnasium")
# Older runs stored `verify = false` as the default. This key says that the user chose it.
TRUSTS_WORKERS = "trusts_workers"

StrPath = str | os.PathLike[str]


def read_recipe(path: StrPath, algorithm: str | None = None) -> dict[str, Any]:
    """Return the values in a recipe's file, with their paths taken from the file's folder.

    If `algorithm` is about to replace a stored run's own, the old one's preset is left out.
    """
    path = Path(path)
    if path.is_dir():
        path = path / "recipe.toml"
    values = _read_toml(path)
    refuse_if_huge(values, str(path))

    metadata = values.pop(METADATA, {})
    refuse_newer_format(metadata, path)
    if not isinstance(metadata, dict):
        raise UserError(
            f"{path}: '{METADATA}' is a table that runs write, and no setting. Remove it."
        )
    if metadata:
        upgrade_recipe(values)
    if metadata and algorithm not in (None, values.get("algorithm")):
        values = without_preset(values)
    if metadata and not metadata.get(TRUSTS_WORKERS):
        for table in _tables_that_trust_workers(values):
            del table["verify"]
    # Older runs stored their secrets.
    remember(values)

    folder = path.parent.resolve()
    original_folder = Path(str(metadata.get("folder", folder)))

    def locate(name: str) -> Path:
        return _after_a_move(path.parent / user_path(name), original_folder, folder)

    return with_paths(values, locate)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise ValueError(f"it is over {MAX_RECIPE_BYTES // 2**20} MB")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        if re.search(r"-v\d+$", path.name):
            raise UserError(
                f"There is no recipe {path}. An environment is given as env= or --env."
            ) from None
        raise UserError(
            f"Cannot read the recipe {path}: {error.strerror}. `treadle init` writes one. "
            "If this was a second value for a flag, repeat the flag."
        ) from None
    except (ValueError, RecursionError) as error:
        remedy = "Mend it there."
        if is_file_name(path.name):
            remedy = "If it is data, pass it with --data."
        raise UserError(f"{path} is not a TOML recipe in UTF-8: {error}. {remedy}") from None


def _tables_that_trust_workers(values: Any) -> list[dict[str, Any]]:
    """Return those of a recipe and its stages that have `verify = false`."""
    tables = [values, *tables_in(values, "stages").values()]
    return [table for table in tables if table.get("verify") is False]


def _after_a_move(path: Path, old_folder: Path, new_folder: Path) -> Path:
    """Return where a file is, now that its run's folder may have moved.

    The run's own files went with it. Any other did if it is gone from its place, and lies beside
    the run as it did before.
    """
    if old_folder == new_folder or not path.is_absolute():
        return path
    moved = Path(os.path.normpath(new_folder / os.path.relpath(path, old_folder)))
    old_run = old_folder
    if old_folder.parent.name == STAGES:
        old_run = old_folder.parent.parent
    if moved.exists() and (path.is_relative_to(old_run) or not path.exists()):
        return moved
    return path


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    """Refuse stored values that still lack something which their run was given in Python."""
    for key in NAMED_TABLES:
        for table in tables_in(values, key).values():
            refuse_placeholders(table)
    for key in (*ONE_FUNCTION, *MANY_FUNCTIONS, "task_options", "data", "eval_data"):
        for item in _items_of(key, values.get(key)):
            if isinstance(item, str) and item.startswith(FROM_PYTHON):
                flag = key.replace("_", "-")
                raise UserError(
                    f"This run's {key} ({name_of(item)}) was given in Python, so its folder does "
                    f"not hold it. Pass it again: {key}=... in Python, "
                    f"or --{flag} on the command line."
                )


def _items_of(key: str, value: Any) -> Iterable[Any]:
    """Return the parts of a setting's value that may be placeholders."""
    functions = functions_in({key: value})
    if functions:
        return functions
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return [value]


def stored_values(recipe: Recipe) -> dict[str, Any]:
    """Return every setting that has a value, as a run's folder keeps it.

    Paths are absolute, so that the run resumes from any working folder. Secrets are replaced by
    references. To compare two recipes, apply `redaction.masked` to both.
    """
    values = omit(dict(recipe), OutputSettings.model_fields)
    for key, value in values.items():
        if isinstance(value, Settings):
            values[key] = value.model_dump(exclude_none=True)
    return without_secrets(storable(with_absolute_paths(values)))


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in a form that TOML can hold. Functions become placeholders."""
    values = with_functions(values, _placeholder_if_callable)
    max_turns = values.get("max_turns")
    if isinstance(max_turns, dict):
        values["max_turns"] = {str(step): limit for step, limit in max_turns.items()}
    for key in NAMED_TABLES:
        tables = tables_in(values, key)
        if tables:
            values[key] = {name: storable(without_rows(table)) for name, table in tables.items()}
    return {key: value for key, value in values.items() if value is not None}


def _placeholder_if_callable(function: Any) -> Any:
    if callable(function):
        return FROM_PYTHON + name_of(function)
    return function


def without_rows(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, with a placeholder for any rows that were given in Python."""
    values = dict(values)
    for key in ("data", "eval_data"):
        if values.get(key) is not None and not data_names(values[key]):
            values[key] = FROM_PYTHON + "rows"
    return values


def write_recipe(path: Path, values: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write a run's recipe, with the folder that it is in, so that a later move can be noticed."""
    metadata = {"folder": str(path.parent.resolve()), **metadata}
    atomic.write_text(path, recipe_text(values, metadata))


def recipe_text(values: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    """Return a run's recipe as TOML, or raise UserError if a value cannot be stored."""
    metadata = {"format": FORMAT, **metadata}
    if _tables_that_trust_workers(values):
        metadata[TRUSTS_WORKERS] = True
    metadata["versions"] = {package: version(package) for package in PACKAGES}
    try:
        return tomli_w.dumps({**without_secrets(values), METADATA: metadata})
    except TypeError as error:
        raise UserError(
            "Options and arguments are stored with the run, so they hold text, numbers, lists and "
            f"tables only: {error}. Keep anything else inside your function."
        ) from None
