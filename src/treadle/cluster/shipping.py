"""Takes folders to nodes that do not share the driver's disk."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import ray

from treadle.errors import UserError
from treadle.runtime import atomic

BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Archive:
    """Files of one folder, in Ray's object store."""

    name: str
    files: dict[Path, tuple[int, list[Any]]]  # by relative path: the mode and the blocks

    @classmethod
    def pack(cls, folder: Path, files: Iterable[Path]) -> "Archive":
        packed = {}
        for path in files:
            with path.open("rb") as file:
                blocks = [ray.put(block) for block in iter(partial(file.read, BLOCK_BYTES), b"")]
            packed[path.relative_to(folder)] = path.stat().st_mode, blocks
        return cls(uuid.uuid4().hex, packed)

    def unpack(self, node_folder: Path, timeout: float) -> Path:
        """Once for each node."""
        folder = node_folder / self.name
        with filelock.FileLock(f"{folder}.lock", timeout):
            if not folder.exists():
                with atomic.new_folder(folder, f"{self.name}.draft") as draft:
                    for name, (mode, blocks) in self.files.items():
                        (path := draft / name).parent.mkdir(parents=True, exist_ok=True)
                        with path.open("wb") as file:
                            file.writelines(ray.get(block, timeout=timeout) for block in blocks)
                        path.chmod(mode)
        return folder


def python_files(folder: Path, *, depth: int = 0) -> Iterator[Path]:
    """What a script in the folder could import: modules beside it or one folder down, and whole packages."""
    for path in folder.iterdir():
        if path.suffix == ".py" and path.is_file():
            yield path
        elif (
            path.is_dir()
            and path.name.isidentifier()
            and (not depth or (path / "__init__.py").exists())
        ):
            yield from python_files(path, depth=depth + 1)


def matching_files(folders: Iterable[Path], patterns: Iterable[str]) -> dict[Path, set[Path]]:
    found: dict[Path, set[Path]] = {folder: set() for folder in folders}
    for pattern in patterns:
        is_inside = not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        matches = [
            (f, path)
            for f in found
            for path in (f.glob(pattern) if is_inside else ())
            if path.is_file()
        ]
        if not matches:
            raise UserError(
                f"cluster.files: no file in the task's folder matches '{pattern}'. Mend the pattern."
            )
        for folder, path in matches:
            found[folder].add(path)
    return found
