"""Takes the user's code and local models to nodes that do not share the driver's disk."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import ray

from treadle.errors import UserError
from treadle.runtime.storage import atomic

# A file is stored in parts of this size, so that a large one is never in memory as a whole.
PART_BYTES = 32 * 2**20


class ArchivedFile(NamedTuple):
    """One file in Ray's object store."""

    mode: int  # its permissions
    parts: list[Any]  # Ray's references to its bytes, in order


@dataclass(frozen=True)
class Archive:
    """Files of one folder, in Ray's object store, from where any node can unpack them."""

    name: str
    files: dict[Path, ArchivedFile]  # by relative path

    @classmethod
    def pack(cls, folder: Path, files: Iterable[Path]) -> "Archive":
        """Put those files of the folder into the object store."""
        archived = {path.relative_to(folder): _store_file(path) for path in files}
        return cls(uuid.uuid4().hex, archived)

    def unpack(self, node_folder: Path, timeout: float) -> Path:
        """Return this node's copy of the folder. The first process that asks for it writes it."""
        folder = node_folder / self.name
        with filelock.FileLock(f"{folder}.lock", timeout):
            if not folder.exists():
                with atomic.new_folder(folder, f"{self.name}.draft") as draft:
                    for relative_path, archived in self.files.items():
                        _write_file(archived, draft / relative_path, timeout)
        return folder


def _store_file(path: Path) -> ArchivedFile:
    with path.open("rb") as file:
        read_part = partial(file.read, PART_BYTES)
        parts = [ray.put(part) for part in iter(read_part, b"")]
    return ArchivedFile(path.stat().st_mode, parts)


def _write_file(archived: ArchivedFile, path: Path, timeout: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for part in archived.parts:
            file.write(ray.get(part, timeout=timeout))
    path.chmod(archived.mode)


def python_files(folder: Path, *, depth: int = 0) -> Iterator[Path]:
    """Yield the files that a script in the folder could import.

    Those are the modules beside it or one folder down, and whole packages.
    """
    for path in folder.iterdir():
        if path.suffix == ".py" and path.is_file():
            yield path
        elif _is_importable_folder(path, depth):
            yield from python_files(path, depth=depth + 1)


def _is_importable_folder(path: Path, depth: int) -> bool:
    if not path.is_dir() or not path.name.isidentifier():
        return False
    return depth == 0 or (path / "__init__.py").exists()


def matching_files(folders: Iterable[Path], patterns: Iterable[str]) -> dict[Path, set[Path]]:
    """Return each folder's files that match a pattern. Every pattern has to match somewhere."""
    files_by_folder: dict[Path, set[Path]] = {folder: set() for folder in folders}
    for pattern in patterns:
        has_matched = False
        for folder, files in files_by_folder.items():
            for path in _files_inside(folder, pattern):
                files.add(path)
                has_matched = True
        if not has_matched:
            raise UserError(
                f"cluster.files: no file in the task's folder matches '{pattern}'. "
                "Mend the pattern."
            )
    return files_by_folder


def _files_inside(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match. A pattern that leads out of the folder matches none."""
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        return []
    return [path for path in folder.glob(pattern) if path.is_file()]
