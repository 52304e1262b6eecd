"""Holds a run's models to the versions that it began with.

A worker or a learner that is restarted loads its model again, and a resumed run does so days later. By then the Hub's
main branch may have moved, or a folder may have been overwritten.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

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


@dataclass(frozen=True)
class ModelPins:
    """What is known of the models that a run has met, by their names."""

    revisions: dict[str, str] = field(default_factory=dict)  # the commit of each Hub id
    stamps: dict[str, list[tuple[str, int, int]]] = field(
        default_factory=dict
    )  # each folder's files, sizes and times


_pins = ContextVar[ModelPins | None]("the pins of the run on this thread", default=None)
_adopted: list[ModelPins] = []  # in a worker's or a learner's process, for all of its threads


def current_pins() -> ModelPins:
    """Return the run's pins. Outside a run nothing is pinned."""
    return _pins.get() or next(iter(_adopted), ModelPins())


def adopt_pins(pins: ModelPins) -> None:
    """Hold this process to the pins of the run that started it."""
    _adopted[:] = [pins]


@contextmanager
def pinning_models(revisions: Mapping[str, str]) -> Iterator[None]:
    """Pin each model as it is first met in this block, unless one of the `revisions` of an earlier start is for it."""
    token = _pins.set(ModelPins(dict(revisions)))
    try:
        yield
    finally:
        _pins.reset(token)


def revision_of(name: str, wanted: str | None = None) -> str | None:
    """Return the commit to load a Hub id from, or None for a folder. An adapter says which one is `wanted`."""
    if Path(name).is_dir():
        return None
    revisions = current_pins().revisions
    commit = revisions.get(name) or _commit(name, wanted)
    if commit is not None:
        revisions[name] = commit
    return commit


def _commit(name: str, revision: str | None) -> str | None:
    """Ask the Hub, or its cache when offline. Why a model cannot be had is for the attempt to load it to explain."""
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from transformers.utils import cached_file  # slow

    for file in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            return Path(
                cached_file(name, file, revision=revision)
            ).parent.name  # .../snapshots/COMMIT/FILE
    return revision


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern))


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(
        {path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}
    )


def refuse_changed_folder(name: str) -> None:
    """Refuse to load a folder whose weights have been written since the run first met it."""
    stamp = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in weight_files(Path(name))
    ]
    if stamp and current_pins().stamps.setdefault(name, stamp) != stamp:
        raise UserError(
            f"model: {name} has been overwritten since the run began. Put it back, and resume the run."
        )
