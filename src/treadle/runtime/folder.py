"""The run folder: where each thing is, and its line-by-line logs."""

import json
import math
import os
import re
import shutil
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from treadle.errors import RunFailed, UserError
from treadle.runtime import atomic
from treadle.runtime.checkpoints import Checkpoints
from treadle.runtime.episodes import EpisodeLog
from treadle.runtime.groups import Metrics
from treadle.runtime.redaction import redact

FORMAT = 1
FACTS = "treadle"  # the table of `recipe.toml` that holds facts about a run, not settings
INPUTS = (
    "inputs"  # the table among those facts that holds fingerprints of all that the run depends on
)
ROWS_CHANGED_AT = (
    "rows_changed_at"  # among those facts: the step after which the training rows were other ones
)
STAGES = "stages"
MODEL_RECORD = "metrics.json"  # in a model's folder: the metrics of the step that it holds
CHANGES = "changes"  # in that record: after how many changes of scoring the model was written
OTHERS_ACCESS = 0o077  # the permission bits of the group and of everybody else
PULSE_SECONDS = 3  # a live run touches its lock this often


def refuse_newer_format(facts: Any, place: Path) -> None:
    if (found := facts.get("format", FORMAT) if isinstance(facts, dict) else facts) != FORMAT:
        raise UserError(
            f"{place} is in format {found!r:.20}, and this version reads format {FORMAT}. Upgrade Treadle."
        )


class StepLog:
    """A JSON Lines file whose lines each have a `step`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Metrics]:
        text = self.path.read_text() if self.path.exists() else ""
        return [
            json.loads(line) for line in text.split("\n")[:-1]
        ]  # a kill can leave the last line unfinished

    def append(self, line: Metrics) -> None:
        with self.path.open("ab") as file:
            file.write(_encode(line))

    def extend_last(self, last: Metrics, more: Metrics) -> None:
        """Add keys to the last line, in place, so that a kill cannot lose the line."""
        old, new = _encode(last), _encode(last | more)
        with self.path.open("r+b") as file:
            start = file.seek(0, os.SEEK_END) - len(old)
            file.write(
                b" " * (len(new) - len(old))
            )  # so that a full disk shows before the line is touched
            file.seek(start)
            file.write(new)
            file.truncate()

    def rewind(self, step: float) -> None:
        self.replace([line for line in self.read() if line["step"] <= step])

    def replace(self, lines: list[Metrics]) -> None:
        atomic.write_text(self.path, "".join(_encode(line).decode() for line in lines))


def _encode(line: Metrics) -> bytes:
    strict = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
    return json.dumps(strict).encode() + b"\n"


def read_record(model: Path) -> Metrics:
    """Return the metrics of the step that a model's folder holds, or nothing if there is no model."""
    record = model / MODEL_RECORD
    return json.loads(record.read_text()) if record.exists() else {}


def is_disk_error(error: Exception) -> bool:
    """The system, safetensors and SQLite each report one with a class of their own."""
    return bool(
        re.search(
            "No space left|quota exceeded|disk is full|disk I/O error", str(error), re.IGNORECASE
        )
    )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.toml"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.start = (
            path / ".start"
        )  # the model of step 0, until a trained one has been compared with it
        self.earlier = path / "earlier"  # models that were replaced without having been beaten
        self.plan = (
            path / STAGES / "recipe.toml"
        )  # of a run in stages, beside all but the last of them
        self.status = path / "status.json"
        self.clips = path / "clips"
        self.traffic = path / "traffic.db"
        self.workers = path / "workers.jsonl"  # the remote ones, as of the last step
        self.revoked = path / "revoked.txt"
        self.lock = path / ".lock"
        self.rendezvous = path / ".ranks"
        self.metrics = StepLog(path / "metrics.jsonl")
        self.warnings = StepLog(path / "warnings.jsonl")
        self.changes = StepLog(
            path / "changes.jsonl"
        )  # each resume that changed how the run is scored
        self.episodes = EpisodeLog(path / "episodes.db")
        self.checkpoints = Checkpoints(path / "checkpoints")

    def facts(self) -> Any:
        """None are known of a recipe that cannot be read, which is for its reader to explain."""
        with suppress(OSError, ValueError, RecursionError):
            return tomllib.loads(self.recipe.read_text("utf-8-sig")).get(FACTS, {})
        return {}

    def is_run(self) -> bool:
        """All that opens a run asks this first, so here a newer format is refused, whatever files it has."""
        refuse_newer_format(self.facts(), self.path)
        return self.recipe.is_file() and self.metrics.path.is_file()

    @property
    def is_earlier_stage(self) -> bool:
        home = self.path.parent
        return home.name == STAGES and RunFolder(home.parent).plan.exists()

    @property
    def was_begun_in_release_1_0(self) -> bool:
        """Such a run goes on with the rows as that release read them, since its checkpoints count on their numbers."""
        facts = self.facts()
        is_older = INPUTS not in facts or facts.get("begun_in") == "1.0"
        return is_older and self.is_run() and bool(self.steps_saved())

    def model_revisions(self) -> dict[str, str]:
        """Return the commit of each Hub model that the run has used."""
        return self.facts().get(INPUTS, {}).get("revisions", {})

    def state(self) -> str | None:
        """Return how the run last stood: running, finished, stopped or failed."""
        with suppress(OSError, ValueError):
            return json.loads(self.status.read_text())["state"]
        return None

    def last_change(self) -> Metrics:
        """Return the last line of `changes.jsonl`, or nothing if the run has always been scored in one way."""
        return next(reversed(self.changes.read()), {})

    def is_scored_as_now(self, record: Metrics) -> bool:
        """Say whether a model's record was written since scoring last changed."""
        return record.get(CHANGES, 0) == len(self.changes.read())

    def evaluations(self) -> list[Metrics]:
        """Return the evaluations that can be compared with each other: those since scoring last changed."""
        change = self.last_change()
        later = [line for line in self.metrics.read() if line["step"] > change.get("step", -1)]
        return [line for line in (change, *later) if "eval_reward" in line]

    def steps_saved(self) -> int:
        checkpoint = self.checkpoints.latest()
        return self.checkpoints.state(checkpoint)["step"] if checkpoint else 0

    def is_empty(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        ours = (".lock", ".ranks", ".DS_Store", *([STAGES] if self.plan.exists() else []))
        return all(child.name in ours for child in self.path.iterdir())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder and keep other runs out of it."""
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
            shutil.rmtree(self.rendezvous, ignore_errors=True)  # also a killed run's
            self.keep_private()
            lock.release()

    def make_private(self) -> None:
        """Close the folder to all but its owner, since it holds their data and all that the model wrote."""
        _close_to_others(self.path)
        self.keep_private()

    def keep_private(self) -> None:
        """Close new files too, so that a copy of one is private. An owner who has opened the folder is left alone."""
        if not self.path.is_dir() or self.path.stat().st_mode & OTHERS_ACCESS:
            return
        for folder, subfolders, files in os.walk(self.path):
            for name in (*subfolders, *files):
                _close_to_others(Path(folder, name))

    @contextmanager
    def explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_disk_error(error):
                raise
            raise RunFailed(
                f"The disk that holds {self.path} is full or failing ({error}). Free some space: a new checkpoint is "
                "written before an old one is removed."
            ) from None

    @contextmanager
    def telling_its_status(self, steps: int | None) -> Iterator[None]:
        """A run that is killed stays `running`, but its pulse stops."""

        def tell(state: str, why: str = "") -> None:
            with suppress(OSError):  # a full disk has its own message
                atomic.write_text(
                    self.status, json.dumps({"state": state, "steps": steps, "why": redact(why)})
                )

        def beat() -> None:
            while not ended.wait(PULSE_SECONDS):
                with suppress(OSError):
                    os.utime(self.lock)

        ended = threading.Event()
        threading.Thread(target=beat, daemon=True).start()
        tell("running")
        try:
            yield
        except BaseException as error:
            tell(
                "stopped" if isinstance(error, KeyboardInterrupt) else "failed",
                str(error) or type(error).__name__,
            )
            raise
        finally:
            ended.set()
        tell("finished")

    def keep_clip(self, step: int, gif: bytes) -> None:
        self.clips.mkdir(exist_ok=True)
        (draft := self.clips / ".draft").write_bytes(gif)
        draft.replace(self.clips / f"step-{step}.gif")

    def flush(self) -> None:
        """Before a checkpoint, so that after a power cut the logs are not behind it. Each step would be too often."""
        atomic.flush(self.metrics.path)
        self.episodes.close()

    def rewind(self, step: int) -> None:
        """Forget what was logged after a step, so that each step stands once."""
        self.metrics.rewind(step)
        self.episodes.rewind(step)
        for clip in self.clips.glob("step-*.gif"):
            if (number := clip.stem.removeprefix("step-")).isdecimal() and int(number) > step:
                clip.unlink()
        self._rewind_changes(step)
        self.warnings.rewind(math.inf)  # what they told of did happen, so only a torn line goes

    def _rewind_changes(self, step: int) -> None:
        """A change that was made after the step now holds from it on, and its weights have to be scored again."""
        if step < 0:
            self.changes.path.unlink(missing_ok=True)
            shutil.rmtree(self.start, ignore_errors=True)
        elif self.changes.path.exists():
            changes = self.changes.read()
            kept = [change for change in changes if change["step"] <= step]
            moved = [
                {"step": step, "changed": change["changed"]}
                for change in changes
                if change["step"] > step
            ]
            self.changes.replace(kept + moved)

    def redact_logs(self) -> None:
        """Mask the secrets that an older version logged, while its recipe still tells what they are."""
        self.warnings.replace(redact(self.warnings.read()))
        self.episodes.redact()

    def exported(self) -> Metrics:
        """The metrics of the step that `model/` holds; empty if there is none."""
        return read_record(self.model)


def run_of(folder: Path) -> tuple[RunFolder, str] | None:
    """Return the run that wrote this model or adapter folder, and the policy's name if the run has several."""
    for run in map(RunFolder, folder.parents[:2]):
        homes = (run.model, run.adapter)
        if folder in homes and run.is_run():
            return run, ""
        if folder.parent in homes and run.is_run():
            return run, folder.name
    return None


def _close_to_others(path: Path) -> None:
    with suppress(
        OSError
    ):  # some file systems have no permissions, and SQLite's side files come and go
        mode = path.lstat().st_mode
        if mode & OTHERS_ACCESS and not path.is_symlink():
            path.chmod(mode & ~OTHERS_ACCESS)
