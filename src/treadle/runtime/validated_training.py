"""Training in which validation rows choose the model, and decide when to stop.

The run's other held-out sets are its test rows. They are scored at the start and on the model that
is delivered, so they choose nothing, and their score is not flattered by the choice.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.runtime.evaluation import VALIDATION_PREFIX
from treadle.runtime.groups import VALIDATION, Metrics
from treadle.runtime.metrics.ranking import LAST, Ranking
from treadle.runtime.metrics.stopping import (
    Progress,
    RowScores,
    ValidationRule,
    best_validation,
    step_to_deliver,
)
from treadle.runtime.storage import atomic
from treadle.runtime.storage.export import Exporter
from treadle.runtime.training import Training

# This marks a validation that was made only because the run ended there.
AT_END = "at_end"


@dataclass(frozen=True)
class ValidationPlan:
    """What a run does with its validation rows."""

    rows: int
    rule: ValidationRule
    # False if the user has given the run's length.
    may_stop: bool
    # False if the user wants the model chosen by their own held-out sets.
    chooses_model: bool
    # The last step whose training score measures progress, and not how well rows are remembered.
    last_measured_step: float = math.inf
    # If so, the last step is delivered unless it is clearly worse than the best.
    prefers_latest: bool = True
    # How far a validated step's metrics are over a limit that the delivered model has to keep.
    excess: Callable[[Metrics], float] | None = None


class ValidatedTraining(Training):
    """Validates now and then, stops when the score no longer rises, and delivers the best model.

    All that it knows is read from the run's logs, which a resume rewinds.
    """

    def __init__(self, *arguments: Any, validation: ValidationPlan, **keywords: Any) -> None:
        """Take what `Training` takes, and the plan."""
        self._plan = validation
        super().__init__(*arguments, **keywords)
        # The validations since scoring last changed, and the steps of those that the rule chose.
        self._validations: list[RowScores] = []
        self._scheduled_steps: set[int] = set()
        self._training_scores: dict[int, float] = {}

    def rewind(self) -> None:
        """Forget what was logged after the restored checkpoint, and read what remains."""
        super().rewind()
        lines = self._folder.scores_by_row(VALIDATION)
        self._validations = [self._row_scores(line["step"], line["rewards"]) for line in lines]
        self._scheduled_steps = {line["step"] for line in lines if not line.get(AT_END)}
        self._training_scores = {}
        for line in self._folder.metrics.read():
            self._note_training_score(line)
        self._decide_whether_to_stop()

    def _row_scores(self, step: int, rewards: Sequence[float]) -> RowScores:
        if self._plan.excess is None:
            return RowScores(step, rewards)
        return RowScores(step, rewards, self._plan.excess(self._log.line_at(step)))

    def _make_exporter(self) -> Exporter:
        if not self._plan.chooses_model:
            return super()._make_exporter()
        return Exporter(
            self._folder,
            self._loop.learner,
            ranking=None,
            may_keep_start=False,
            save_checkpoint=self._save_checkpoint,
            warn=self._display.warn,
            holds_start=True,
        )

    # While the run trains

    def _evaluate_if_due(self) -> None:
        self._note_training_score(self._log.last_line)
        if not self._plan.chooses_model:
            super()._evaluate_if_due()
        elif self._loop.version == self._first_step:
            self._evaluate()
        if self._is_validation_due():
            self._validate(is_at_end=False)
        self._keep_weights_if_best()
        self._decide_whether_to_stop()

    @property
    def _first_step(self) -> int:
        """Return the step from which on scores can be compared."""
        return self._log.last_change.get("step", 0)

    @property
    def _is_validated(self) -> bool:
        return bool(self._validations) and self._validations[-1].step == self._loop.version

    @property
    def _progress(self) -> Progress:
        # A run that was ended early and resumed must decide as one that was not.
        scheduled = [scores for scores in self._validations if scores.step in self._scheduled_steps]
        return Progress(scheduled, self._training_scores)

    def _note_training_score(self, line: Metrics) -> None:
        if not self._first_step < line.get("step", 0) <= self._plan.last_measured_step:
            return
        score = _training_score(line)
        if score is not None and math.isfinite(score):
            self._training_scores[line["step"]] = score

    def _is_validation_due(self) -> bool:
        step = self._loop.version
        if self._is_validated:
            return False
        if not self._scheduled_steps:
            return True
        if self._plan.chooses_model and self._settings.eval_every:
            return step % self._settings.eval_every == 0
        return self._plan.rule.is_validation_due(self._progress, step)

    def _validate(self, *, is_at_end: bool) -> None:
        started_at = time.perf_counter()
        step = self._loop.version
        rewards = self._evaluator.validate(self._plan.rows, self._validations)
        if not self._validations:
            self._refuse_unknown_metric()
        self._folder.add_scores_by_row(step, VALIDATION, rewards, {AT_END: is_at_end})
        self._validations.append(self._row_scores(step, rewards))
        if not is_at_end:
            self._scheduled_steps.add(step)
        # The next step's time does not include this.
        self._step_started_at += time.perf_counter() - started_at

    def _refuse_unknown_metric(self) -> None:
        if self._plan.chooses_model and self._settings.keep_best not in (None, LAST):
            ranking = Ranking.parse(self._settings.keep_best)
            ranking.refuse_unknown_key(_as_evaluation(self._log.current_line()))

    def _decide_whether_to_stop(self) -> None:
        self.stop_reason = None
        if self._plan.may_stop and self._loop.version in self._scheduled_steps:
            self.stop_reason = self._plan.rule.reason_to_stop(self._progress)

    def _keep_weights_if_best(self) -> None:
        """Save weights that have just been validated as the best, to go back to them later."""
        if not self._is_validated or self._best_step() != self._loop.version:
            return
        if self._loop.version == 0:
            with self._saving():
                self._exporter.set_start_aside(self._log.current_line())
            return
        self._save_checkpoint()
        if self._folder.start.exists():
            atomic.remove_folder(self._folder.start)

    def _best_step(self) -> int | None:
        candidates = self._candidates()
        if not candidates:
            return None
        if not self._settings.keep_best:
            return best_validation(candidates).step

        ranking = Ranking.parse(self._settings.keep_best)
        least_excess = min(scores.excess for scores in candidates)
        allowed = [scores for scores in candidates if scores.excess == least_excess]
        lines = [_as_evaluation(self._log.line_at(scores.step)) for scores in allowed]
        best = lines[0]
        for line in lines[1:]:
            if not ranking.can_rank(best) or ranking.beats(line, best):
                best = line
        return best["step"]

    def _candidates(self) -> list[RowScores]:
        """Return the validations whose weights may be delivered in place of the last ones."""
        if not self._plan.chooses_model or self._settings.keep_best == LAST:
            return []
        return [scores for scores in self._validations if scores.step or self._may_keep_start]

    def _chosen_step(self) -> int | None:
        """Return the validated step to deliver, or None if the last step is delivered anyway."""
        candidates = self._candidates()
        if self._settings.keep_best or not candidates or not self._plan.prefers_latest:
            return self._best_step()
        return step_to_deliver(candidates)

    # When the run ends

    def _evaluate_at_end(self) -> None:
        if not self._plan.chooses_model:
            super()._evaluate_at_end()
            return
        if not self._is_validated:
            self._validate(is_at_end=True)
            self._keep_weights_if_best()
        if self._earlier_step_to_deliver() is None:
            self._evaluate()

    def _earlier_step_to_deliver(self) -> int | None:
        """Return the chosen step if it is not the last, and its weights are still there."""
        step = self._chosen_step()
        if step is None or step == self._loop.version:
            return None
        if step == 0 and self._folder.start.exists():
            return step
        if self._folder.checkpoints.of_step(step):
            return step
        return None

    def _deliver(self) -> None:
        step = self._earlier_step_to_deliver()
        if step is None:
            if self._chosen_step() not in (None, self._loop.version):
                self._display.warn(
                    f"Step {self._chosen_step()} validated best, but its checkpoint is gone or "
                    "damaged. The last step is delivered in its place."
                )
            super()._deliver()
            return

        self._save_checkpoint()
        last_step = self._loop.version
        if step == 0:
            self._exporter.export_start(last_step)
        elif not self._is_delivered(step):
            self._go_back_and_test(step)
            self._exporter.export(self._log.line_at(step), last_step)

    def _go_back_and_test(self, step: int) -> None:
        """Give the learner an earlier step's weights, and score those. No step may follow this."""
        self._display.say(f"Going back to step {step}, which validated better than the last.")
        loop = self._loop
        loop.rollouts.abandon()
        loop.learner.restore(self._folder.checkpoints.of_step(step))
        if "eval_reward" in self._log.line_at(step):
            return
        # Under their old number, a worker that has a later version could do without these weights.
        version = loop.version + 1
        loop.placement.publish(loop.learner, version)
        loop.rollouts.worker.refresh_weights()
        self._evaluator.evaluate_step(step, version)

    def _is_delivered(self, step: int) -> bool:
        record = self._folder.model_metrics()
        is_tested = "eval_reward" in record and self._folder.has_current_scoring(record)
        return is_tested and record["step"] == step

    def _save_unfinished(self) -> None:
        """Save the run, and do not replace a delivered model by one that has validated worse."""
        step = self._chosen_step()
        if step is not None and step != self._validations[-1].step and self._is_delivered(step):
            self._save_checkpoint()
        else:
            super()._save_unfinished()


def _training_score(line: Metrics) -> float | None:
    """Return how well a step's own rows went, where more is better."""
    # Only a run that imitates reports a loss.
    if line.get("loss") is not None:
        return -line["loss"]
    # A language run counts its new episodes as rollouts. In a control run all are new.
    if not line.get("rollouts", line.get("episodes")):
        return None
    return line.get("row_reward", line["reward"])


def _as_evaluation(line: Metrics) -> Metrics:
    """Return a step's validation under the keys of an evaluation, which `keep_best` names."""
    evaluation = {"step": line["step"]}
    for key, value in line.items():
        if key.startswith(VALIDATION_PREFIX):
            evaluation["eval_" + key.removeprefix(VALIDATION_PREFIX)] = value
    return evaluation
