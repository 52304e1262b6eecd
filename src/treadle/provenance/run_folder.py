"""Chooses a run's folder and writes into it what the run is, so that it can be resumed."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.config.files import read_recipe, write_recipe
from treadle.config.paths import with_paths
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.provenance.changes import (
    StoredRecipe,
    other_changes,
    read_stored_recipe,
    scoring_changes,
)
from treadle.provenance.fingerprints import code_fingerprints
from treadle.provenance.named_files import data_files_of_code, file_digest
from treadle.runtime.security.redaction import holds_secrets, masked
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import INPUTS, ROWS_CHANGED_AT, RunFolder


def choose_folder(recipe: Recipe) -> RunFolder:
    """Return the folder that `out` names, or a new one in `runs/`. Nothing is written yet."""
    if recipe.out is None:
        if recipe.resume:
            raise UserError(
                "resume needs to know the run. Pass --out DIR, or run: treadle resume DIR"
            )
        named_by_time = Path("runs", time.strftime("%Y%m%d-%H%M%S"))
        return RunFolder(atomic.unused_path(named_by_time))

    folder = RunFolder(user_path(recipe.out))
    refuse_if_used(folder, recipe)
    nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(
            f"Cannot write to {folder.path}: {nearest} is not a writable folder. "
            "Choose another --out."
        )
    return folder


def refuse_if_used(folder: RunFolder, recipe: Recipe) -> None:
    """Refuse a folder that holds anything but a run which the recipe is to resume."""
    if folder.is_run():
        if not recipe.resume:
            raise UserError(
                f"{folder.path} already holds a run. "
                "Add --resume to continue it, or choose another --out."
            )
    elif not folder.is_empty():
        raise UserError(
            f"{folder.path} is in use, and not by a run. Choose a new or empty folder as --out."
        )


def store_recipe(
    folder: RunFolder,
    recipe: Recipe,
    values: Mapping[str, Any],
    metadata: Mapping[str, Any],
    warn: Callable[[str], None],
) -> None:
    """Write `values` as the run's recipe, and record what a resume has changed.

    `metadata` is what the domain knows about the run. Fingerprints of the code are added to it.
    """
    stored_metadata = dict(metadata)
    stored_metadata[INPUTS] = _all_fingerprints(recipe, metadata)
    if folder.was_begun_in_release_1_0:
        stored_metadata["begun_in"] = "1.0"

    if folder.steps_saved():
        rows_changed_at = _rows_changed_at(folder, metadata)
        if rows_changed_at is not None:
            stored_metadata[ROWS_CHANGED_AT] = rows_changed_at
        # Changes are logged before the recipe is replaced, so that no kill can hide them.
        new = StoredRecipe(_comparable_settings(folder, values), stored_metadata)
        _record_changes(folder, new, warn)
        if holds_secrets(read_recipe(folder.recipe)):
            folder.redact_logs()

    write_recipe(folder.recipe, values, stored_metadata)
    # With this file the folder counts as a run.
    folder.metrics.path.touch()


def _all_fingerprints(recipe: Recipe, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprints of the code, of its data files, and those that the domain made."""
    settings = dict(recipe)
    data_files = data_files_of_code(settings)
    sections = {
        "code": code_fingerprints(settings),
        "files": {name: file_digest(file.path) for name, file in data_files.items()},
        **metadata.get(INPUTS, {}),
    }
    return {section: fingerprints for section, fingerprints in sections.items() if fingerprints}


def _rows_changed_at(folder: RunFolder, new_metadata: Mapping[str, Any]) -> int | None:
    """Return the last step after which the training rows were other ones, if there is one."""
    old_metadata = folder.metadata()
    if old_metadata.get("data_sha256") != new_metadata.get("data_sha256"):
        return folder.steps_saved()
    return old_metadata.get(ROWS_CHANGED_AT)


def _comparable_settings(folder: RunFolder, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as `read_stored_recipe` would, once they are stored in the folder."""

    def absolute(name: str) -> Path:
        return (folder.path / user_path(name)).resolve()

    return masked(with_paths(values, absolute))


def _record_changes(folder: RunFolder, new: StoredRecipe, warn: Callable[[str], None]) -> None:
    old = read_stored_recipe(folder)
    for warning in other_changes(old, new):
        warn(warning)
    changes = scoring_changes(old, new)
    if not changes:
        return
    step = folder.steps_saved()
    folder.changes.append({"step": step, "changed": changes})
    warn(
        f"Changed since this run last ran: {'; '.join(changes)}. "
        f"Its scores up to step {step} were made otherwise, "
        "so they are not compared with later ones, and the best model is chosen anew."
    )
