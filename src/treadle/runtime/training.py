"""What happens around the loop's steps: logging, evaluation, checkpoints, recovery and stopping."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from treadle.errors import Interrupted, LearnerLost, RunFailed
from treadle.runtime.evaluation import HeldOutEvaluator
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.metrics.ranking import LAST, Ranking
from treadle.runtime.metrics.stopping import StopReason
from treadle.runtime.metrics.timeline import CHECKPOINT, LEARNER, OTHER
from treadle.runtime.reporting import Display, Reporter, RunLog
from treadle.runtime.settings import RunSettings
from treadle.runtime.storage.export import Exporter
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.trackers import Tracker

CHECKPOINT_SECONDS = 600
# The run gives up when the learner has been restarted this often without getting further.
MAX_RESTARTS = 5


class Training:
    """Steps the loop until the run ends, and keeps the run folder in step with it."""

    def __init__(
        self,
        settings: RunSettings,
        loop: Loop,
        folder: RunFolder,
        *,
        total_steps: int,
        eval_sets: Mapping[str, int],
        reporter: Reporter,
        display: Display,
        on_step: Callable[[Metrics], object] | None,
    ) -> None:
        """Take the run's parts. `eval_sets` has the number of rows in each held-out set."""
        self._settings = settings
        self._loop = loop
        self._folder = folder
        self._total_steps = total_steps
        self._reporter = reporter
        self._display = display
        self._on_step = on_step
        self._log = RunLog(folder, loop, reporter, keep_episodes=settings.keep_episodes)
        self._evaluator = HeldOutEvaluator(
            eval_sets, loop, folder, self._log, reporter, display, timeout=settings.group_timeout
        )
        # A warm-up serves the stage after it, and need not raise the score by itself.
        self._may_keep_start = bool(settings.keep_best) or not folder.is_earlier_stage
        self._exporter = self._make_exporter()
        # Only `ValidatedTraining` stops by itself.
        self.stop_reason: StopReason | None = None
        # True once `on_step` has asked for the run to end.
        self.was_ended = False
        # Why the run has finished before its last step, unless `stop_reason` says so.
        self.why_ended = ""
        self._is_saving = False
        # The time that was spent on saving since the last step.
        self._saving_seconds = 0.0
        self._step_started_at = time.perf_counter()
        self._saved_at = time.perf_counter()
        self._initial_state = self._state()

    def _make_exporter(self) -> Exporter:
        ranking = None
        if self._evaluator.eval_sets and self._settings.keep_best != LAST:
            ranking = Ranking.parse(self._settings.keep_best)
        return Exporter(
            self._folder,
            self._loop.learner,
            ranking,
            may_keep_start=self._may_keep_start,
            save_checkpoint=self._save_checkpoint,
            warn=self._display.warn,
        )

    def run(self, trackers: Sequence[Tracker] = ()) -> None:
        """Train to the end. When the learner is lost, go back to the last checkpoint."""
        self._log.copy_to(trackers)
        furthest_step = -1
        restarts = 0
        failure: LearnerLost | None = None
        while True:
            try:
                if failure is not None:
                    self._restart_after(failure)
                self._train()
                return
            except LearnerLost as error:
                failure = error
                if self._loop.version > furthest_step:
                    furthest_step = self._loop.version
                    restarts = 0
                restarts += 1
                if restarts > MAX_RESTARTS:
                    raise RunFailed(
                        f"Stopped after {MAX_RESTARTS} restarts that got no further. "
                        f"{failure}\n{failure.traceback}"
                    ) from None

    def _train(self) -> None:
        self.why_ended = ""
        self._note_best_steps()
        self._loop.begin()
        try:
            # A checkpoint is saved before its step's evaluation, which may therefore be missing.
            self._evaluate_if_due()
            self._step_started_at = time.perf_counter()
            while self._loop.version < self._total_steps and not self.stop_reason:
                goes_on = self._step()
                if not goes_on:
                    # This also holds for a learner that has to start again from a checkpoint.
                    self._total_steps = self._loop.version
            self._evaluate_at_end()
        except LearnerLost:
            raise
        except (Exception, Interrupted) as error:
            self._save_after(error)
            raise
        with self._saving():
            self._deliver()
        self._log.add_timeline()

    def _deliver(self) -> None:
        """Save the finished run, and leave its model in the folder."""
        self._exporter.finish(self._log.current_line())

    def _step(self) -> bool:
        """Train one step, do what is due after it, and say whether to go on."""
        batch, loop_metrics = self._loop.step()
        self._loop.timeline.mark(LEARNER, OTHER)
        if not batch.groups:
            self._account_for_last_rows(batch.dropped)
            self.why_ended = "the data ran out"
            return False

        ended_at = time.perf_counter()
        line = {"step": self._loop.version, **self._reporter.metrics(batch.ended), **loop_metrics}
        line["step_seconds"] = ended_at - self._step_started_at
        line["checkpoint_seconds"] = self._saving_seconds
        self._saving_seconds = 0.0
        line |= _drop_metrics(batch.dropped)
        self._step_started_at = ended_at
        if line["reward"] is None:
            # No episode ended in this step, so the latest that did still stand.
            line["reward"] = self._log.last_line.get("reward")
        self._log.add_metrics(line)
        self._display.show_step(line, self._log.add_episodes(batch.ended))
        self._reporter.diagnose(line)
        self._log.note_conditions()

        if self._is_checkpoint_due():
            self._save_checkpoint()
        self._evaluate_if_due()
        if self._on_step is not None:
            self.was_ended = bool(self._on_step(dict(self._log.last_line)))
        if self.was_ended:
            self.why_ended = "ended by on_step"
        elif self._reporter.is_over(line):
            self.why_ended = "ended by the fault that its last warning names"
        return not self.why_ended

    def _account_for_last_rows(self, dropped: list[Group]) -> None:
        """Report the rows that were dropped after the last step, when the data ran out."""
        if not dropped:
            return
        self._reporter.diagnose_end()
        step = self._loop.version
        counts = Counter(group.dropped for group in dropped)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
        if step == 0:
            raise RunFailed(
                f"No row gave an episode to train on ({reasons}). See the warnings above."
            )
        self._display.say(
            f"The data ran out after step {step}: its last rows were dropped ({reasons})."
        )
        metrics = {f"dropped_at_end/{reason}": count for reason, count in counts.items()}
        self._log.write_metrics({"step": step, **metrics})
        self._log.add_episodes(dropped)
        self._loop.buffer.settle()

    def _evaluate_if_due(self) -> None:
        if self._is_evaluation_due():
            self._evaluate()

    def _evaluate_at_end(self) -> None:
        self._evaluate()

    def _is_evaluation_due(self) -> bool:
        step = self._loop.version
        # The start is scored, and so is the step at which a resume changed the scoring.
        if step in (0, self._log.last_change.get("step"), self._total_steps):
            return True
        return self._settings.eval_every > 0 and step % self._settings.eval_every == 0

    def _evaluate(self) -> None:
        """Score the current version, unless that is done, and export it if it is the best."""
        if not self._evaluator.eval_sets:
            return
        started_at = time.perf_counter()
        if "eval_reward" not in self._log.current_line():
            self._evaluator.evaluate()
        # The next step's time does not include this.
        self._step_started_at += time.perf_counter() - started_at
        with self._saving():
            self._exporter.consider(self._log.current_line())

    def _is_checkpoint_due(self) -> bool:
        if self._settings.checkpoint_every:
            return self._loop.version % self._settings.checkpoint_every == 0
        return time.perf_counter() - self._saved_at >= CHECKPOINT_SECONDS

    def _save_checkpoint(self) -> None:
        self._loop.prepare_to_save()
        with self._saving():
            self._folder.flush()
            self._folder.checkpoints.save(
                self._state(),
                self._loop.learner.save,
                self._settings.keep_checkpoints,
                self._best_step(),
            )
            self._folder.keep_private()
        self._saved_at = time.perf_counter()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Count a block that may save a checkpoint or a model as that, and not as a step's time."""
        if self._is_saving:
            yield
            return
        self._is_saving = True
        started_at = time.perf_counter()
        try:
            with self._loop.timeline.during(LEARNER, CHECKPOINT):
                yield
        finally:
            self._is_saving = False
        seconds = time.perf_counter() - started_at
        self._saving_seconds += seconds
        self._step_started_at += seconds
        self._note_best_steps()

    def _note_best_steps(self) -> None:
        """Tell the log which steps' models are delivered or may be."""
        steps = (self._folder.model_metrics().get("step"), self._best_step())
        self._log.best_steps = [step for step in steps if step is not None]

    def _best_step(self) -> int | None:
        """Return a step whose checkpoint has to stay, since the run may go back to it."""
        return None

    def _state(self) -> dict[str, Any]:
        """Return what a checkpoint holds besides the learner's tensors.

        No random generator is among it: every draw follows from the seed and a place in the run.
        """
        version = self._loop.version
        return {"step": version, "buffer": self._loop.buffer.state(version, self._reporter.codec)}

    def _save_after(self, error: BaseException) -> None:
        """Keep what was learned before an error. If that is unsafe, the last checkpoint stands."""
        if self._loop.is_updating:
            return  # the weights may be half changed
        # A checkpoint may have to wait for more rollouts, and those may be what has failed.
        needs_rollouts = not self._loop.buffer.can_save(self._loop.version)
        if needs_rollouts and not isinstance(error, Interrupted):
            return
        self._loop.timeline.mark(LEARNER, OTHER)
        with contextlib.suppress(LearnerLost), self._saving():
            self._save_unfinished()
        self._log.note_conditions()
        self._log.add_timeline()

    def _save_unfinished(self) -> None:
        self._exporter.finish(self._log.current_line())

    def restore(self) -> None:
        """Go to the folder's last checkpoint, if it has one. Nothing is written."""
        checkpoint = self._folder.checkpoints.latest()
        state = self._initial_state
        if checkpoint is not None:
            state = self._folder.checkpoints.state(checkpoint)
        self._loop.restore(state["step"], state["buffer"], self._reporter.codec, checkpoint)

    def rewind(self) -> None:
        """Set damaged checkpoints aside, and forget what was logged after the restored one."""
        checkpoints = self._folder.checkpoints
        for checkpoint, damage in checkpoints.damaged().items():
            place = checkpoints.set_aside(checkpoint)
            self._display.warn(
                f"The checkpoint {checkpoint.name} is damaged: {damage}. It is now {place}, and "
                f"the run goes on from step {self._loop.version}."
            )
        self._log.rewind()

    def _restart_after(self, failure: LearnerLost) -> None:
        self.restore()
        self.rewind()
        self._display.warn(f"{failure} The learners were restarted from step {self._loop.version}.")


def _drop_metrics(dropped: list[Group]) -> Metrics:
    """Count dropped groups by reason. Their lengths show if they differ from those trained on."""
    metrics: Metrics = {}
    for reason in sorted({str(group.dropped) for group in dropped}):
        lengths = [group.length for group in dropped if group.dropped == reason]
        metrics[f"dropped/{reason}"] = len(lengths)
        metrics[f"dropped_length/{reason}"] = fmean(lengths)
    return metrics
