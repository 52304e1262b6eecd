"""Decides when a control run validates, and when it has nothing left to gain.

As for language models, every decision follows from the scores so far, so a resumed run takes the
same steps.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, variance

from treadle.algorithms.statistics import standard_error
from treadle.control.costs import MARGIN
from treadle.runtime.metrics.stopping import (
    CLEAR_CHANGE,
    INTERVAL_SHARE,
    Progress,
    RowScores,
    StopReason,
    best_validation,
    paired_change,
)

# A gain counts if it is this share of the return's size, or of all that was gained if that is less.
MATERIAL_GAIN = 0.02
FEWEST_SCORES = 8  # from which a trend is told


@dataclass(frozen=True)
class ControlStoppingRule:
    """Stops a run that has solved its task, or whose return no longer rises."""

    interval: int  # the fewest steps from one validation to the next
    least_steps: int  # before a run may be taken to have stalled
    threshold: float | None  # the return that counts as solving the task

    def is_validation_due(self, progress: Progress, step: int) -> bool:
        """Say whether the weights of this step are to play the validation episodes."""
        steps_done = step - progress.validations[0].step
        waited = step - progress.validations[-1].step
        return waited >= max(self.interval, INTERVAL_SHARE * steps_done)

    def reason_to_stop(self, progress: Progress) -> StopReason | None:
        """Return why the run should stop at its latest validation, or None if it should go on."""
        validations = progress.validations
        if len(validations) < 2:
            return None
        *earlier, latest = validations
        best_earlier = best_validation(earlier)
        # A threshold is often well below the best return, so a run goes on while it gains clearly.
        if self._solves(best_earlier) and not _is_clearly_better(latest, best_earlier):
            return StopReason.SOLVED

        # The untrained policy may keep a limit by doing nothing, which is no reason to stop.
        if all(scores.excess > 0 for scores in validations[1:]):
            return None
        best = best_validation(validations)
        steps_done = latest.step - validations[0].step
        # A plateau below a known threshold is worth waiting on for longer.
        patience = 1 if self.threshold is None else 2
        if steps_done < patience * self.least_steps or is_rising(progress.training):
            return None
        before_last_quarter = [old for old in earlier if old.step < latest.step - steps_done / 4]
        if before_last_quarter and _is_clearly_better(best, best_validation(before_last_quarter)):
            return None
        return StopReason.NO_RISE

    def _solves(self, scores: RowScores) -> bool:
        """Say whether a validation is within any cost limit, and clearly reaches the threshold."""
        if self.threshold is None or scores.excess > 0:
            return False
        return scores.mean - MARGIN * standard_error(scores.rewards) >= self.threshold


def _is_clearly_better(later: RowScores, earlier: RowScores) -> bool:
    if later.excess != earlier.excess:
        return later.excess < earlier.excess
    is_material = later.mean - earlier.mean > MATERIAL_GAIN * abs(earlier.mean)
    return is_material and paired_change(earlier, later) > CLEAR_CHANGE


def is_rising(returns: Mapping[int, float]) -> bool | None:
    """Say whether the last quarter of these returns, by step, is above the quarter before it.

    The gain must be clear of the noise, and large enough to matter. Too few returns give None.
    """
    values = [returns[step] for step in sorted(returns)]
    if len(values) < FEWEST_SCORES:
        return None
    quarter = len(values) // 4
    last = values[-quarter:]
    previous = values[-2 * quarter : -quarter]
    gain = fmean(last) - fmean(previous)
    # Differences of neighbours measure the noise alone, where a variance would hold the trend too.
    recent = previous + last
    noise_variance = variance(new - old for old, new in pairwise(recent)) / 2
    gain_error = math.sqrt(2 * noise_variance / quarter)
    scale = min(abs(fmean(last)), abs(fmean(last) - values[0]))
    return gain > max(CLEAR_CHANGE * gain_error, MATERIAL_GAIN * scale)
