"""Keeps the best evaluated step in `model/`, or the last step of a run that evaluates nothing."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from treadle.runtime import atomic
from treadle.runtime.best import Ranking
from treadle.runtime.folder import CHANGES, MODEL_RECORD, RunFolder, read_record
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Learner


class Exporter:
    """Writes a run's result folders, `model/` and for LoRA `adapter/`.

    The weights of step 0 wait in a hidden folder until a trained step has been compared with them. So a run that is
    stopped before then leaves what it has learned, and one that only got worse leaves the model that it began with.
    """

    def __init__(
        self,
        folder: RunFolder,
        learner: Learner,
        ranking: Ranking | None,
        *,
        may_keep_start: bool,
        save_checkpoint: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        """Without a `ranking` the last step is kept."""
        self._folder = folder
        self._learner = learner
        self._ranking = ranking
        self._may_keep_start = may_keep_start
        self._save_checkpoint = (
            save_checkpoint  # comes before each export, so that a resume never has to discard one
        )
        self._warn = warn
        self._last_written: Metrics | None = None

    def consider(self, line: Metrics) -> None:
        """Export the current weights if their evaluation, which is in `line`, is the best so far."""
        if self._ranking is None:
            return
        best = self._best()
        if best is None:
            self._ranking.refuse_unknown_key(line)
        if line["step"] == 0:
            if self._may_keep_start and best != self._record(line):
                self._write_start(line)
        elif best is None or self._ranking.beats(line, best):
            self._save_checkpoint()
            self._export(line)
        elif self._folder.start.exists():
            self._save_checkpoint()
            self._export_start()

    def finish(self, line: Metrics) -> None:
        """Save the run, and export the current weights unless a better model is in place."""
        self._save_checkpoint()
        record = self._record(line)
        is_decided = self._best() not in (None, record) and not self._folder.start.exists()
        if not is_decided and record != self._last_written:
            self._export(line)

    def _best(self) -> Metrics | None:
        """Return the record of the best model so far, if it was scored in the way that the run now scores."""
        home = self._folder.start if self._folder.start.exists() else self._folder.path
        record = read_record(home / "model")
        if (
            self._ranking is None
            or not self._ranking.can_rank(record)
            or not self._folder.is_scored_as_now(record)
        ):
            return None
        if record["step"] == 0 and not self._may_keep_start:
            return None
        return record

    def _record(self, line: Metrics) -> Metrics:
        changes = len(self._folder.changes.read())
        return line | {CHANGES: changes} if changes else line

    def _write_start(self, line: Metrics) -> None:
        with atomic.new_folder(self._folder.start) as draft:
            for name, write in self._learner.exports().items():
                (draft / name).mkdir()
                write(draft / name)
                (draft / name / MODEL_RECORD).write_text(json.dumps(self._record(line)))
        self._folder.keep_private()

    def _export_start(self) -> None:
        record = read_record(self._folder.start / "model")
        for name in self._learner.exports():
            copy = partial(shutil.copytree, self._folder.start / name, dirs_exist_ok=True)
            self._replace(name, copy, record)
        atomic.remove_folder(self._folder.start)

    def _export(self, line: Metrics) -> None:
        self._keep_a_model_that_cannot_be_compared(line["step"])
        record = self._record(line)
        for name, write in self._learner.exports().items():
            self._replace(name, write, record)
        self._last_written = record
        is_compared = (
            self._ranking is not None and self._ranking.can_rank(line) and line["step"] > 0
        )
        if self._folder.start.exists() and (is_compared or self._ranking is None):
            atomic.remove_folder(self._folder.start)

    def _keep_a_model_that_cannot_be_compared(self, step: int) -> None:
        """Copy `model/` aside if it won under another scoring, or is ahead of a run that had to go back."""
        old = self._folder.exported()
        if not old or old["step"] == step:
            return
        won_otherwise = "eval_reward" in old and not self._folder.is_scored_as_now(old)
        if not (won_otherwise or old["step"] > step):
            return
        place = atomic.unused_path(self._folder.earlier / f"step-{old['step']:06d}")
        with atomic.new_folder(place) as draft:
            for name in self._learner.exports():
                if (self._folder.path / name).is_dir():
                    shutil.copytree(self._folder.path / name, draft / name, symlinks=True)
        self._warn(
            f"The model of step {old['step']} cannot be compared with what follows. It is kept in {place}."
        )

    def _replace(self, name: str, write: Callable[[Path], object], record: Metrics) -> None:
        folder = self._folder.path / name
        is_same_step = json.dumps(read_record(folder)) == json.dumps(record)
        outdated = {".safetensors"} if is_same_step else {".safetensors", ".onnx"}
        with atomic.new_folder(
            folder, last=partial(_keep_the_users_files, folder, outdated)
        ) as draft:
            write(draft)
            (draft / MODEL_RECORD).write_text(json.dumps(record))
        self._folder.keep_private()


def _keep_the_users_files(old: Path, outdated: set[str], new: Path) -> None:
    """Carry over files such as a model card. Those with an `outdated` suffix would be taken for the new weights."""
    for path in old.glob("*"):
        kept = new / path.name
        if kept.is_dir():
            _keep_the_users_files(path, outdated, kept)
        elif path.is_dir() and not path.is_symlink():
            shutil.copytree(path, kept, symlinks=True)
        elif not kept.exists() and outdated.isdisjoint(path.suffixes):
            shutil.copy2(path, kept, follow_symlinks=False)
