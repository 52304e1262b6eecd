"""Keeps the best evaluated step in `model/`, or the last step of a run that evaluates nothing."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Learner
from treadle.runtime.metrics.ranking import Ranking
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import CHANGES, MODEL_RECORD, RunFolder, read_record

# A control policy that was exported as C begins with this.
C_EXPORT_MARK = "/* A control policy, written by `treadle export`."


class Exporter:
    """Writes a run's result folders: `model/`, and for LoRA `adapter/`.

    Each folder holds a *record*: the metrics of the step that its weights are from. The exporter
    reads the best score from there, so its choice survives a resume. Without a `ranking` it keeps
    the last step.

    With `may_keep_start`, the weights of step 0 wait in a hidden folder until a trained step has
    been compared with them. So a run that is stopped before then leaves what it has learned, and
    one that only got worse leaves the model that it began with.

    With `holds_start`, the caller chooses the model, and removes those weights when it has no
    more use for them.

    `save_checkpoint` is called before each export, so that a resume never has to discard one.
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
        holds_start: bool = False,
    ) -> None:
        self._folder = folder
        self._learner = learner
        self._ranking = ranking
        self._may_keep_start = may_keep_start
        self._save_checkpoint = save_checkpoint
        self._warn = warn
        self._holds_start = holds_start
        self._last_written: Metrics | None = None

    def consider(self, line: Metrics) -> None:
        """Export the current weights if their evaluation, in `line`, is the best so far."""
        if self._ranking is None:
            return
        best = self._best_record()
        if best is None:
            self._ranking.refuse_unknown_key(line)

        if line["step"] == 0:
            if self._may_keep_start and best != self._record_of(line):
                self.set_start_aside(line)
        elif best is None or self._ranking.beats(line, best):
            self._save_checkpoint()
            self._export_current(line)
        elif self._folder.start.exists():
            # The first trained step to be evaluated is worse than the start.
            self._save_checkpoint()
            self._export_start()

    def finish(self, line: Metrics) -> None:
        """Save the run, and export the current weights unless a better model is in place."""
        self._save_checkpoint()
        record = self._record_of(line)
        best = self._best_record()
        is_another_step_best = best is not None and best != record
        if is_another_step_best and not self._folder.start.exists():
            return
        if record != self._last_written:
            self._export_current(line)

    def _best_record(self) -> Metrics | None:
        """Return the best model's record, if it can be compared with the evaluations to come."""
        if self._ranking is None:
            return None
        if self._folder.start.exists():
            record = read_record(self._folder.start / "model")
        else:
            record = read_record(self._folder.model)
        if not self._ranking.can_rank(record) or not self._folder.has_current_scoring(record):
            return None
        if record["step"] == 0 and not self._may_keep_start:
            return None
        return record

    def _record_of(self, line: Metrics) -> Metrics:
        """Return a step's metrics, with the number of times that scoring has changed, if it has."""
        change_count = len(self._folder.changes.read())
        if change_count == 0:
            return line
        return {**line, CHANGES: change_count}

    def set_start_aside(self, line: Metrics) -> None:
        """Keep the weights of step 0, whose metrics are `line`, in a hidden folder."""
        record = self._record_of(line)
        with atomic.new_folder(self._folder.start) as draft:
            for name, write in self._learner.exports().items():
                (draft / name).mkdir()
                write(draft / name)
                (draft / name / MODEL_RECORD).write_text(json.dumps(record))
        self._folder.keep_private()

    def export_start(self, last_step: int) -> None:
        """Deliver the weights that were set aside, from a run that has reached `last_step`."""
        self._keep_incomparable_model(last_step)
        self._export_start()

    def export(self, line: Metrics, last_step: int) -> None:
        """Deliver the learner's weights as those of `line`, from a run that reached `last_step`."""
        self._keep_incomparable_model(last_step)
        record = self._record_of(line)
        for name, write in self._learner.exports().items():
            self._replace_result(name, write, record)
        self._last_written = record

    def _export_start(self) -> None:
        record = read_record(self._folder.start / "model")
        for name in self._learner.exports():
            copy = partial(shutil.copytree, self._folder.start / name, dirs_exist_ok=True)
            self._replace_result(name, copy, record)
        if not self._holds_start:
            atomic.remove_folder(self._folder.start)

    def _export_current(self, line: Metrics) -> None:
        self.export(line, line["step"])
        if self._folder.start.exists() and self._supersedes_start(line):
            atomic.remove_folder(self._folder.start)

    def _supersedes_start(self, line: Metrics) -> bool:
        """Say whether exporting this step means that the weights of step 0 can no longer win."""
        if self._ranking is None:
            return not self._holds_start
        return self._ranking.can_rank(line) and line["step"] > 0

    def _keep_incomparable_model(self, step: int) -> None:
        """Copy `model/` aside if it won under another scoring, or the run has gone back past it."""
        old = self._folder.model_metrics()
        if not old or old["step"] == step:
            return
        won_under_other_scoring = "eval_reward" in old and not self._folder.has_current_scoring(old)
        is_ahead = old["step"] > step
        if not (won_under_other_scoring or is_ahead):
            return
        place = atomic.unused_path(self._folder.earlier / f"step-{old['step']:06d}")
        with atomic.new_folder(place) as draft:
            for name in self._learner.exports():
                if (self._folder.path / name).is_dir():
                    shutil.copytree(self._folder.path / name, draft / name, symlinks=True)
        self._warn(
            f"The model of step {old['step']} cannot be compared with what follows. "
            f"It is kept in {place}."
        )

    def _replace_result(self, name: str, write: Callable[[Path], object], record: Metrics) -> None:
        """Replace the result folder `name` by one that `write` fills."""
        folder = self._folder.path / name
        outdated_suffixes = {".safetensors"}
        # The records are compared as text, because a NaN does not equal itself.
        if json.dumps(read_record(folder)) != json.dumps(record):
            outdated_suffixes |= {".onnx", ".c"}
        carry_over = partial(_carry_over_users_files, folder, outdated_suffixes)
        with atomic.new_folder(folder, before_rename=carry_over) as draft:
            write(draft)
            (draft / MODEL_RECORD).write_text(json.dumps(record))
        self._folder.keep_private()


def _carry_over_users_files(old: Path, outdated_suffixes: set[str], new: Path) -> None:
    """Copy files such as a model card, but none that would be taken for the new weights."""
    for source in old.glob("*"):
        target = new / source.name
        if target.is_dir():
            _carry_over_users_files(source, outdated_suffixes, target)
        elif source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True)
        elif not target.exists() and not _is_outdated(source, outdated_suffixes):
            shutil.copy2(source, target, follow_symlinks=False)


def _is_outdated(file: Path, outdated_suffixes: set[str]) -> bool:
    suffixes = outdated_suffixes.intersection(file.suffixes)
    if suffixes == {".c"}:
        return is_c_export(file)
    return bool(suffixes)


def is_c_export(file: Path) -> bool:
    """Return whether a file is a policy that was exported as C, and no program of the user's."""
    return file.is_file() and file.read_bytes().startswith(C_EXPORT_MARK.encode())
