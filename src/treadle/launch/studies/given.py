"""The settings that a study was given: how they reach its jobs, and how its folder keeps them."""

import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from treadle.config.files import FROM_PYTHON, StrPath, read_recipe, storable, without_rows
from treadle.config.layers import overlay
from treadle.config.paths import functions_in, tables_in, with_absolute_paths
from treadle.config.recipe import OutputSettings
from treadle.config.tuning import SearchSettings
from treadle.console.terminal import Terminal
from treadle.domains.control.finding import CONTROLLER as CONTROLLER_NAME
from treadle.errors import UserError
from treadle.launch.recipes import WHOLE_RUN_SETTINGS, with_rows_as_lists
from treadle.runtime.security.redaction import without_secrets
from treadle.runtime.settings import Settings, omit, pick, user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import SEEDS, StudyFolder
from treadle.tasks.functions import name_of
from treadle.tasks.pinning import pinned, sources_of
from treadle.tasks.settings import Function

# These belong to a study as a whole, so none of its runs gets them.
STUDY_SETTINGS = ("seeds", "parallel", *OutputSettings.model_fields, *SearchSettings.model_fields)


def given_settings(path: StrPath | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's file and the settings that override it as one table, with absolute paths.

    Defaults stay out of it, because some of them follow from what was not given.
    """
    written = {}
    if path:
        written = read_recipe(path, overrides.get("algorithm"))
    values = overlay(written, with_rows_as_lists(overrides))
    # Each run has one seed for all of its stages.
    stages = [omit(stage, ["seed"]) for stage in tables_in(values, "stages").values()]
    if stages and "stages" not in overrides:
        for_last_stage = omit(overrides, [*WHOLE_RUN_SETTINGS, "seed"])
        stages[-1] = overlay(stages[-1], for_last_stage)
    if stages:
        values["stages"] = stages
    return with_absolute_paths(omit(values, ["out"])) | pick(values, ["out"])


def with_numbers_read(values: Mapping[str, Any], checked: Settings) -> dict[str, Any]:
    """Return the values, with numbers in place of the text that flags give for them."""
    read = dict(values)
    for key, value in values.items():
        as_checked = getattr(checked, key, None)
        if isinstance(value, str) and isinstance(as_checked, int | float):
            read[key] = as_checked
    return read


def without_arguments(controller: Function) -> Function:
    """Return `FILE.py:NAME` for `FILE.py:NAME(kp=1)`. A class or a function stays as it is."""
    if not isinstance(controller, str):
        return controller
    match = CONTROLLER_NAME.fullmatch(controller)
    return match["function"] if match else controller


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as a recipe's file holds them, without secrets or objects from Python."""
    stored = storable(without_rows(omit(values, OutputSettings.model_fields)))
    if callable(stored.get("controller")):
        stored["controller"] = FROM_PYTHON + name_of(stored["controller"])
    if stored.get("stages"):
        stored["stages"] = [storable(without_rows(stage)) for stage in stored["stages"]]
    return without_secrets(stored)


def write_settings(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values as a recipe like one that a person would write."""
    atomic.write_text(path, tomli_w.dumps(as_stored(values)))


def choose_study_folder(output: OutputSettings, kind: str) -> StudyFolder:
    """Return the folder that `out` names, or a new one in `runs/`. Nothing is written yet."""
    if output.out is None:
        if output.resume:
            raise UserError("resume needs a folder. Pass --out DIR, or run: treadle resume DIR")
        return StudyFolder(atomic.unused_path(Path("runs", time.strftime("%Y%m%d-%H%M%S"))))

    folder = StudyFolder(user_path(output.out))
    if folder.exists() and folder.kind == kind:
        if not output.resume:
            what = "several seeds" if kind == SEEDS else "a search"
            raise UserError(
                f"{folder.path} already holds {what}. Add --resume to go on, "
                "or choose another --out."
            )
    elif holds_work(folder.path):
        raise UserError(f"{folder.path} is in use. Choose a new or empty folder as --out.")
    return folder


def holds_work(path: Path) -> bool:
    """Say whether a folder holds anything, be it only the earlier stages of a run."""
    run = RunFolder(path)
    return run.plan.exists() or not run.is_empty()


@contextmanager
def working_in(folder: StudyFolder, values: Mapping[str, Any]) -> Iterator[None]:
    """Keep other commands out of the folder, and hold all jobs to the user's code as it is now."""
    functions = functions_in(values)
    for stage in tables_in(values, "stages").values():
        functions += functions_in(stage)
    if "controller" in values:
        functions.append(without_arguments(values["controller"]))

    as_run = RunFolder(folder.path)
    with pinned(sources_of(functions)), as_run.claim():
        if not folder.exists():
            as_run.make_private()
        try:
            yield
        except KeyboardInterrupt:
            Terminal().say(f"Stopped. To go on: treadle resume {shlex.quote(str(folder.path))}")
            raise
