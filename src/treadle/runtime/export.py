"""Decides which step `model/` holds: the last, or the best by a metric."""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from treadle.errors import UserError, did_you_mean
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Learner

RECORD = "metrics.json"


class Exporter:
    def __init__(self, folder: RunFolder, learner: Learner, keep_best: str | None, save: Callable[[], None]) -> None:
        """`save` writes a checkpoint. Each export follows one, so that resuming never has to discard it."""
        self._save = save
        self._folder, self._learner = folder, learner
        self._key = re.sub(":(min|max)$", "", keep_best) if keep_best else None
        self._sign = -1 if keep_best and keep_best.endswith(":min") else 1

    def consider(self, line: Metrics) -> None:
        """Export the current weights if their evaluation beats the exported model's."""
        if self._key is None:
            return
        exported = self._folder.exported()
        if self._key not in line and self._key not in exported:
            known = [key for key in line if key.startswith("eval")]
            raise UserError(
                f"keep_best: this run has no metric '{self._key}'.{did_you_mean(self._key, known)} "
                f"It has: {', '.join(known)}. Correct it and add --resume."
            )
        value, best = line.get(self._key), exported.get(self._key)
        if value is not None and (best is None or self._sign * value > self._sign * best):
            self._save()
            self._export(line)

    def finish(self, line: Metrics) -> None:
        self._save()
        if self._key not in self._folder.exported():
            self._export(line)

    def _export(self, line: Metrics) -> None:
        for name, write in self._learner.exports().items():
            folder, record = self._folder.path / name, json.dumps(line)
            is_same_step = (folder / RECORD).exists() and (folder / RECORD).read_text() == record
            outdated = {".safetensors"} if is_same_step else {".safetensors", ".onnx"}
            with atomic.new_folder(folder, last=partial(_keep_the_users_files, folder, outdated)) as draft:
                write(draft)
                (draft / RECORD).write_text(record)


def _keep_the_users_files(old: Path, outdated: set[str], new: Path) -> None:
    """Such as a model card. Those with an `outdated` suffix would be taken for the new weights."""
    for own in old.glob("*"):
        if (kept := new / own.name).is_dir():
            _keep_the_users_files(own, outdated, kept)
        elif own.is_dir() and not own.is_symlink():
            shutil.copytree(own, kept, symlinks=True)
        elif not kept.exists() and outdated.isdisjoint(own.suffixes):
            shutil.copy2(own, kept, follow_symlinks=False)
