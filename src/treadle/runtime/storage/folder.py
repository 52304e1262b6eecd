"""The run folder: where each file is, what it says about the run, and how it is kept safe."""

import json
import os
import re
import shutil
import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from treadle.errors import RunFailed, UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.migration import FORMAT, refuse_unknown_format
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage import atomic
from treadle.runtime.storage.checkpoints import Checkpoints
from treadle.runtime.storage.episodes import EpisodeLog
from treadle.runtime.storage.evaluations import Evaluations
from treadle.runtime.storage.step_log import StepLog
from treadle.runtime.storage.warning_log import WarningLog

# The table of `recipe.toml` that holds metadata about the run, and no settings.
METADATA = "treadle"
# The table in the metadata that holds fingerprints of all that the run depends on.
INPUTS = "inputs"
# The key in the metadata for the step after which the training rows were other ones.
ROWS_CHANGED_AT = "rows_changed_at"

# The file in a model's folder that holds the metrics of its step.
MODEL_RECORD = "metrics.json"
# The key in that file for how often scoring had changed when the model was written.
CHANGES = "changes"

STAGES = "stages"  # the folder of a run's earlier stages
OTHERS_ACCESS = 0o077  # the permission bits of the group and of everybody else
HEARTBEAT_SECONDS = 3  # a live run touches its lock this often

# The system, safetensors and SQLite each report a full disk with an exception of their own.
DISK_ERROR = re.compile("No space left|quota exceeded|disk is full|disk I/O error", re.IGNORECASE)


class RunFolder:
    """The files of one run. Making this object neither reads nor writes any of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.toml"
        # The recipe of a whole run in stages. It lies beside the folders of all but the last stage.
        self.plan = path / STAGES / "recipe.toml"

        self.model = path / "model"
        self.adapter = path / "adapter"
        # The model of step 0 waits here until a trained one has been compared with it.
        self.start = path / ".start"
        # Models that were replaced without having been beaten are kept here.
        self.earlier = path / "earlier"
        self.checkpoints = Checkpoints(path / "checkpoints")

        self.metrics = StepLog(path / "metrics.jsonl")
        self.warnings = WarningLog(path / "warnings.jsonl")
        # It has a line for each resume that changed how the run is scored.
        self.changes = StepLog(path / "changes.jsonl")
        # It has a line with each row's reward, each time that a held-out set is scored.
        self.row_scores = StepLog(path / "row-scores.jsonl")
        self.verdict_file = path / "verdict.json"
        self.episodes = EpisodeLog(path / "episodes.db")
        # These were made with `treadle eval`. The run's own are in its logs.
        self.later_evaluations = Evaluations(path / "evaluations")
        self.clips = path / "clips"
        self.traffic = path / "traffic.db"
        self.workers = path / "workers.jsonl"  # the remote ones, as of the last step
        self.revoked = path / "revoked.txt"

        self.status = path / "status.json"
        self.lock = path / ".lock"
        self.rendezvous = path / ".ranks"

    # What the folder says about its run

    def metadata(self) -> Any:
        """Return the recipe's `[treadle]` table, unchecked.

        A recipe that cannot be read gives an empty table. The code that loads the recipe explains
        what is wrong with it.
        """
        try:
            recipe = tomllib.loads(self.recipe.read_text("utf-8-sig"))
        except (OSError, ValueError, RecursionError):
            return {}
        return recipe.get(METADATA, {})

    def is_run(self) -> bool:
        """Say whether the folder holds a run.

        All code that opens a run asks this first. So a newer format is refused here, whatever files
        it has.
        """
        refuse_newer_format(self.metadata(), self.path)
        return self.recipe.is_file() and self.metrics.path.is_file()

    def is_empty(self) -> bool:
        """Say whether a new run may be written here."""
        if not self.path.is_dir():
            return not self.path.exists()
        ignored = {self.lock.name, self.rendezvous.name, ".DS_Store"}
        if self.plan.exists():
            ignored.add(STAGES)
        return all(child.name in ignored for child in self.path.iterdir())

    @property
    def is_earlier_stage(self) -> bool:
        """Say whether this is a stage of a longer run, other than the last stage."""
        parent = self.path.parent
        return parent.name == STAGES and RunFolder(parent.parent).plan.exists()

    @property
    def was_begun_in_release_1_0(self) -> bool:
        """Say whether the run has checkpoints that count rows as release 1.0 read them."""
        metadata = self.metadata()
        is_older = INPUTS not in metadata or metadata.get("begun_in") == "1.0"
        return is_older and self.is_run() and self.steps_saved() > 0

    def model_revisions(self) -> dict[str, str]:
        """Return the commit of each Hub model that the run has used."""
        return self.metadata().get(INPUTS, {}).get("revisions", {})

    def state(self) -> str | None:
        """Return how the run last stood: running, finished, stopped or failed."""
        try:
            return json.loads(self.status.read_text())["state"]
        except (OSError, ValueError):
            return None

    def steps_saved(self) -> int:
        """Return the step of the newest whole checkpoint, or 0 if there is none."""
        checkpoint = self.checkpoints.latest()
        if checkpoint is None:
            return 0
        return self.checkpoints.state(checkpoint)["step"]

    def model_metrics(self) -> Metrics:
        """Return the metrics of the step that `model/` holds, or nothing if there is no model."""
        return read_record(self.model)

    def last_change(self) -> Metrics:
        """Return the last line of `changes.jsonl`, or nothing if scoring has never changed."""
        changes = self.changes.read()
        if not changes:
            return {}
        return changes[-1]

    def has_current_scoring(self, record: Metrics) -> bool:
        """Say whether a model's record was written since scoring last changed."""
        return record.get(CHANGES, 0) == len(self.changes.read())

    def evaluations(self) -> list[Metrics]:
        """Return the evaluations since scoring last changed, which are comparable."""
        change = self.last_change()
        changed_at = change.get("step", -1)
        later = [line for line in self.metrics.read() if line["step"] > changed_at]
        # The evaluation that was made right after a change is in the change's own line.
        return [line for line in (change, *later) if "eval_reward" in line]

    def scores_by_row(self, split: str) -> list[Metrics]:
        """Return a set's lines of `row-scores.jsonl` since scoring last changed, in step order."""
        change_count = len(self.changes.read())
        by_step = {}
        for line in self.row_scores.read():
            if line["split"] == split and line[CHANGES] == change_count:
                by_step[line["step"]] = line
        return [by_step[step] for step in sorted(by_step)]

    def verdict(self) -> dict[str, Any]:
        """Return what a finished run has achieved, or nothing if that is not known."""
        try:
            return dict(json.loads(self.verdict_file.read_text()))
        except (OSError, ValueError, TypeError):
            return {}

    # While a run is writing

    def add_scores_by_row(
        self, step: int, split: str, rewards: Sequence[float], notes: Mapping[str, Any] = {}
    ) -> None:
        """Log how a step's weights scored on each row of a held-out set."""
        line = {"step": step, "split": split, CHANGES: len(self.changes.read()), **notes}
        self.row_scores.append(line | {"rewards": rewards})

    def write_verdict(self, verdict: Mapping[str, Any]) -> None:
        """Store what the run has achieved."""
        atomic.write_text(self.verdict_file, json.dumps(redact(dict(verdict)), indent=2))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it until the block ends."""
        lock = filelock.FileLock(self.lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from None
        try:
            atomic.recover_folder(self.model)
            atomic.recover_folder(self.adapter)
            yield
        finally:
            self.episodes.close()
            # This also removes what a killed run left there.
            shutil.rmtree(self.rendezvous, ignore_errors=True)
            self.keep_private()
            lock.release()

    @contextmanager
    def reporting_status(
        self, steps: int | None, *, is_limit: bool = False, why_ended: Callable[[], str] = str
    ) -> Iterator[None]:
        """Keep `status.json` up to date with how the block, which is the run, is doing.

        A run that is killed stays `running` there. A reader can tell, because its heartbeat stops.
        With `is_limit`, the run may stop by itself before it has taken its `steps`. `why_ended`
        says why a run has finished early for another reason.
        """
        length: dict[str, Any] = {"steps": steps}
        if is_limit:
            length["may_stop_sooner"] = True
        has_ended = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=(has_ended,), daemon=True).start()
        self._write_status("running", length)
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                # Python's own exception for Ctrl-C has no text.
                self._write_status("stopped", length, why=str(error) or "stopped by SIGINT")
            else:
                self._write_status("failed", length, why=str(error) or type(error).__name__)
            raise
        finally:
            has_ended.set()
        self._write_status("finished", length, why=why_ended())

    def _write_status(self, state: str, length: Mapping[str, Any], why: str = "") -> None:
        status = {"state": state, **length, "why": redact(why)}
        # A full disk has a message of its own, which an error here would hide.
        with suppress(OSError):
            if state != "running":
                status["saved_step"] = self.steps_saved()
            atomic.write_text(self.status, json.dumps(status))

    def _send_heartbeats(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.lock)

    @contextmanager
    def explaining_disk_errors(self) -> Iterator[None]:
        """Turn any library's error about a full disk into one message with the remedy."""
        try:
            yield
        except Exception as error:
            if not is_disk_error(error):
                raise
            raise RunFailed(
                f"The disk that holds {self.path} is full or failing ({error}). "
                "Free some space: a new checkpoint is written before an old one is removed."
            ) from None

    def make_private(self) -> None:
        """Close the folder to all but its owner, since it holds their data and all replies."""
        _close_to_others(self.path)
        self.keep_private()

    def keep_private(self) -> None:
        """Close new files to others too, so that a copy of one is private.

        If the owner has opened the folder to others, nothing is changed.
        """
        if not self.path.is_dir() or self.path.stat().st_mode & OTHERS_ACCESS:
            return
        for folder, subfolders, files in os.walk(self.path):
            for name in (*subfolders, *files):
                _close_to_others(Path(folder, name))

    def keep_clip(self, step: int, gif: bytes) -> None:
        """Store the film of an evaluation's episode."""
        self.clips.mkdir(exist_ok=True)
        draft = self.clips / ".draft"
        draft.write_bytes(gif)
        draft.replace(self.clips / f"step-{step}.gif")

    def flush(self) -> None:
        """Put the logs on the disk, so that after a power cut they are not behind a checkpoint.

        It is called before each checkpoint. Doing it at each step would be too slow.
        """
        atomic.flush(self.metrics.path)
        if self.row_scores.path.exists():
            atomic.flush(self.row_scores.path)
        self.episodes.close()

    # When a run is resumed

    def rewind(self, step: int) -> None:
        """Forget what was logged after a step, so that each step stands in the logs once."""
        self.metrics.rewind(step)
        if self.row_scores.path.exists():
            self.row_scores.rewind(step)
        # The verdict was of the run as it last ended.
        self.verdict_file.unlink(missing_ok=True)
        self.episodes.rewind(step)
        self._rewind_clips(step)
        self._rewind_changes(step)
        self.warnings.rewind(step)

    def _rewind_clips(self, step: int) -> None:
        for clip in self.clips.glob("step-*.gif"):
            clip_step = clip.stem.removeprefix("step-")
            if clip_step.isdecimal() and int(clip_step) > step:
                clip.unlink()

    def _rewind_changes(self, step: int) -> None:
        """Move later changes of scoring back to this step, whose weights are then scored again."""
        if step < 0:
            # The run starts from nothing, so there are no earlier scores to tell apart.
            self.changes.path.unlink(missing_ok=True)
            shutil.rmtree(self.start, ignore_errors=True)
            return
        if not self.changes.path.exists():
            return
        kept = []
        moved = []
        for change in self.changes.read():
            if change["step"] <= step:
                kept.append(change)
            else:
                moved.append({"step": step, "changed": change["changed"]})
        self.changes.replace(kept + moved)

    def redact_logs(self) -> None:
        """Mask the secrets that an older version logged, while its recipe still spells them out."""
        self.warnings.replace(redact(self.warnings.read()))
        self.episodes.redact()


class ModelOrigin(NamedTuple):
    """The run that wrote a model or an adapter."""

    run: RunFolder
    policy: str  # the policy's name if the run has several, and otherwise empty


def run_of(folder: Path) -> ModelOrigin | None:
    """Return the run that wrote this model or adapter folder, if it lies in one."""
    for parent in folder.parents[:2]:
        run = RunFolder(parent)
        results = (run.model, run.adapter)
        if folder in results and run.is_run():
            return ModelOrigin(run, policy="")
        if folder.parent in results and run.is_run():
            return ModelOrigin(run, policy=folder.name)
    return None


def read_record(model: Path) -> Metrics:
    """Return the metrics of the step that a model's folder holds, or nothing without a model."""
    record = model / MODEL_RECORD
    if not record.exists():
        return {}
    return json.loads(record.read_text())


def refuse_newer_format(metadata: Any, place: Path) -> None:
    """Raise a `UserError` unless a recipe's metadata is of a format that this version reads."""
    if isinstance(metadata, dict):
        stated_format = metadata.get("format", FORMAT)
    else:
        # A later format need not have a table here.
        stated_format = metadata
    refuse_unknown_format(stated_format, place)


def is_disk_error(error: Exception) -> bool:
    """Say whether an exception comes from a full or failing disk."""
    return bool(DISK_ERROR.search(str(error)))


def _close_to_others(path: Path) -> None:
    # Some file systems have no permissions, and SQLite's side files come and go.
    with suppress(OSError):
        mode = path.lstat().st_mode
        if mode & OTHERS_ACCESS and not path.is_symlink():
            path.chmod(mode & ~OTHERS_ACCESS)
