"""Chooses a run's folder and writes into it what the run is, so that it can be resumed."""

import itertools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.config.files import read_recipe, write_recipe
from treadle.config.paths import with_paths
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.provenance.fingerprints import code_fingerprints
from treadle.provenance.named_files import data_files_of_code, file_digest
from treadle.provenance.resuming import Stored, as_stored, other_changes, scoring_changes
from treadle.runtime.folder import FACTS, INPUTS, ROWS_CHANGED_AT, RunFolder
from treadle.runtime.redaction import holds_secrets, masked
from treadle.runtime.settings import user_path


def choose_folder(recipe: Recipe) -> RunFolder:
    """Nothing is written yet."""
    if recipe.out is None:
        if recipe.resume:
            raise UserError(
                "resume needs to know the run. Pass --out DIR, or run: treadle resume DIR"
            )
        stamp = time.strftime("%Y%m%d-%H%M%S")
        paths = (Path("runs", f"{stamp}-{n}" if n > 1 else stamp) for n in itertools.count(1))
        return RunFolder(next(path for path in paths if not path.exists()))
    folder = RunFolder(user_path(recipe.out))
    refuse_if_used(folder, recipe)
    home = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise UserError(
            f"Cannot write to {folder.path}: {home} is not a writable folder. Choose another --out."
        )
    return folder


def refuse_if_used(folder: RunFolder, recipe: Recipe) -> None:
    if folder.is_run() and not recipe.resume:
        raise UserError(
            f"{folder.path} already holds a run. Add --resume to continue it, or choose another --out."
        )
    if not folder.is_run() and not folder.is_empty():
        raise UserError(
            f"{folder.path} is in use, and not by a run. Choose a new or empty folder as --out."
        )


def store_recipe(
    folder: RunFolder,
    recipe: Recipe,
    values: Mapping[str, Any],
    facts: Mapping[str, Any],
    warn: Callable[[str], None],
) -> None:
    """Write `values` as the run's recipe, with fingerprints of its code, and record what a resume has changed."""
    given = dict(recipe)
    files = {name: file_digest(file.path) for name, file in data_files_of_code(given).items()}
    inputs = {"code": code_fingerprints(given), "files": files, **facts.get(INPUTS, {})}
    facts = {**facts, INPUTS: {section: table for section, table in inputs.items() if table}}
    if folder.was_begun_in_release_1_0:
        facts["begun_in"] = "1.0"
    if folder.steps_saved():
        has_other_rows = folder.facts().get("data_sha256") != facts.get("data_sha256")
        if has_other_rows or ROWS_CHANGED_AT in folder.facts():
            facts[ROWS_CHANGED_AT] = (
                folder.steps_saved() if has_other_rows else folder.facts()[ROWS_CHANGED_AT]
            )
        # The change is logged before the recipe is replaced, so that a kill in between cannot hide it.
        new = masked(with_paths(values, lambda name: (folder.path / user_path(name)).resolve()))
        _record_changes(folder, as_stored(folder), new | {FACTS: facts}, warn)
        if holds_secrets(read_recipe(folder.recipe)):
            folder.redact_logs()
    write_recipe(folder.recipe, values, facts)
    folder.metrics.path.touch()


def _record_changes(
    folder: RunFolder, old: Stored, new: Stored, warn: Callable[[str], None]
) -> None:
    for message in other_changes(old, new):
        warn(message)
    changed = scoring_changes(old, new)
    if changed:
        step = folder.steps_saved()
        folder.changes.append({"step": step, "changed": changed})
        warn(
            f"Changed since this run last ran: {'; '.join(changed)}. Its scores up to step {step} were made otherwise, "
            "so they are not compared with later ones, and the best model is chosen anew."
        )
