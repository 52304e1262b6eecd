"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    _flush(draft)
    draft.replace(path)


@contextmanager
def new_folders(parent: Path, name: str = "") -> Iterator[Path]:
    """Yield an empty draft. If the block succeeds, each folder in it replaces its namesake in `parent`.

    Writers that may share a parent give their drafts different names.
    """
    draft = parent / f".{name}draft"
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed process
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            _flush(path)
        for folder in list(draft.iterdir()):
            target = parent / folder.name
            if target.exists():
                target.rename(draft / f"{folder.name}.old")
            folder.rename(target)
        _flush(parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Rename first, so that a kill half-way leaves nothing that looks whole."""
    doomed = folder.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
