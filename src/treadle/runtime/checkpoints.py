"""Checkpoints are folders of safetensors and JSON. An old one goes only after a new one is complete.

`state.json` holds a checksum of every file, so that a checkpoint which was damaged later, as by an interrupted copy,
is passed over for the one before it.
"""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from treadle.runtime import atomic

STATE = "state.json"
CHECKSUMS = (
    "checksums"  # the key in the state that holds each file's CRC-32, by its path in the checkpoint
)
BLOCK_BYTES = 2**24

FileStamps = list[tuple[Path, int, int]]  # each file's path, size and time of change


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Checking reads all of a checkpoint, so a verdict stands for as long as the files look the same.
        self._verdicts: dict[Path, tuple[FileStamps, str | None]] = {}

    def all(self) -> list[Path]:
        """Return every checkpoint, whole or not, with the oldest first."""
        found = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def latest(self) -> Path | None:
        """Return the newest checkpoint that is whole."""
        for checkpoint in reversed(self.all()):
            if self._damage(checkpoint) is None:
                return checkpoint
        return None

    def damaged(self) -> dict[Path, str]:
        """Return what is wrong with each checkpoint that is newer than the latest whole one."""
        found = {}
        for checkpoint in reversed(self.all()):
            damage = self._damage(checkpoint)
            if damage is None:
                break
            found[checkpoint] = damage
        return found

    def set_aside(self, checkpoint: Path) -> Path:
        """Rename a damaged checkpoint, so that its step can be saved again. It is not deleted, as it may be mended."""
        return checkpoint.rename(atomic.unused_path(self.path / f"damaged-{checkpoint.name}"))

    def save(self, state: dict[str, Any], save_tensors: Callable[[Path], None], keep: int) -> None:
        """Write the checkpoint of a step, and then remove all but the newest `keep`."""
        checkpoint = self.path / f"step-{state['step']:06d}"
        if checkpoint.exists() and self._damage(checkpoint):
            self.set_aside(checkpoint)
        if checkpoint.exists():
            # The same step has the same tensors, and only the position in the data may have moved.
            checksums = self.state(checkpoint).get(CHECKSUMS) or _checksums(checkpoint)
            atomic.write_text(checkpoint / STATE, _state_text(state, checksums))
        else:
            with atomic.new_folder(checkpoint) as draft:
                save_tensors(draft)
                (draft / STATE).write_text(_state_text(state, _checksums(draft)))
        self._verdicts[checkpoint] = (_stamps(checkpoint), None)
        for old in self.all()[:-keep]:
            atomic.remove_folder(old)
            self._verdicts.pop(old, None)

    @staticmethod
    def state(checkpoint: Path) -> dict[str, Any]:
        return json.loads((checkpoint / STATE).read_text())

    def _damage(self, checkpoint: Path) -> str | None:
        stamps = _stamps(checkpoint)
        if checkpoint not in self._verdicts or self._verdicts[checkpoint][0] != stamps:
            self._verdicts[checkpoint] = (stamps, _find_damage(checkpoint))
        return self._verdicts[checkpoint][1]


def _files(checkpoint: Path) -> list[Path]:
    """Return the files that a learner wrote. Hidden ones are a file manager's, or drafts."""
    found = [*checkpoint.rglob("[!.]*.safetensors"), *checkpoint.rglob("[!.]*.json")]
    return sorted(path for path in found if path.is_file())


def _stamps(checkpoint: Path) -> FileStamps:
    return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in _files(checkpoint)]


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksums(checkpoint: Path) -> dict[str, int]:
    files = [path for path in _files(checkpoint) if path != checkpoint / STATE]
    return {path.relative_to(checkpoint).as_posix(): _file_checksum(path) for path in files}


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _state_text(state: dict[str, Any], checksums: dict[str, int]) -> str:
    return json.dumps(state | {CHECKSUMS: checksums | {STATE: _state_checksum(state)}})


def _find_damage(checkpoint: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    try:
        state = Checkpoints.state(checkpoint)
    except (FileNotFoundError, ValueError):
        return f"{STATE} is missing or unreadable"
    if not (isinstance(state, dict) and "step" in state):
        return f"{STATE} holds no step"
    checksums = state.pop(CHECKSUMS, None)
    if checksums is None:
        return _find_damage_without_checksums(checkpoint)
    if checksums.pop(STATE, None) != _state_checksum(state):
        return f"{STATE} has been changed"
    for name, checksum in checksums.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if _file_checksum(checkpoint / name) != checksum:
            return f"{name} has been cut short or changed"
    return None


def _find_damage_without_checksums(checkpoint: Path) -> str | None:
    """Check that the files of a release 1.0 checkpoint open, and that its ranks' shards add up to whole tensors."""
    missing_values: Counter[tuple[Path, str]] = Counter()  # by folder and tensor
    for path in _files(checkpoint):
        try:
            if path.suffix == ".json":
                json.loads(path.read_text())
                continue
            with safe_open(path, "numpy") as file:
                for name, shard in json.loads(file.metadata()["layout"]).items():
                    missing_values.setdefault((path.parent, name), math.prod(shard["shape"]))
                    missing_values[path.parent, name] -= file.get_slice(name).get_shape()[0]
        except (SafetensorError, ValueError):
            return f"{path.relative_to(checkpoint)} has been cut short or changed"
    if not missing_values or any(missing_values.values()):
        return "a file of tensors is missing"
    return None
