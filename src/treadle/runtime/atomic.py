"""Files and folders that appear whole or not at all."""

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
def new_folder(path: Path, draft_name: str = ".draft", last: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds.

    `last` may add files to it that keep their own permissions.
    """
    draft = path.with_name(draft_name)
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed process
    (new := draft / "new").mkdir(parents=True)
    try:
        yield new
        for written in (*new.rglob("*"), new):
            written.chmod(written.stat().st_mode | new.stat().st_mode & 0o044)  # safetensors ignores the umask
            flush(written)
        if last:
            last(new)
        if path.exists():
            path.rename(draft / "old")
        new.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Rename first, so that a kill half-way leaves nothing that looks whole."""
    doomed = folder.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
