"""Holds a run's models to the versions that it began with.

A worker or a learner that is restarted loads its model again, and a resumed run does so days later.
By then the Hub's main branch may have moved, or a folder may have been overwritten.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from treadle.errors import UserError

WEIGHT_FILES = ("*.safetensors", "*model*.bin")
# The files beside a model's weights that decide what it reads and when it stops.
TOKENIZER_FILES = (
    "*config.json",
    "tokenizer*",
    "*template*",
    "vocab.*",
    "merges.txt",
    "*tokens*.json",
    "*.model",
)


class WeightFileStamp(NamedTuple):
    """What shows that a file has been written to."""

    name: str
    size: int  # bytes
    modified: int  # nanoseconds


@dataclass(frozen=True)
class ModelPins:
    """What is known of the models that a run has met, by their names."""

    revisions: dict[str, str] = field(default_factory=dict)  # the commit of each Hub id
    stamps: dict[str, list[WeightFileStamp]] = field(default_factory=dict)  # each folder's weights


_pins = ContextVar[ModelPins | None]("the pins of the run on this thread", default=None)
_adopted: list[ModelPins] = []  # in a worker's or a learner's process, for all of its threads


def current_pins() -> ModelPins:
    """Return the run's pins. Outside a run nothing is pinned."""
    pins = _pins.get()
    if pins is not None:
        return pins
    if _adopted:
        return _adopted[0]
    return ModelPins()


def adopt_pins(pins: ModelPins) -> None:
    """Hold this process to the pins of the run that started it."""
    _adopted[:] = [pins]


@contextmanager
def pinning_models(revisions: Mapping[str, str]) -> Iterator[None]:
    """Pin each model when this block first meets it. The `revisions` of an earlier start hold."""
    token = _pins.set(ModelPins(dict(revisions)))
    try:
        yield
    finally:
        _pins.reset(token)


def revision_of(name: str, wanted: str | None = None) -> str | None:
    """Return the commit to load a Hub id from, or None for a folder.

    An adapter says which revision of its base is `wanted`. A pin overrules that.
    """
    if Path(name).is_dir():
        return None
    revisions = current_pins().revisions
    if revisions.get(name):
        return revisions[name]
    commit = _commit(name, wanted)
    if commit is not None:
        revisions[name] = commit
    return commit


def _commit(name: str, revision: str | None) -> str | None:
    """Ask the Hub for a revision's commit, or ask its cache when offline.

    This never fails. If the model cannot be had, the attempt to load it explains why.
    """
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from transformers.utils import cached_file  # slow

    for file in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            # The path ends in snapshots/COMMIT/FILE.
            path = Path(cached_file(name, file, revision=revision))
            return path.parent.name
    return revision


def weight_files(folder: Path) -> list[Path]:
    """Return the files in a model's folder that hold its weights."""
    return _matching_files(folder, WEIGHT_FILES)


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the files in a model's folder that decide what it reads and when it stops."""
    return [path for path in _matching_files(folder, TOKENIZER_FILES) if path.is_file()]


def _matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths: set[Path] = set()
    for pattern in patterns:
        paths.update(folder.glob(pattern))
    return sorted(paths)


def refuse_changed_folder(name: str) -> None:
    """Refuse to load a folder whose weights have been written since the run first met it."""
    stamps = []
    for path in weight_files(Path(name)):
        status = path.stat()
        stamps.append(WeightFileStamp(path.name, status.st_size, status.st_mtime_ns))
    if not stamps:
        return
    first_stamps = current_pins().stamps.setdefault(name, stamps)
    if stamps != first_stamps:
        raise UserError(
            f"model: {name} has been overwritten since the run began. "
            "Put it back, and resume the run."
        )
