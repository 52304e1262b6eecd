"""Recipes on disk: the ones that people write, and the one that a run folder keeps."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from treadle.config.layers import overlay, without_preset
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
from treadle.config.recipe import ControlRecipe, LanguageRecipe, OutputSettings, Recipe, is_control
from treadle.config.validation import validate
from treadle.control.defaults import idle_settings, implied_by
from treadle.control.settings import OFFLINE
from treadle.errors import UserError
from treadle.lm.presets import NOT_FOR_SFT
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime import atomic
from treadle.runtime.extensions import extensions
from treadle.runtime.folder import FACTS, FORMAT, STAGES, refuse_newer_format
from treadle.runtime.redaction import remember, without_secrets
from treadle.runtime.settings import Settings, user_path
from treadle.tasks.data.limits import refuse_if_huge
from treadle.tasks.data.load import data_names, is_file_name, listed
from treadle.tasks.functions import name_of

FROM_PYTHON = "<given in Python>:"
IDLE_IN_SFT = (
    *NOT_FOR_SFT,
    "method_options",
    "roles",
    "policies",
    *RemoteRunSettings.model_fields,
    *extensions("network_setting"),
)
LARGEST_RECIPE = 16 * 2**20  # bytes
PACKAGES = ("treadle", "torch", "transformers", "peft", "gymnasium")
# Older runs stored `verify = false` as the default. This fact says that it is the user's own choice.
TRUSTS_WORKERS = "trusts_workers"

StrPath = str | os.PathLike[str]


def read_recipe(path: StrPath, algorithm: str | None = None) -> dict[str, Any]:
    """Paths in a recipe are relative to its folder. `algorithm` is about to replace its own."""
    path = Path(path) / "recipe.toml" if Path(path).is_dir() else Path(path)
    try:
        if path.stat().st_size > LARGEST_RECIPE:
            raise ValueError(f"it is over {LARGEST_RECIPE // 2**20} MB")
        values = tomllib.loads(path.read_text("utf-8-sig"))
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
        remedy = (
            "If it is data, pass it with --data." if is_file_name(path.name) else "Mend it there."
        )
        raise UserError(f"{path} is not a TOML recipe in UTF-8: {error}. {remedy}") from None
    refuse_if_huge(values, str(path))
    refuse_newer_format(facts := values.pop(FACTS, {}), path)
    if not isinstance(facts, dict):
        raise UserError(f"{path}: '{FACTS}' is a table that runs write, and no setting. Remove it.")
    if facts and algorithm not in (None, values.get("algorithm")):
        values = without_preset(values)
    if facts and not facts.get(TRUSTS_WORKERS):
        for table in _with_stages(values):
            if table.get("verify") is False:
                del table["verify"]
    remember(values)  # older runs stored their secrets
    now = path.parent.resolve()
    was = Path(str(facts.get("folder", now)))
    return with_paths(values, lambda name: _after_a_move(path.parent / user_path(name), was, now))


def _with_stages(values: Any) -> list[dict[str, Any]]:
    return [values, *tables_in(values, "stages").values()]


def _after_a_move(path: Path, was: Path, now: Path) -> Path:
    """A run's own files went with it. Any other did if it is gone from its place, and lies beside the run as before."""
    if was == now or not path.is_absolute():
        return path
    carried = Path(os.path.normpath(now / os.path.relpath(path, was)))
    is_own = path.is_relative_to(was.parent.parent if was.parent.name == STAGES else was)
    return carried if carried.exists() and (is_own or not path.exists()) else path


def load_recipes(path: StrPath | None, overrides: Mapping[str, Any]) -> dict[str, Recipe]:
    """Each stage's, by name. A recipe without stages is one.

    Overrides replace the shared settings and the last stage's. An earlier stage keeps what it sets itself.
    """
    written = read_recipe(path, overrides.get("algorithm")) if path else {}
    shared, origin = (
        overlay(written, overrides),
        dict.fromkeys(written.keys() - overrides.keys(), str(path)),
    )
    if not shared.get("stages"):
        return {"": _recipe(shared, origin, is_control(shared))}
    shared = overlay(written, overrides := _with_lists(overrides))
    if not (stages := tables_in(shared, "stages")):
        raise UserError("stages must be a list of tables, each written as [[stages]].")
    controls = any(map(is_control, (shared, *stages.values())))
    recipes, unused = dict[str, Recipe](), set(shared)
    for place, stage in stages.items():
        name = str(stage.get("name", place + 1))
        if name in recipes or not re.fullmatch(r"\w[\w-]{0,60}", name):
            raise UserError(
                f"A stage cannot be called '{name}'. Give each its own name, of letters, digits and dashes."
            )
        for key in stage.keys() & {"model", "out", "resume", "stages"}:
            raise UserError(
                f"The stage {name} sets {key}, which belongs at the top of the recipe. Move it."
            )
        is_last = place == len(stages) - 1 and "stages" not in overrides
        algorithm = {**shared, **stage, **(overrides if is_last else {})}.get("algorithm")
        idle = (
            _idle_in_control(str(algorithm or "ppo").lower())
            if controls
            else IDLE_IN_SFT * (algorithm == "sft")
        )
        unused &= set(idle)
        if controls and {**shared, **stage}.get("data") is None:
            idle = {*idle, "columns", "action_range"}
        values = overlay(
            {key: value for key, value in shared.items() if key not in idle},
            {key: value for key, value in _with_lists(stage).items() if key != "name"},
        )
        values = overlay(values, overrides) if is_last else values
        if values.get("policies") and not controls and place < len(stages) - 1:
            raise UserError(
                "A stage starts from one model, so only the last can have policies. Move them into it."
            )
        if values.get("listen") and place < len(stages) - 1:
            raise UserError(
                "Remote workers leave when a stage ends, so only the last can listen. Move listen into it."
            )
        recipes[name] = _recipe(
            values | {"stages": []}, origin | dict.fromkeys(stage, f"The stage {name}"), controls
        )
    for key in sorted(unused) if controls else ():
        raise UserError(f"{key} applies to none of the stages' algorithms. Remove it.")
    return recipes


def _idle_in_control(algorithm: str) -> set[str]:
    """The shared settings that such a stage passes over."""
    idle = idle_settings(algorithm) - {"control_rate"}  # a machine must never go unpaced
    return idle | ({"workers", "max_workers", "staleness"} if algorithm in OFFLINE else set())


def _with_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    """Stages read their rows more than once."""
    once = [key for key in ("data", "eval_data") if isinstance(values.get(key), Iterator)]
    return {**values, **{key: listed(values[key], key) for key in once}}


def _recipe(values: Mapping[str, Any], origin: Mapping[str, str], controls: bool) -> Recipe:
    refuse_placeholders(values)
    if not controls:
        return validate(LanguageRecipe, values, origin)
    recipe = validate(ControlRecipe, values, origin)
    return recipe.model_copy(
        update={k: v for k, v in implied_by(dict(recipe)).items() if values.get(k) is None}
    )


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    for own in (own for key in NAMED_TABLES for own in tables_in(values, key).values()):
        refuse_placeholders(own)
    for key in (*ONE_FUNCTION, *MANY_FUNCTIONS, "task_options", "data", "eval_data"):
        value = values.get(key)
        items = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list)
            else [value]
        )
        for item in functions_in({key: value}) or items:
            if isinstance(item, str) and item.startswith(FROM_PYTHON):
                raise UserError(
                    f"This run's {key} ({name_of(item)}) was given in Python, so its folder does not hold it. "
                    f"Pass it again: {key}=... in Python, or --{key.replace('_', '-')} on the command line."
                )


def stored_values(recipe: Recipe) -> dict[str, Any]:
    """Every setting that has a value, with paths made absolute so that the run resumes from any working folder.

    Secrets are replaced by references. To compare two recipes, apply `redaction.masked` to both.
    """
    values = {key: value for key, value in recipe if key not in OutputSettings.model_fields}
    values |= {
        key: value.model_dump(exclude_none=True)
        for key, value in values.items()
        if isinstance(value, Settings)
    }
    return without_secrets(storable(with_absolute_paths(values)))


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """What was given in Python becomes a note that it was."""
    values = with_functions(
        values, lambda code: FROM_PYTHON + name_of(code) if callable(code) else code
    )
    if isinstance(turns := values.get("max_turns"), dict):
        values["max_turns"] = {str(step): limit for step, limit in turns.items()}
    for key in NAMED_TABLES:
        if tables := tables_in(values, key):
            values[key] = {name: storable(without_rows(own)) for name, own in tables.items()}
    return {key: value for key, value in values.items() if value is not None}


def without_rows(values: Mapping[str, Any]) -> dict[str, Any]:
    given = [
        key
        for key in ("data", "eval_data")
        if values.get(key) is not None and not data_names(values[key])
    ]
    return {**values, **dict.fromkeys(given, FROM_PYTHON + "rows")}


def write_recipe(path: Path, values: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    atomic.write_text(path, recipe_text(values, {"folder": str(path.parent.resolve()), **facts}))


def recipe_text(values: Mapping[str, Any], facts: Mapping[str, Any]) -> str:
    versions = {package: version(package) for package in PACKAGES}
    if any(table.get("verify") is False for table in _with_stages(values)):
        facts = {**facts, TRUSTS_WORKERS: True}
    try:
        return tomli_w.dumps(
            {**without_secrets(values), FACTS: {"format": FORMAT, **facts, "versions": versions}}
        )
    except TypeError as error:
        raise UserError(
            f"Options and arguments are stored with the run, so they hold text, numbers, lists and tables only: "
            f"{error}. Keep anything else inside your function."
        ) from None
