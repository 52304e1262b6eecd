"""Decides when a run validates, when it stops, and which step's model it delivers.

Two things measure progress. Each step's training score is free, but noisy. The validation rows are
never trained on, but they are dear to score, so they are scored rarely.

Every decision follows from the scores so far, and none from a clock. So the rule has no state of
its own, and a resumed run takes the same steps. Changes are measured in standard errors, so the
scale of the reward does not matter.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, linear_regression, stdev
from typing import NamedTuple, Protocol

# The numbers of steps below are for steps of this many rows. With smaller steps they grow.
USUAL_ROWS_PER_STEP = 8
# A sparse reward may stay flat for long, so a run that has gained nothing goes on at least so far.
FLAT_START_STEPS = 80
# While the training score rises clearly over this many steps, validation waits.
RECENT_STEPS = 12
# It waits for at most this many of its intervals, since the training score can rise by overfitting.
MOST_INTERVALS = 4
# The interval grows with the run, to this share of the steps so far.
INTERVAL_SHARE = 1 / 6

# These are in standard errors. A possible rise is reason enough to go on, since stopping too early
# costs more than stopping too late.
POSSIBLE_RISE = 0.75
# One more right row makes one standard error, so it takes more to show a rise in validation.
POSSIBLE_VALIDATION_RISE = 1.25
CLEAR_CHANGE = 2.0
# After this many validations in a row that are clearly below the best, the run has overfitted.
WORSE_VALIDATIONS = 3

# These are shortfalls: the distance to the best reward, as a share of that reward or of the range
# of rewards, whichever is less.
NEARLY_SOLVED = 0.05
SOLVED = 0.0201
# The training score is averaged over this many steps for its shortfall.
SHORTFALL_STEPS = 8


class Patience(NamedTuple):
    """For how long no score may have risen, before a run stops."""

    # It applies up to this shortfall.
    shortfall: float
    steps: int
    # A long run has learned slowly, so it waits for this share of its steps, if that is more.
    share_of_run: float


# The more is left to gain, the longer a run waits for it.
PATIENCE = (Patience(0.04, 16, 1 / 5), Patience(0.25, 36, 1 / 3), Patience(math.inf, 50, 2 / 3))


class StopReason(StrEnum):
    """Why a run has stopped by itself."""

    SOLVED = "solved"
    NO_RISE = "no_rise"
    GOT_WORSE = "got_worse"


# What a verdict gives as the reason, if a run that was to stop by itself has met its limit first.
AT_LIMIT = "limit"
# The summary and the dashboard both say this.
WHY_CONTROL_STOPPED = {
    StopReason.SOLVED: "It stopped by itself, because validation had reached the threshold.",
    StopReason.NO_RISE: "It stopped by itself, because the return no longer rose.",
    AT_LIMIT: "It reached the most steps that a run takes unless its length is given.",
}


class RowScores(NamedTuple):
    """How the weights of one step scored on each row of a held-out set."""

    step: int
    rewards: Sequence[float]  # [rows]
    excess: float = 0.0  # how far they were over a limit that the delivered model has to keep

    @property
    def mean(self) -> float:
        """Return the mean over the rows."""
        return fmean(self.rewards)


@dataclass(frozen=True)
class Progress:
    """All that a run has measured, since its scoring last changed."""

    # The first one is of the weights that the run started with.
    validations: Sequence[RowScores]
    # By step, and more is better. A step that sampled nothing has no score.
    training: Mapping[int, float]


class ValidationRule(Protocol):
    """Says when a run validates, and when it stops."""

    def is_validation_due(self, progress: Progress, step: int) -> bool:
        """Say whether the weights of this step are worth validating."""

    def reason_to_stop(self, progress: Progress) -> StopReason | None:
        """Return why the run should stop at its latest validation, or None if it should go on."""


@dataclass(frozen=True)
class StoppingRule:
    """Says when to validate, and when there is nothing left to gain."""

    # The fewest steps from one validation to the next.
    interval: int
    rows_per_step: int = USUAL_ROWS_PER_STEP
    # The reward of a perfect episode, as far as the settings tell. Rewards may exceed it.
    full_marks: float = 1.0
    # False if the training score is not a reward, as when a run only imitates.
    trains_on_rewards: bool = True
    # Below 1 if most rows are right by guessing, so that each row shows that much less than usual.
    row_worth: float = 1.0

    def is_validation_due(self, progress: Progress, step: int) -> bool:
        """Say whether the weights of this step are worth scoring on the validation rows."""
        waited = step - progress.validations[-1].step
        interval = max(self.interval, INTERVAL_SHARE * (step - progress.validations[0].step))
        if waited < interval:
            return False
        # A loss goes on falling clearly long after the replies are right.
        if waited >= MOST_INTERVALS * interval or not self.trains_on_rewards:
            return True
        if self._training_shortfall(progress, step) <= NEARLY_SOLVED:
            return True
        since = step - self._steps(RECENT_STEPS)
        return trend(progress.training, since) < CLEAR_CHANGE

    def reason_to_stop(self, progress: Progress) -> StopReason | None:
        """Return why the run should stop at its latest validation, or None if it should go on."""
        if len(progress.validations) < 2:
            return None
        if self._is_solved(progress):
            return StopReason.SOLVED
        start, *_, latest = progress.validations
        steps_done = latest.step - start.step
        if steps_done < self._steps(FLAT_START_STEPS) and not _has_gained(progress):
            return None
        if _has_got_worse(progress.validations):
            return StopReason.GOT_WORSE

        shortfall = self._shortfall(progress, latest.mean)
        if self.trains_on_rewards:
            # The mean of the two is less noisy than either.
            shortfall = (shortfall + self._training_shortfall(progress, latest.step)) / 2
        patience = next(level for level in PATIENCE if shortfall <= level.shortfall)
        window = max(self._steps(patience.steps), patience.share_of_run * steps_done)
        if steps_done < window or _may_be_rising(progress, since=latest.step - window):
            return None
        return StopReason.NO_RISE

    def _is_solved(self, progress: Progress) -> bool:
        """Say whether next to every row gets the best reward.

        A few rows can all be right by luck, so the training rows or another validation must agree.
        """
        *_, previous, latest = progress.validations
        if max(latest.rewards) < self.full_marks:
            return False
        shortfall = self._unsolved(progress, latest)
        allowed = SOLVED * self.row_worth
        if shortfall <= allowed and self._training_shortfall(progress, latest.step) <= allowed:
            return True
        # The few validation rows may all be such that guessing gets them right.
        if self.row_worth < 1:
            return False
        # Scoring the same rows again proves little, if they are too few to hold a rare failure.
        if self.trains_on_rewards and len(latest.rewards) * allowed < 1:
            return False
        return shortfall + self._unsolved(progress, previous) <= allowed

    def _unsolved(self, progress: Progress, scores: RowScores) -> float:
        """Return a validation's shortfall, or its share of rows that fall short if that is more.

        Under partial credit, the mean can be near the best although many replies have a fault.
        """
        best, scale = self._best_and_scale(progress)
        falls_short = [best - reward > NEARLY_SOLVED * scale for reward in scores.rewards]
        return max(self._shortfall(progress, scores.mean), fmean(falls_short))

    def _training_shortfall(self, progress: Progress, step: int) -> float:
        since = step - self._steps(SHORTFALL_STEPS)
        recent = [score for at, score in progress.training.items() if since < at <= step]
        if not (recent and self.trains_on_rewards):
            return 1.0
        return self._shortfall(progress, fmean(recent))

    def _shortfall(self, progress: Progress, score: float) -> float:
        """Return how far a score is below the best reward, as a share of the rewards' scale."""
        best, scale = self._best_and_scale(progress)
        if scale == 0:
            return 0.0
        return (best - score) / scale

    def _best_and_scale(self, progress: Progress) -> tuple[float, float]:
        """Return the best reward, and the size of a difference between a bad reply and that."""
        seen = [reward for scores in progress.validations for reward in scores.rewards]
        if self.trains_on_rewards:
            seen += progress.training.values()
        highest = max(self.full_marks, *seen)
        # One large penalty must not make every other reward look high.
        scale = highest - min(seen)
        if highest != 0:
            scale = min(scale, abs(highest))
        return highest, scale

    def _steps(self, usual_steps: int) -> float:
        return usual_steps * max(1, USUAL_ROWS_PER_STEP / (self.rows_per_step * self.row_worth))


def best_validation(validations: Sequence[RowScores]) -> RowScores:
    """Return the validation with the highest mean, and of several such the latest.

    Under a limit, only those count that keep it, or else the one that comes nearest.
    """
    return max(validations, key=lambda scores: (-scores.excess, scores.mean, scores.step))


def step_to_deliver(validations: Sequence[RowScores]) -> int:
    """Return the latest step, which has learned most, unless it is clearly worse than the best."""
    best = best_validation(validations)
    latest = validations[-1]
    if paired_change(best, latest) < -CLEAR_CHANGE:
        return best.step
    return latest.step


def paired_change(before: RowScores, after: RowScores) -> float:
    """Return the change of the mean in standard errors, with each row compared with itself."""
    changes = [new - old for old, new in zip(before.rewards, after.rewards, strict=True)]
    if len(changes) < 2:
        return 0.0
    return _in_standard_errors(fmean(changes), stdev(changes) / math.sqrt(len(changes)))


def trend(scores: Mapping[int, float], since: float) -> float:
    """Return the slope of a line through the scores after step `since`, in standard errors."""
    steps = [step for step in scores if step > since]
    values = [scores[step] for step in steps]
    # Two points always lie on a line. Equal values would leave only rounding errors to measure.
    if len(steps) < 3 or min(values) == max(values):
        return 0.0
    slope, intercept = linear_regression(steps, values)
    squared_error = math.fsum((scores[step] - slope * step - intercept) ** 2 for step in steps)
    middle = fmean(steps)
    spread = math.fsum((step - middle) ** 2 for step in steps)
    return _in_standard_errors(slope, math.sqrt(squared_error / (len(steps) - 2) / spread))


def _in_standard_errors(value: float, standard_error: float) -> float:
    if value == 0:
        return 0.0
    if standard_error == 0:
        return math.copysign(math.inf, value)
    return value / standard_error


def _has_gained(progress: Progress) -> bool:
    start = progress.validations[0]
    return paired_change(start, best_validation(progress.validations)) > CLEAR_CHANGE


def _has_got_worse(validations: Sequence[RowScores]) -> bool:
    best = best_validation(validations)
    recent = validations[-WORSE_VALIDATIONS:]
    return all(paired_change(best, scores) < -CLEAR_CHANGE for scores in recent)


def _may_be_rising(progress: Progress, since: float) -> bool:
    """Say whether either score may have risen after step `since`."""
    if trend(progress.training, since) > POSSIBLE_RISE:
        return True
    *earlier, latest = progress.validations
    in_window = [scores for scores in earlier if scores.step >= since]
    reference = next(iter(in_window), earlier[-1])
    return paired_change(reference, latest) > POSSIBLE_VALIDATION_RISE
