"""Files and folders that appear whole or not at all."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)


@contextmanager
def new_folder(
    path: Path, draft_name: str = ".draft", last: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds.

    `last` may add files to it that keep their own permissions.
    """
    draft = path.with_name(draft_name)
    recover_folder(path, draft_name)
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed process
    (new := draft / "new").mkdir(parents=True)
    try:
        yield new
        for written in (*new.rglob("*"), new):
            written.chmod(
                written.stat().st_mode | new.stat().st_mode & 0o044
            )  # safetensors ignores the umask
            flush(written)
        if last:
            last(new)
        if path.exists():
            path.rename(draft / f"old-{path.name}")
        new.rename(path)
        flush(path.parent)
    finally:
        recover_folder(path, draft_name)
        shutil.rmtree(draft, ignore_errors=True)


def recover_folder(path: Path, draft_name: str = ".draft") -> None:
    """Put a folder back if `new_folder` was stopped between taking it away and putting the new one in its place."""
    old = path.with_name(draft_name) / f"old-{path.name}"
    if old.exists() and not path.exists():
        old.rename(path)


def unused_path(path: Path) -> Path:
    """Return `path`, with a number after it if something is there already."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(
        candidate for candidate in itertools.chain([path], numbered) if not candidate.exists()
    )


def remove_folder(folder: Path) -> None:
    """Rename first, so that a kill half-way leaves nothing that looks whole."""
    doomed = folder.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
