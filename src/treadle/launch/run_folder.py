"""Chooses a run's folder and writes into it what the run is, so that it can be resumed."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.launch.recipe import Recipe, is_control
from treadle.launch.recipe_file import read_recipe, stored_values, write_recipe
from treadle.launch.recipe_paths import tables_in, with_absolute_paths
from treadle.runtime.folder import FACTS, RunFolder
from treadle.runtime.settings import user_path

DECIDE_BITS = ("deterministic", "learners", "threads", "staleness")
DECIDE_SCORES = (
    *("reward", "task", "reward_weights", "reward_options", "eval_data", "eval", "system", "max_tokens"),
    *("task_options", "command", "tasks", "max_turns", "roles"),
    *("env", "env_args", "wrappers", "max_episode_steps", "eval_env", "eval_env_args", "eval_episodes"),
)


def choose_folder(recipe: Recipe) -> RunFolder:
    """Nothing is written yet."""
    if recipe.out is None:
        if recipe.resume:
            raise UserError("resume needs to know the run. Pass --out DIR, or run: treadle resume DIR")
        stamp = time.strftime("%Y%m%d-%H%M%S")
        paths = (Path("runs", f"{stamp}-{n}" if n > 1 else stamp) for n in itertools.count(1))
        return RunFolder(next(path for path in paths if not path.exists()))
    folder = RunFolder(user_path(recipe.out))
    refuse_if_used(folder, recipe)
    home = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise UserError(f"Cannot write to {folder.path}: {home} is not a writable folder. Choose another --out.")
    return folder


def refuse_if_used(folder: RunFolder, recipe: Recipe) -> None:
    if folder.is_run() and not recipe.resume:
        raise UserError(f"{folder.path} already holds a run. Add --resume to continue it, or choose another --out.")
    if not folder.is_run() and not folder.is_empty():
        raise UserError(f"{folder.path} is in use, and not by a run. Choose a new or empty folder as --out.")


def refuse_changes(folder: RunFolder, recipe: Recipe, fixed: Iterable[str]) -> None:
    """Of a run that has a checkpoint."""
    if not folder.checkpoints.latest():
        return
    before, now, home = _as_stored(folder), stored_values(recipe), folder.path.resolve()
    if recipe.steps and recipe.steps < folder.steps_saved():
        raise UserError(f"{folder.path} has {folder.steps_saved()} steps already. steps counts them all: raise it.")
    compared = [("", before, now)]
    if (names := tables_in(before, "policies").keys()) != tables_in(now, "policies").keys():
        raise UserError(
            f"{folder.path} was started with these policies: {', '.join(names) or 'none'}. "
            "Put them back, or choose another --out."
        )
    compared += [(f"policies.{name}.", before["policies"][name], now["policies"][name]) for name in names]
    for (section, old, new), key in itertools.product(compared, fixed):
        if key == "model" and _is_gone(old.get(key)) and not Path(new.get(key, "")).is_relative_to(home):
            continue
        if (old.get(key) or None) != (new.get(key) or None):  # an older run may lack a key
            raise UserError(
                f"{folder.path} was started with {section}{key} = {old.get(key)!r}, which cannot become "
                f"{new.get(key)!r}. Put it back, or choose another --out."
            )


def _is_gone(model: str | None) -> bool:
    """A folder that is no longer in its place has to be named anew."""
    return model is not None and Path(model).is_absolute() and not Path(model).exists()


def _bits(values: Mapping[str, Any], key: str) -> Any:
    return values.get(key) or 1 if key in ("learners", "threads") else values.get(key)


def _as_stored(folder: RunFolder) -> dict[str, Any]:
    return with_absolute_paths(read_recipe(folder.recipe)) | {FACTS: folder.facts()}


def _point_out_changes(old: Mapping[str, Any], new: Mapping[str, Any], warn: Callable[[str], None]) -> None:
    """Mending a row or a reward and resuming is fair, so these are not refused."""
    if old[FACTS].get("data_sha256") != new[FACTS].get("data_sha256"):
        place = "" if is_control(new) else " It goes on from the same position in them."
        warn(f"The training rows have changed since this run last ran.{place}")
    if old.get("deterministic") and (changed := [key for key in DECIDE_BITS if _bits(old, key) != _bits(new, key)]):
        warn(f"You changed {' and '.join(changed)}, so the weights will differ from those of an uninterrupted run.")
    if _is_gone(old.get("model")) and old["model"] != new.get("model"):
        warn(f"{new.get('model')} takes the place of {old['model']}, which is gone. It must be the same model.")
    if old.get("algorithm") != new.get("algorithm"):
        warn(f"The run was trained with {old.get('algorithm')} so far, and goes on with {new.get('algorithm')}.")
    if changed := [key for key in DECIDE_SCORES if old.get(key) != new.get(key)]:
        warn(f"Scores from before this resume, keep_best's too, were made with another {' and '.join(changed)}.")


def store_recipe(
    folder: RunFolder, values: Mapping[str, Any], facts: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    old = _as_stored(folder) if folder.steps_saved() else None
    write_recipe(folder.recipe, values, facts)
    folder.metrics.path.touch()
    if old:
        _point_out_changes(old, _as_stored(folder), warn)
