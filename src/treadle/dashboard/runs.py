"""Finds runs, and reads their small files without trusting them."""

import json
import os
import time
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.runtime.security.redaction import masked, redact
from treadle.runtime.storage.folder import (
    HEARTBEAT_SECONDS,
    METADATA,
    RunFolder,
    refuse_newer_format,
)

# Runs are looked for this many folders below the one that was named.
MAX_DEPTH = 4
TAIL_BYTES = 2**16
# A run that says it is running is doubted once it has written nothing for both of these.
SILENT_SECONDS = 300
SILENT_STEPS = 5
# It is doubted sooner if it has stopped touching its lock.
MISSED_PULSE_SECONDS = 5 * HEARTBEAT_SECONDS
# This setting says where a run was written, so it differs for every run.
FOLDER_SETTING = f"{METADATA}.folder"


class Unreadable(Exception):
    """A run, or a part of it, cannot be shown. The message says why."""


# Reading a file of the wrong shape can raise any of these.
DAMAGE = (
    Unreadable,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)


def explained(error: Exception) -> str:
    """Return the message to show for one of the errors in `DAMAGE`."""
    if isinstance(error, Unreadable):
        return str(error)
    return f"This run is damaged: {type(error).__name__}: {error}."


def parse_json(text: str | bytes) -> Any:
    """Parse JSON with None for NaN and infinity, which Python writes and browsers refuse."""
    return json.loads(text, parse_constant=lambda _: None)


def json_objects(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects, and skip all others."""
    for line in lines:
        try:
            value = parse_json(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


@dataclass(frozen=True)
class StoredRun:
    """A run folder that may be damaged, still being written, or from somebody else."""

    name: str
    folder: RunFolder

    def checked_path(self, path: Path) -> Path:
        """Return the path, unless it leads out of the run folder or to something not a file.

        Every file is opened through this, since a folder from somebody else can hold links.
        """
        if not self.contains(path) or (path.exists() and not path.is_file()):
            raise Unreadable(f"{path.name} is not a file within the run folder, so it is not read.")
        return path

    def json_lines(self, path: Path) -> list[dict[str, Any]]:
        """Return the objects in one of the run's JSON Lines files, if it exists."""
        if not path.exists():
            return []
        lines = self.checked_path(path).read_bytes().split(b"\n")
        return list(json_objects(lines))

    def json_object(self, path: Path) -> dict[str, Any]:
        """Return the object in one of the run's JSON files, or nothing if it cannot be read."""
        try:
            return dict(parse_json(self.checked_path(path).read_bytes()))
        except DAMAGE:
            return {}

    def recipe(self) -> dict[str, Any]:
        """Return the stored recipe with its secrets masked, or refuse a newer format."""
        try:
            values = tomllib.loads(self.checked_path(self.folder.recipe).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise Unreadable(f"recipe.toml is damaged or missing: {reason}.") from None
        try:
            refuse_newer_format(values.get(METADATA, {}), Path(self.name))
        except UserError as error:
            raise Unreadable(str(error)) from None
        # Masking also remembers an older run's secrets, so that its logs are shown without them.
        return redact(masked(values))

    def settings(self) -> dict[str, str]:
        """Return the recipe as text by dotted key.

        An earlier stage's model is named relative to the run, so that seeds have equal settings.
        """
        run_path = self.folder.path
        if run_path.parent.name == "stages":
            run_path = run_path.parent.parent
        settings = {}
        for key, text in _flatten(self.recipe()):
            if key != FOLDER_SETTING:
                settings[key] = text.removeprefix(f"{run_path}{os.sep}")
        return settings

    def summary(self) -> dict[str, Any]:
        """Return what the run is and how it stands. It reads little, since all are polled."""
        settings = self.settings()
        status = next(iter(self.json_lines(self.folder.status)), {})
        last_steps = self._last_steps()
        age = time.time() - max(_modified_ns(self.folder.metrics.path, self.folder.status)) / 1e9

        state = str(status.get("state", "unknown"))
        is_silent = state == "running" and self._is_silent(age, last_steps)
        if is_silent:
            state = "silent"
        environment = _environment(settings)
        if environment:
            kind = "control"
            subject = environment
        else:
            kind = "language"
            subject = settings.get("model", "several policies")

        return {
            "kind": kind,
            "subject": subject,
            "algorithm": settings.get("algorithm", ""),
            "state": state,
            "why": redact(str(status.get("why", ""))),
            "step": number_in(last_steps[-1], "step") or 0,
            "steps": number_in(status, "steps"),
            "may_stop_sooner": status.get("may_stop_sooner") is True,
            "saved_step": number_in(status, "saved_step"),
            "age": age,
            # The page asks for news when this changes.
            "stamp": str([is_silent, *self._change_times()]),
        }

    def contains(self, path: Path) -> bool:
        """Say whether a path lies within the run folder, once its links are followed."""
        # `Path.resolve` would raise on a loop of links.
        return Path(os.path.realpath(path)).is_relative_to(self.folder.path)

    def _last_steps(self) -> list[dict[str, Any]]:
        """Return the last few whole lines of metrics, or one empty line if there are none."""
        with self.checked_path(self.folder.metrics.path).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - TAIL_BYTES))
            whole_lines = file.read().split(b"\n")[:-1]
        steps = list(json_objects(whole_lines[-SILENT_STEPS:]))
        if not steps:
            return [{}]
        return steps

    def _is_silent(self, age: float, last_steps: list[dict[str, Any]]) -> bool:
        """Return True if the run has probably been killed. It last wrote `age` seconds ago."""
        if self.folder.lock.exists():
            pulse_age = time.time() - self.folder.lock.stat().st_mtime
            if min(age, pulse_age) > MISSED_PULSE_SECONDS:
                return True
        slowest = max(_total_seconds(step) for step in last_steps)
        return age > max(SILENT_SECONDS, SILENT_STEPS * slowest)

    def _change_times(self) -> list[int]:
        folder = self.folder
        database_log = folder.episodes.path.with_suffix(".db-wal")
        return _modified_ns(
            folder.metrics.path,
            folder.warnings.path,
            folder.status,
            database_log,
            folder.clips,
            folder.later_evaluations.path,
            folder.path,
        )


def find_runs(root: Path) -> dict[str, StoredRun]:
    """Return the runs by their paths below the root, which begin with its name if it is a run."""
    # A link keeps its own name, which `Path.resolve` would replace.
    root = Path(os.path.abspath(root))  # noqa: PTH100
    base = root
    if _looks_like_run(RunFolder(root)) or _has_stages(RunFolder(root)):
        base = root.parent

    runs = {}
    for path in _run_paths(root, MAX_DEPTH, is_root=True):
        name = path.relative_to(base).as_posix()
        if name.isprintable():
            runs[name] = StoredRun(name, RunFolder(path.resolve()))
    return runs


def _looks_like_run(folder: RunFolder) -> bool:
    """Accept also a run with no recipe or a newer format, so that it is listed with the reason."""
    if not folder.metrics.path.exists():
        return False
    return folder.recipe.exists() or folder.episodes.path.exists()


def _has_stages(folder: RunFolder) -> bool:
    """Tell a run in stages from a folder of runs, one of which happens to be called "stages"."""
    return folder.plan.exists() and not _looks_like_run(RunFolder(folder.plan.parent))


def _run_paths(path: Path, depth: int, *, is_root: bool = False) -> Iterator[Path]:
    """Yield the runs at and below a path. A link is followed only if it leads straight to a run."""
    folder = RunFolder(path)
    try:
        is_run = _looks_like_run(folder)
        if is_run:
            yield path
        if depth == 0 or (path.is_symlink() and not is_root):
            return
        if is_run:
            # The only runs within a run are its earlier stages.
            children = [folder.plan.parent]
        else:
            children = sorted(path.iterdir())
        for child in children:
            if child.is_dir() and not child.name.startswith("."):
                yield from _run_paths(child, depth - 1)
    except OSError:
        # This is somebody else's folder, or one that has just been removed.
        return


def _environment(settings: Mapping[str, str]) -> str | None:
    """Return what a control run learns from, or None for a language model's run."""
    if "env" in settings:
        return settings["env"]
    if "updates_per_step" in settings:
        return "logs"
    return None


def _modified_ns(*paths: Path) -> list[int]:
    """Return when each path that exists was last changed, in nanoseconds of Unix time."""
    return [path.stat().st_mtime_ns for path in paths if path.exists()]


def _total_seconds(step: Mapping[str, Any]) -> float:
    training = number_in(step, "step_seconds") or 0
    evaluating = number_in(step, "eval_seconds") or 0
    validating = number_in(step, "validation_seconds") or 0
    return training + evaluating + validating


def number_in(line: Mapping[str, Any], key: str) -> float | None:
    """Return the value of a key, if it is a number that is safe to compute with."""
    value = line.get(key)
    if isinstance(value, int | float) and abs(value) < 1e300:
        return value
    return None


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value in nested tables."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, json.dumps(value, default=str, ensure_ascii=False)
