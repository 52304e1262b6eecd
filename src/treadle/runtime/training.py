"""What happens around the loop's steps: logging, evaluation, checkpoints, recovery and stopping."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from treadle.errors import Interrupted, LearnerLost, RunFailed
from treadle.runtime.best import LAST, Ranking
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.export import Exporter
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Codec, Group, Metrics
from treadle.runtime.held_out import Rewards, evaluation_metrics
from treadle.runtime.loop import Loop
from treadle.runtime.settings import RunSettings
from treadle.runtime.timeline import EVALUATE, LEARNER, OTHER
from treadle.runtime.trackers import Tracker

CHECKPOINT_SECONDS = 600
MAX_RESTARTS = 5  # of the learner, without getting further than before


@dataclass(frozen=True)
class Reporter:
    """Reads a domain's payloads."""

    metrics: Callable[[list[Group]], Metrics]  # with at least `reward`
    records: Callable[[list[Group], int], list[EpisodeRecord]]  # of a step
    codec: Codec
    diagnose: Callable[[Metrics], None]  # warns about a training step's line, or raises RunFailed
    diagnose_group: Callable[[Group], None] = lambda group: (
        None
    )  # the same for each group, as it ends
    diagnose_end: Callable[[], None] = lambda: None  # raises RunFailed if failures used up the data
    clip: Callable[[Group], bytes] = lambda group: (
        b""
    )  # a GIF of an evaluation's episode, if it was filmed
    is_over: Callable[[Metrics], bool] = lambda line: (
        False
    )  # whether a training step's line ends the run early


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def show_step(self, line: Metrics, records: list[EpisodeRecord]) -> None: ...

    def show_evaluation(self, step: int, metrics: Metrics) -> None: ...


@dataclass
class Training:
    settings: RunSettings
    total_steps: int
    loop: Loop
    folder: RunFolder
    eval_sets: Mapping[str, int]  # rows by name
    reporter: Reporter
    display: Display
    on_step: Callable[[Metrics], object] | None
    trackers: Sequence[Tracker] = ()
    was_ended: bool = False  # by `on_step`

    def __post_init__(self) -> None:
        keep_best = self.settings.keep_best
        self.exporter = Exporter(
            self.folder,
            self.loop.learner,
            Ranking.parse(keep_best) if self.eval_sets and keep_best != LAST else None,
            # A warm-up serves the stage after it, and need not raise the score by itself.
            may_keep_start=bool(keep_best) or not self.folder.is_earlier_stage,
            save_checkpoint=self._save,
            warn=self.display.warn,
        )
        self._line: Metrics = {}  # the last in metrics.jsonl
        self._last_evaluation: Metrics = {}  # that later ones can be compared with
        self._step_ended = self._saved_at = time.perf_counter()
        self._beginning = self._state()

    def restore(self) -> None:
        """Go to the folder's last checkpoint, if it has one. Nothing is written."""
        checkpoint = self.folder.checkpoints.latest()
        state = self.folder.checkpoints.state(checkpoint) if checkpoint else self._beginning
        self.loop.rollouts.abandon()
        self.loop.buffer.restore(state["buffer"], state["step"], self.reporter.codec)
        self.loop.learner.restore(checkpoint)
        self.loop.version, self.loop.updating = state["step"], False

    def rewind(self) -> None:
        """Forget what was logged after the checkpoint. A run that has trained nothing forgets its evaluation too."""
        for checkpoint, damage in self.folder.checkpoints.damaged().items():
            place = self.folder.checkpoints.set_aside(checkpoint)
            self.display.warn(
                f"The checkpoint {checkpoint.name} is damaged: {damage}. It is now {place}, and the run goes on from "
                f"step {self.loop.version}."
            )
        self.folder.rewind(self.loop.version or -1)
        self._line = next(reversed(self.folder.metrics.read()), {})
        self._last_evaluation = next(reversed(self.folder.evaluations()), {})

    def run(self) -> None:
        """Train to the end. When the learner is lost, go back to the last checkpoint."""
        furthest, restarts, loss = -1, 0, None
        while True:
            try:
                if loss:
                    self.restore()
                    self.rewind()
                    self.display.warn(
                        f"{loss} The learners were restarted from step {self.loop.version}."
                    )
                return self._train()
            except LearnerLost as error:
                loss, restarts = error, 1 if self.loop.version > furthest else restarts + 1
                furthest = max(furthest, self.loop.version)
                if restarts > MAX_RESTARTS:
                    raise RunFailed(
                        f"Stopped after {MAX_RESTARTS} restarts that got no further. {loss}\n{loss.traceback}"
                    ) from None

    def _train(self) -> None:
        self.loop.begin()
        try:
            if self._is_evaluation_due:  # a checkpoint comes before its step's evaluation
                self._evaluate()
            self._step_ended = time.perf_counter()
            while self.loop.version < self.total_steps:
                if not self._step():
                    self.total_steps = (
                        self.loop.version
                    )  # also for learners that have to start again
            self._evaluate()
        except LearnerLost:
            raise
        except (Exception, Interrupted) as error:
            # Where the weights may be half-changed, or the rollouts that a checkpoint needs are what failed,
            # the last checkpoint stands.
            can_save = isinstance(error, Interrupted) or self.loop.buffer.can_save(
                self.loop.version
            )
            if can_save and not self.loop.updating:
                with contextlib.suppress(LearnerLost):
                    self.exporter.finish(self._current_line())
            raise
        self.exporter.finish(self._current_line())

    def _step(self) -> bool:
        """Train one step, and say whether to go on."""
        batch, metrics = self.loop.step()
        self.loop.timeline.mark(LEARNER, OTHER)
        if not batch.groups:
            self._run_out(batch.dropped)
            return False
        step, now = self.loop.version, time.perf_counter()
        seconds, self._step_ended = now - self._step_ended, now
        line = {
            "step": step,
            **self.reporter.metrics(batch.ended),
            **metrics,
            "step_seconds": seconds,
        }
        if line["reward"] is None:  # no episode ended, so the latest that did still stand
            line["reward"] = self._line.get("reward")
        self._log(line := line | _drop_figures(batch.dropped))
        self.display.show_step(line, self._keep_episodes(batch.ended))
        self.reporter.diagnose(line)

        every = self.settings.checkpoint_every
        if step % every == 0 if every else now - self._saved_at >= CHECKPOINT_SECONDS:
            self._save()
        if self._is_evaluation_due:
            self._evaluate()
        self.was_ended = bool(self.on_step and self.on_step(dict(self._line)))
        return not (self.was_ended or self.reporter.is_over(line))

    def _run_out(self, dropped: list[Group]) -> None:
        """Account for the rows that were dropped after the last step."""
        if not dropped:
            return
        self.reporter.diagnose_end()
        counts = Counter(group.dropped for group in dropped)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
        if self.loop.version == 0:
            raise RunFailed(
                f"No row gave an episode to train on ({reasons}). See the warnings above."
            )
        self.display.say(
            f"The data ran out after step {self.loop.version}: its last rows were dropped ({reasons})."
        )
        self._write(
            {"step": self.loop.version}
            | {f"dropped_at_end/{reason}": n for reason, n in counts.items()}
        )
        self._keep_episodes(dropped)
        self.loop.buffer.settle()

    @property
    def _is_evaluation_due(self) -> bool:
        step, every = self.loop.version, self.settings.eval_every
        is_baseline = step in (0, self.folder.last_change().get("step"))
        return is_baseline or step == self.total_steps or bool(every and step % every == 0)

    def _current_line(self) -> Metrics:
        """Return the last step's metrics. If scoring has changed since, its evaluation is the one made after that."""
        change = self.folder.last_change()
        if change.get("step") != self.loop.version:
            return self._line or {"step": 0}
        of_training = {
            key: value for key, value in self._line.items() if not key.startswith("eval")
        }
        return of_training | {key: value for key, value in change.items() if key.startswith("eval")}

    def _evaluate(self) -> None:
        """Score the current version, unless that is done already, and export it if it is the best."""
        if self.eval_sets:
            started = time.perf_counter()
            if "eval_reward" not in self._current_line():
                self._score_held_out()
            self.exporter.consider(self._current_line())
            self._step_ended += time.perf_counter() - started

    def _score_held_out(self) -> None:
        started, step = time.perf_counter(), self.loop.version
        self.loop.timeline.mark(LEARNER, EVALUATE)
        self.loop.catch_up()
        results = {
            name: self.loop.rollouts.evaluate(name, rows, step, self.settings.group_timeout)
            for name, rows in self.eval_sets.items()
        }
        self.loop.rollouts.worker.sleep()  # or a warm cache would change the next step's rounding
        self.loop.timeline.mark(LEARNER, OTHER)
        ended = [group for groups in results.values() for group in groups]
        records = self._keep_episodes(ended)
        sets = {
            name: (self.reporter.metrics(groups), _rewards(groups, records))
            for name, groups in results.items()
        }
        metrics = evaluation_metrics(sets, self._last_evaluation)
        self._last_evaluation = metrics
        metrics["eval_seconds"] = time.perf_counter() - started
        change = self.folder.last_change()
        if (
            change.get("step") == step
        ):  # the step's own line may hold an evaluation from before the change
            self.folder.changes.extend_last(change, metrics)
        else:
            self._log({"step": step, **metrics})
        for clip in filter(None, map(self.reporter.clip, ended)):
            self.folder.keep_clip(step, clip)
        self.display.show_evaluation(step, metrics)

    def _log(self, metrics: Metrics) -> None:
        self._write(metrics)
        for tracker in self.trackers:
            tracker.log(
                metrics["step"], {k: v for k, v in metrics.items() if k != "step" and v is not None}
            )

    def _write(self, metrics: Metrics) -> None:
        if metrics["step"] == self._line.get("step"):
            self.folder.metrics.extend_last(self._line, metrics)
            self._line = self._line | metrics
        else:
            self.folder.metrics.append(metrics)
            self._line = metrics

    def _keep_episodes(self, groups: list[Group]) -> list[EpisodeRecord]:
        loop, records = self.loop, self.reporter.records(groups, self.loop.version)
        self.folder.episodes.add(records, self.settings.keep_episodes)
        self.folder.episodes.add_spans(loop.version, [*loop.timeline.drain(), *loop.worker_spans()])
        return records

    def _state(self) -> dict[str, Any]:
        """No generator has a state to save: every random choice derives from the seed and a place in the run."""
        return {
            "step": self.loop.version,
            "buffer": self.loop.buffer.state(self.loop.version, self.reporter.codec),
        }

    def _save(self) -> None:
        self.loop.timeline.mark(LEARNER, OTHER)
        self.loop.prepare_to_save()
        self.folder.flush()
        self.folder.checkpoints.save(
            self._state(), self.loop.learner.save, self.settings.keep_checkpoints
        )
        self.folder.keep_private()
        self._saved_at = time.perf_counter()


def _rewards(groups: list[Group], records: list[EpisodeRecord]) -> Rewards:
    by_row = defaultdict(list)
    for record in records:
        by_row[record.split, record.row].append(record.reward)
    return [by_row[group.lease.work.split, group.lease.work.row] for group in groups]


def _drop_figures(dropped: list[Group]) -> Metrics:
    """Their lengths show whether what is dropped differs from what is trained on."""
    metrics: Metrics = {}
    for reason in sorted({str(group.dropped) for group in dropped}):
        lengths = [group.length for group in dropped if group.dropped == reason]
        metrics |= {f"dropped/{reason}": len(lengths), f"dropped_length/{reason}": fmean(lengths)}
    return metrics
