"""Finds runs, and reads their small files without trusting them."""

import json
import os
import re
import time
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.runtime.folder import FACTS, PULSE_SECONDS, RunFolder, refuse_newer_format
from treadle.runtime.redaction import masked, redact

DEEPEST = 4  # folders below the one that was named
TAIL_BYTES = 2**16
SILENT_SECONDS, SILENT_STEPS = 300, 5  # both, before a run that says it is running is doubted
MISSED_PULSES = 5 * PULSE_SECONDS  # seconds
PLACE = f"{FACTS}.folder"  # where the run was written, which differs for every run
CLIP_TYPES = {".gif": "image/gif", ".mp4": "video/mp4"}


class Unreadable(Exception):
    """Why a run, or a part of it, cannot be shown."""


# What files of the wrong shape can raise.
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
    return (
        str(error)
        if isinstance(error, Unreadable)
        else f"This run is damaged: {type(error).__name__}: {error}."
    )


def find_runs(root: Path) -> dict[str, "StoredRun"]:
    """By their paths below the root, or beginning with its name if it is a run itself."""
    root = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps its own name)
    base = root.parent if _is_shown(RunFolder(root)) or RunFolder(root).plan.exists() else root
    names = (
        (path.relative_to(base).as_posix(), path)
        for path in _run_paths(root, DEEPEST, is_named=True)
    )
    return {
        name: StoredRun(name, RunFolder(path.resolve()))
        for name, path in names
        if name.isprintable()
    }


def _is_shown(folder: RunFolder) -> bool:
    """A run that has lost its recipe, or is of a newer format, is listed with the reason."""
    return folder.metrics.path.exists() and (
        folder.recipe.exists() or folder.episodes.path.exists()
    )


def _run_paths(path: Path, depth: int, *, is_named: bool = False) -> Iterator[Path]:
    """A link is followed only to a run."""
    try:
        if is_run := _is_shown(folder := RunFolder(path)):
            yield path
        if depth and (is_named or not path.is_symlink()):
            for child in [folder.plan.parent] if is_run else sorted(path.iterdir()):
                if child.is_dir() and not child.name.startswith("."):
                    yield from _run_paths(child, depth - 1)
    except OSError:
        return  # somebody else's folder, or one that has just been removed


def parsed(text: str | bytes) -> Any:
    """Python writes NaN into JSON, and browsers refuse it."""
    return json.loads(text, parse_constant=lambda _: None)


def json_objects(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    """Those lines that are."""
    for line in lines:
        try:
            if isinstance(value := parsed(line), dict):
                yield value
        except (ValueError, RecursionError):
            continue


@dataclass(frozen=True)
class StoredRun:
    name: str
    folder: RunFolder

    def within(self, path: Path) -> Path:
        """Every file is opened through this, since a folder from somebody else can hold links."""
        if not self._holds(path) or (path.exists() and not path.is_file()):
            raise Unreadable(f"{path.name} is not a file within the run folder, so it is not read.")
        return path

    def _holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(
            self.folder.path
        )  # `resolve` raises on a loop of links

    def lines(self, path: Path) -> list[dict[str, Any]]:
        return (
            list(json_objects(self.within(path).read_bytes().split(b"\n"))) if path.exists() else []
        )

    def recipe(self) -> dict[str, Any]:
        try:
            values = tomllib.loads(self.within(self.folder.recipe).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise Unreadable(
                f"recipe.toml is damaged or missing: {getattr(error, 'strerror', error)}."
            ) from None
        try:
            refuse_newer_format(values.get(FACTS, {}), Path(self.name))
        except UserError as error:
            raise Unreadable(str(error)) from None
        return redact(
            masked(values)
        )  # this also notes an older run's secrets, so that its logs are shown without them

    def settings(self) -> dict[str, str]:
        """Flat, and as text. An earlier stage's model is named from the run's own folder, so that seeds are alike."""
        home = (
            self.folder.path.parent.parent
            if self.folder.path.parent.name == "stages"
            else self.folder.path
        )
        return {
            key: value.removeprefix(f"{home}{os.sep}")
            for key, value in _flat(self.recipe())
            if key != PLACE
        }

    def summary(self) -> dict[str, Any]:
        """It reads little, since it is asked for of every run, again and again."""
        settings, folder = self.settings(), self.folder
        status, recent = next(iter(self.lines(folder.status)), {}), self._last_lines()
        age = time.time() - max(
            own.stat().st_mtime for own in (folder.metrics.path, folder.status) if own.exists()
        )
        slowest = max(
            (_number(line, "step_seconds") or 0) + (_number(line, "eval_seconds") or 0)
            for line in recent
        )
        state = str(status.get("state", "unknown"))
        has_no_pulse = (
            folder.lock.exists()
            and min(age, time.time() - folder.lock.stat().st_mtime) > MISSED_PULSES
        )
        is_silent = has_no_pulse or age > max(SILENT_SECONDS, SILENT_STEPS * slowest)
        log = folder.episodes.path.with_suffix(".db-wal")
        watched = (
            folder.metrics.path,
            folder.warnings.path,
            folder.status,
            log,
            folder.clips,
            folder.path,
        )
        changed = [own.stat().st_mtime_ns for own in watched if own.exists()]
        world = settings.get(
            "env", "logs" if "updates_per_step" in settings else None
        )  # of a control run
        return {
            "kind": "control" if world else "language",
            "subject": world or settings.get("model", "several policies"),
            "algorithm": settings.get("algorithm", ""),
            "state": "silent" if state == "running" and is_silent else state,
            "why": redact(str(status.get("why", ""))),
            "step": _number(recent[-1], "step") or 0,
            "steps": _number(status, "steps"),
            "reward": _number(recent[-1], "reward"),
            "age": age,
            "stamp": str([is_silent and state == "running", *changed]),  # changes when the run does
        }

    def _last_lines(self) -> list[dict[str, Any]]:
        with self.within(self.folder.metrics.path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return list(json_objects(file.read().split(b"\n")[-SILENT_STEPS - 1 : -1])) or [{}]

    def warnings(self) -> list[dict[str, Any]]:
        """Each once, the latest first."""
        found: dict[str, dict[str, Any]] = {}
        for line in self.lines(self.folder.warnings.path):
            before = found.pop(message := redact(str(line.get("message"))), {"times": 0})
            found[message] = {
                "message": message,
                "step": _number(line, "step"),
                "times": before["times"] + 1,
            }
        return list(reversed(found.values()))

    def clips(self) -> list[dict[str, Any]]:
        """Those of the evaluations in order, then any that `treadle eval --video` left."""
        paths = [*self.folder.clips.glob("*"), *self.folder.path.glob("*")]
        clips = [
            {
                "name": path.relative_to(self.folder.path).as_posix(),
                "step": int(step[1]) if step else None,
            }
            for path in sorted(paths)
            if path.suffix in CLIP_TYPES and self._holds(path)
            for step in [re.fullmatch(r"step-([0-9]+)", path.stem)]
        ]
        return sorted(clips, key=lambda clip: (clip["step"] is None, clip["step"] or 0))


def _number(line: Mapping[str, Any], key: str) -> float | None:
    return value if isinstance(value := line.get(key), int | float) and abs(value) < 1e300 else None


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield (
                prefix + key,
                value
                if isinstance(value, str)
                else json.dumps(value, default=str, ensure_ascii=False),
            )
