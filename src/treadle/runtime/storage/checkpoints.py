"""Checkpoints: folders of safetensors and JSON, from which a run can go on.

An old one is removed only after a new one is complete. `state.json` holds a checksum of every file,
so that a checkpoint which was damaged later, as by an interrupted copy, is passed over for the one
before it.
"""

import json
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from treadle.runtime.migration import marked, upgraded_checkpoint
from treadle.runtime.storage import atomic

STATE = "state.json"
# The key in the state that holds each file's CRC-32, by its path in the checkpoint.
CHECKSUMS = "checksums"
BLOCK_BYTES = 2**24


class _FileStamp(NamedTuple):
    """What shows that a file has changed, without reading it."""

    path: Path
    size: int
    modified_ns: int


class _Verdict(NamedTuple):
    """The result of checking a checkpoint, and how its files looked at the time."""

    stamps: list[_FileStamp]
    damage: str | None


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Checking reads all of a checkpoint, so a verdict stands while the files look the same.
        self._verdicts: dict[Path, _Verdict] = {}

    def all(self) -> list[Path]:
        """Return every checkpoint, whole or not, with the oldest first."""
        paths = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(paths, key=_step_of)

    def latest(self) -> Path | None:
        """Return the newest checkpoint that is whole."""
        for checkpoint in reversed(self.all()):
            if self._damage(checkpoint) is None:
                return checkpoint
        return None

    def of_step(self, step: int) -> Path | None:
        """Return a step's checkpoint, if it is there and whole."""
        for checkpoint in self.all():
            if _step_of(checkpoint) == step and self._damage(checkpoint) is None:
                return checkpoint
        return None

    def damaged(self) -> dict[Path, str]:
        """Return what is wrong with each checkpoint that is newer than the latest whole one."""
        damages = {}
        for checkpoint in reversed(self.all()):
            damage = self._damage(checkpoint)
            if damage is None:
                break
            damages[checkpoint] = damage
        return damages

    def set_aside(self, checkpoint: Path) -> Path:
        """Rename a damaged checkpoint so that its step can be saved again, and return its new path.

        It is not deleted, because its owner may be able to mend it.
        """
        return checkpoint.rename(atomic.unused_path(self.path / f"damaged-{checkpoint.name}"))

    def save(
        self,
        state: dict[str, Any],
        save_tensors: Callable[[Path], None],
        keep: int,
        best_step: int | None = None,
    ) -> None:
        """Write the checkpoint of `state["step"]`. Keep the newest `keep`, and the best step's."""
        state = marked(state)
        checkpoint = self.path / f"step-{state['step']:06d}"
        if checkpoint.exists() and self._damage(checkpoint):
            self.set_aside(checkpoint)

        if checkpoint.exists():
            # The same step has the same tensors. Only the position in the data may have moved.
            checksums = _stored_state(checkpoint).get(CHECKSUMS)
            if not checksums:
                checksums = _file_checksums(checkpoint)
            atomic.write_text(checkpoint / STATE, _state_text(state, checksums))
        else:
            with atomic.new_folder(checkpoint) as draft:
                save_tensors(draft)
                (draft / STATE).write_text(_state_text(state, _file_checksums(draft)))
        self._verdicts[checkpoint] = _Verdict(_stamps(checkpoint), damage=None)

        for old in self.all()[:-keep]:
            if _step_of(old) != best_step:
                atomic.remove_folder(old)
                self._verdicts.pop(old, None)

    @staticmethod
    def state(checkpoint: Path) -> dict[str, Any]:
        """Return the state that a checkpoint was saved with, in the present format."""
        return upgraded_checkpoint(_stored_state(checkpoint), checkpoint)

    def _damage(self, checkpoint: Path) -> str | None:
        stamps = _stamps(checkpoint)
        verdict = self._verdicts.get(checkpoint)
        if verdict is None or verdict.stamps != stamps:
            verdict = _Verdict(stamps, _find_damage(checkpoint))
            self._verdicts[checkpoint] = verdict
        return verdict.damage


def _stored_state(checkpoint: Path) -> dict[str, Any]:
    """Return `state.json` as it was written, with its checksums."""
    return json.loads((checkpoint / STATE).read_text())


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _files(checkpoint: Path) -> list[Path]:
    """Return the files that a run wrote. Hidden ones are a file manager's, or drafts."""
    paths = [*checkpoint.rglob("[!.]*.safetensors"), *checkpoint.rglob("[!.]*.json")]
    return sorted(path for path in paths if path.is_file())


def _stamps(checkpoint: Path) -> list[_FileStamp]:
    stamps = []
    for path in _files(checkpoint):
        status = path.stat()
        stamps.append(_FileStamp(path, status.st_size, status.st_mtime_ns))
    return stamps


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while True:
            block = file.read(BLOCK_BYTES)
            if not block:
                return checksum
            checksum = zlib.crc32(block, checksum)


def _file_checksums(checkpoint: Path) -> dict[str, int]:
    """Return the checksum of each file but the state, by its path in the checkpoint."""
    files = [path for path in _files(checkpoint) if path != checkpoint / STATE]
    return {path.relative_to(checkpoint).as_posix(): _file_checksum(path) for path in files}


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _state_text(state: dict[str, Any], file_checksums: dict[str, int]) -> str:
    """Return the text of `state.json`, whose own checksum covers all of it but the checksums."""
    checksums = {**file_checksums, STATE: _state_checksum(state)}
    return json.dumps({**state, CHECKSUMS: checksums})


def _find_damage(checkpoint: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    try:
        state = _stored_state(checkpoint)
    except (FileNotFoundError, ValueError):
        return f"{STATE} is missing or unreadable"
    if not isinstance(state, dict) or "step" not in state:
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
    """Check that a release 1.0 checkpoint's files open, and that its shards make whole tensors."""
    missing_elements: dict[tuple[Path, str], int] = {}  # by folder and tensor
    for path in _files(checkpoint):
        try:
            if path.suffix == ".json":
                json.loads(path.read_text())
            else:
                _count_off_shards(path, missing_elements)
        except (SafetensorError, ValueError):
            return f"{path.relative_to(checkpoint)} has been cut short or changed"
    if not missing_elements or any(missing_elements.values()):
        return "a file of tensors is missing"
    return None


def _count_off_shards(path: Path, missing_elements: dict[tuple[Path, str], int]) -> None:
    """Subtract the elements that one rank's file holds from those that each tensor lacks."""
    with safe_open(path, "numpy") as file:
        layout = json.loads(file.metadata()["layout"])
        for name, entry in layout.items():
            tensor = (path.parent, name)
            missing_elements.setdefault(tensor, math.prod(entry["shape"]))
            missing_elements[tensor] -= file.get_slice(name).get_shape()[0]
