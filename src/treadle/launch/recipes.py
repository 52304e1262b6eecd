"""Turns a recipe's file and the settings that override it into one recipe for each stage."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.config.files import StrPath, read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.recipe import Recipe
from treadle.config.tuning import SearchSettings
from treadle.domains.registry import domain_of_settings
from treadle.errors import UserError
from treadle.lm.presets import AUTO, algorithm_of
from treadle.runtime.settings import omit, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.load import collect_rows

# No stage can have these settings of its own.
WHOLE_RUN_SETTINGS = ("model", "out", "resume", "stages", "seeds", "parallel")


def load_recipes(path: StrPath | None, overrides: Mapping[str, Any]) -> dict[str, Recipe]:
    """Return each stage's recipe by name. A recipe without stages is one stage, named "".

    Overrides replace the shared settings and the last stage's. An earlier stage keeps what it
    sets itself.
    """
    written = {}
    if path:
        # A recipe that says how to tune it can also be trained as it is.
        written = omit(read_recipe(path, overrides.get("algorithm")), SearchSettings.model_fields)
    # For messages: the place that each key came from, unless that is the call itself.
    origin = dict.fromkeys(written.keys() - overrides.keys(), str(path))

    values = overlay(written, overrides)
    if values.get("stages"):
        return _load_stages(written, with_rows_as_lists(overrides), origin)
    values = _with_stored_algorithm(values, stage=None)
    domain_type = domain_of_settings([values])
    refuse_placeholders(values)
    return {"": domain_type.make_recipe(values, origin)}


def _load_stages(
    written: Mapping[str, Any], overrides: Mapping[str, Any], origin: dict[str, str]
) -> dict[str, Recipe]:
    shared = overlay(written, overrides)
    tables = _stage_tables(shared)
    domain_type = domain_of_settings([shared, *tables.values()])
    last_name = list(tables)[-1]

    recipes = {}
    for name, table in tables.items():
        # Stages that came with the overrides are not overridden again.
        is_overridden = name == last_name and "stages" not in overrides
        stage_overrides = overrides if is_overridden else {}
        skipped = domain_type.shared_settings_to_skip({**shared, **table, **stage_overrides})

        values = overlay(omit(shared, skipped), with_rows_as_lists(table))
        values = overlay(values, stage_overrides)
        values["stages"] = []
        values = _with_stored_algorithm(values, stage=name)
        refuse_placeholders(values)
        stage_origin = origin | dict.fromkeys(table, f"The stage {name}")
        recipes[name] = domain_type.make_recipe(values, stage_origin)

    domain_type.check_stage_settings(shared.keys(), list(recipes.values()))
    return recipes


def _with_stored_algorithm(values: dict[str, Any], stage: str | None) -> dict[str, Any]:
    """Let a language run that is resumed go on with its own algorithm, unless one is named."""
    out = values.get("out")
    if "algorithm" in values or not (values.get("resume") and isinstance(out, str | os.PathLike)):
        return values
    folder = RunFolder(user_path(out))
    stored: Mapping[str, Any] = {}
    if stage is None and folder.is_run():
        stored = read_recipe(folder.recipe)
    elif stage is not None and folder.plan.exists():
        tables = tables_in(read_recipe(folder.plan), "stages").values()
        stored = next((table for table in tables if table.get("name") == stage), {})
    # Of the algorithms that can be a default, only these two are a language model's.
    if stored.get("algorithm") not in ("grpo", AUTO) or algorithm_of(values) != AUTO:
        return values
    return values | {"algorithm": stored["algorithm"]}


def _stage_tables(shared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each stage's own settings, by its name or else by its number."""
    stages = tables_in(shared, "stages")
    if not stages:
        raise UserError("stages must be a list of tables, each written as [[stages]].")
    tables: dict[str, dict[str, Any]] = {}
    for number, stage in enumerate(stages.values(), start=1):
        name = str(stage.get("name", number))
        if name in tables or not re.fullmatch(r"\w[\w-]{0,60}", name):
            raise UserError(
                f"A stage cannot be called '{name}'. "
                "Give each its own name, of letters, digits and dashes."
            )
        for key in WHOLE_RUN_SETTINGS:
            if key in stage:
                raise UserError(
                    f"The stage {name} sets {key}, which belongs at the top of the recipe. Move it."
                )
        tables[name] = omit(stage, ["name"])
    return tables


def with_rows_as_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn an iterator of rows into a list, since stages read their rows more than once."""
    values = dict(values)
    for key in ("data", "eval_data"):
        if isinstance(values.get(key), Iterator):
            values[key] = collect_rows(values[key], key)
    return values
