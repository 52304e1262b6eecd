"""Files and folders that appear whole or not at all, even if the process is killed.

Each is written under another name, flushed to the disk, and then renamed.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

READABLE_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write a file so that a reader finds either all of the old text or all of the new."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)


@contextmanager
def new_folder(
    path: Path, draft_name: str = ".draft", before_rename: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds.

    The work is done in a folder called `draft_name`, beside `path`. `before_rename` may add files
    to the finished folder, and those keep their own permissions.
    """
    draft = path.with_name(draft_name)
    # A process that was killed may have left a draft.
    _discard_draft(path, draft_name)
    new = draft / "new"
    new.mkdir(parents=True)
    try:
        yield new
        _share_and_flush(new)
        if before_rename:
            before_rename(new)
        # A folder cannot be renamed over another, so the old one is moved away first.
        if path.exists():
            path.rename(_replaced_folder(path, draft_name))
        new.rename(path)
        flush(path.parent)
    finally:
        _discard_draft(path, draft_name)


def recover_folder(path: Path, draft_name: str = ".draft") -> None:
    """Put the old folder back if `new_folder` was stopped between its two renames."""
    old = _replaced_folder(path, draft_name)
    if old.exists() and not path.exists():
        old.rename(path)


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill leaves nothing that looks whole."""
    renamed = folder.with_name(".removing")
    shutil.rmtree(renamed, ignore_errors=True)
    folder.rename(renamed)
    shutil.rmtree(renamed)


def unused_path(path: Path) -> Path:
    """Return `path`, with a number after it if something is there already."""
    candidate = path
    number = 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def _replaced_folder(path: Path, draft_name: str) -> Path:
    """Return where the old folder lies while the new one is put in its place."""
    return path.with_name(draft_name) / f"old-{path.name}"


def _discard_draft(path: Path, draft_name: str) -> None:
    recover_folder(path, draft_name)
    shutil.rmtree(path.with_name(draft_name), ignore_errors=True)


def _share_and_flush(folder: Path) -> None:
    """Flush all that a folder holds, and let those who can read the folder read its files.

    safetensors ignores the umask, and writes files that only their owner can read.
    """
    read_bits = folder.stat().st_mode & READABLE_BY_OTHERS
    for path in (*folder.rglob("*"), folder):
        path.chmod(path.stat().st_mode | read_bits)
        flush(path)
