"""Decides whether a run folder can go on under a recipe, and says why not."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.config.files import stored_values
from treadle.config.paths import tables_in
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.provenance.changes import is_missing_folder, read_stored_recipe
from treadle.runtime.security.redaction import masked
from treadle.runtime.storage.folder import RunFolder

# For these settings, 0 means something else than no value.
ZERO_IS_NOT_EMPTY = ("cost_limit",)


def is_complete_without_checkpoints(folder: RunFolder, total_steps: int) -> bool:
    """Say whether a run has nothing left to do, although it has no checkpoint to go on from.

    A job that a scheduler starts again may find its run so.
    """
    if not folder.is_run() or folder.checkpoints.latest() or not folder.model.exists():
        return False
    return folder.state() == "finished" and _steps_logged(folder) >= total_steps


def refuse_to_start_again(folder: RunFolder) -> None:
    """Refuse a resume that would start from nothing and overwrite results.

    Only a run that was killed before its first checkpoint may start again.
    """
    if not folder.is_run() or folder.checkpoints.latest():
        return
    damaged = folder.checkpoints.damaged()
    has_ended = folder.state() == "finished" and _steps_logged(folder) > 0
    has_results = folder.model.exists() or folder.adapter.exists()
    if not (damaged or has_ended or has_results):
        return

    problems = "".join(
        f" {checkpoint.name} is damaged: {damage}." for checkpoint, damage in damaged.items()
    )
    command = f"treadle train {shlex.quote(str(folder.recipe))}"
    if folder.model.exists():
        run = shlex.quote(str(folder.path))
        remedy = f"train its model further in a new run: {command} --model {run} --out NEW"
    else:
        remedy = f"start anew: {command} --out NEW"
    raise UserError(
        f"{folder.path} has no whole checkpoint to go on from, "
        f"and starting again would overwrite its results.{problems} "
        f"Put a checkpoint back, or {remedy}"
    )


def refuse_changes(folder: RunFolder, recipe: Recipe, fixed: Iterable[str]) -> None:
    """Refuse fewer steps, other policies or other `fixed` settings for a run with a checkpoint."""
    if not folder.checkpoints.latest():
        return
    old = read_stored_recipe(folder).settings
    new = masked(stored_values(recipe))
    if recipe.steps and recipe.steps < folder.steps_saved():
        raise UserError(
            f"{folder.path} has {folder.steps_saved()} steps already. "
            "steps counts them all: raise it."
        )

    old_policies = tables_in(old, "policies")
    new_policies = tables_in(new, "policies")
    if old_policies.keys() != new_policies.keys():
        names = ", ".join(old_policies) or "none"
        raise UserError(
            f"{folder.path} was started with these policies: {names}. "
            "Put them back, or start a new run with treadle train and another --out."
        )

    keys = tuple(fixed)
    _refuse_other_values(folder, old, new, keys, prefix="")
    for name, old_policy in old_policies.items():
        new_policy = new_policies[name]
        _refuse_other_values(folder, old_policy, new_policy, keys, prefix=f"policies.{name}.")


def _refuse_other_values(
    folder: RunFolder,
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    keys: Collection[str],
    prefix: str,
) -> None:
    for key in keys:
        if key == "model" and _has_model_moved(folder, old, new):
            continue
        old_value = old.get(key)
        new_value = new.get(key)
        # An older run may lack a key, so all empty values count as the same.
        are_both_empty = not old_value and not new_value and key not in ZERO_IS_NOT_EMPTY
        if old_value != new_value and not are_both_empty:
            raise UserError(
                f"{folder.path} was started with {prefix}{key} = {old_value!r}, "
                f"which cannot become {new_value!r}. "
                "Put it back, or start a new run with treadle train and another --out."
            )


def _has_model_moved(folder: RunFolder, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Say whether the model's folder is gone and is named anew. The run's own result is not it."""
    if not is_missing_folder(old.get("model")):
        return False
    return not Path(new.get("model", "")).is_relative_to(folder.path.resolve())


def _steps_logged(folder: RunFolder) -> int:
    return max((line["step"] for line in folder.metrics.read()), default=0)
