"""Rows in the order of time, and the places at which one does not follow from the one before.

The rows between two such places are a *stretch*. Leaving a row out cuts its stretch in two.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from treadle.control.logs.numbers import SENTINEL
from treadle.control.logs.row_errors import counted, refuse_rows
from treadle.control.logs.steps import LoggedSteps
from treadle.errors import UserError

MOST_BAD_ROWS = 0.5  # as a share. With more, the columns are probably not the ones that were meant
SHOWN_REASONS = 4
NO_PREVIOUS_ROW = "it starts a stretch, so its previous values are unknown"


@dataclass(frozen=True)
class OrderedSteps:
    """Steps in the order in which they happened."""

    steps: LoggedSteps
    # These are [rows]. Each says what comes after its row.
    is_gap: np.ndarray  # rows of its episode are missing
    is_restart: np.ndarray  # a new episode begins, which only the time shows
    is_open: np.ndarray  # the record stops
    durations: np.ndarray  # the time until the next row, in usual steps. It is 1 where unknown
    starts_after_gap: bool = False  # the very first rows are left out
    is_by_time: bool = False  # otherwise the rows stand as they were given
    usual_step: float | None = None  # in seconds, if the times have a known unit
    warnings: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # numbers of rows, by the reason

    @classmethod
    def as_given(cls, steps: LoggedSteps) -> "OrderedSteps":
        """Take a table's rows to follow each other, up to the last one."""
        never = np.zeros(len(steps), bool)
        is_last = np.arange(len(steps)) == len(steps) - 1
        durations = np.ones(len(steps))
        return cls(steps, is_gap=never, is_restart=never, is_open=is_last, durations=durations)

    @property
    def is_cut(self) -> np.ndarray:
        """Say for each row whether the times show that the row below does not follow from it."""
        return self.is_gap | self.is_restart | self.is_open

    def without(self, reasons: np.ndarray) -> "OrderedSteps":
        """Leave out each row whose reason is not "", and mark its place as a gap."""
        is_left_out = reasons != ""
        if not is_left_out.any():
            return self
        left_out = self.left_out + Counter(reasons[is_left_out].tolist())
        kept = np.flatnonzero(~is_left_out)
        if len(kept) == 0:
            raise UserError(
                f"No row of {self.steps.name} is left: {describe_reasons(left_out)}. "
                "Check columns and only_rows."
            )
        precedes_left_out = np.append(is_left_out[1:], False)
        return replace(
            self,
            steps=self.steps.take(kept),
            is_gap=(self.is_gap | precedes_left_out)[kept],
            is_restart=self.is_restart[kept],
            is_open=self.is_open[kept],
            durations=self.durations[kept],
            starts_after_gap=self.starts_after_gap or bool(is_left_out[0]),
            left_out=left_out,
        )


def describe_reasons(left_out: Counter[str]) -> str:
    """Return the most common reasons for leaving rows out, each with its number of rows."""
    common = left_out.most_common(SHOWN_REASONS)
    phrases = [f"{count:,} where {reason}" for reason, count in common]
    others = left_out.total() - sum(count for _, count in common)
    if others:
        phrases.append(f"{others:,} for other reasons")
    return "; ".join(phrases)


def without_unwanted_rows(ordered: OrderedSteps) -> OrderedSteps:
    """Leave out the rows that `only_rows` excludes, and then those that have a bad cell."""
    ordered = replace(ordered, warnings=ordered.warnings + _lost_end_warnings(ordered.steps))
    ordered = ordered.without(ordered.steps.unmet_conditions)
    steps = ordered.steps
    is_bad = steps.bad_cells != ""
    if not is_bad.any():
        return ordered

    refuse_rows(
        steps.place,
        is_bad & steps.terminated,
        "the task ends here, and a reading is empty or no number, or is one such as -9999. "
        "Fill it in, or the end cannot be learned.",
    )
    reasons = describe_reasons(Counter(steps.bad_cells[is_bad].tolist()))
    first = np.flatnonzero(is_bad)[0]
    has_good_step = (~is_bad[:-1] & ~is_bad[1:]).any()
    if is_bad.mean() > MOST_BAD_ROWS or not has_good_step:
        raise UserError(
            f"{steps.place(first)}: {steps.bad_cells[first]}, and too many rows have such a bad "
            f"cell: {reasons}. Name other columns, or choose the good rows with only_rows. "
            "If values are logged only when they change, export them at a fixed interval."
        )
    warning = (
        f"Left out {counted(int(is_bad.sum()), 'row')} with a bad cell, and cut the log "
        f"there: {reasons}. The first is {steps.place(first)}."
    )
    warnings = [*ordered.warnings, warning, *_sentinel_warnings(steps)]
    return replace(ordered.without(steps.bad_cells), warnings=warnings)


def _sentinel_warnings(steps: LoggedSteps) -> list[str]:
    """Name the numbers that were left out, since that is a guess which the user should see."""
    rows = [row for row, reason in enumerate(steps.bad_cells) if reason.endswith(SENTINEL)]
    if not rows:
        return []
    reasons = Counter(reason.removesuffix(SENTINEL) for reason in steps.bad_cells[rows])
    return [
        "Some numbers lie far outside their columns, and are taken for missing values: "
        f"{describe_reasons(reasons)}. The first is {steps.place(rows[0])}. "
        "If they are true: --set keep_sentinels=true"
    ]


def _lost_end_warnings(steps: LoggedSteps) -> list[str]:
    """Warn if `only_rows` hides the task's ends, as it does where a trip changes the mode."""
    lost = np.flatnonzero(steps.terminated & (steps.unmet_conditions != ""))
    if len(lost) == 0:
        return []
    return [
        f"only_rows leaves out {counted(len(lost), 'row')} in which the task ends, of "
        f"{steps.terminated.sum():,}. The policy cannot learn what leads to those ends. "
        f"The first is {steps.place(lost[0])}."
    ]


def with_previous_values(ordered: OrderedSteps) -> OrderedSteps:
    """Move the columns that are called `previous NAME` down by a row.

    The first row of a stretch has no row before it, so it is left out.
    """
    steps = ordered.steps
    if not any(is_previous.any() for is_previous in steps.is_previous.values()):
        return ordered
    observations = {}
    for key, values in steps.observations.items():
        observations[key] = np.where(steps.is_previous[key], np.roll(values, 1, axis=0), values)

    is_last = (steps.ended | ordered.is_cut)[:-1] | (np.diff(steps.episodes) != 0)
    reasons = np.full(len(steps), "", object)
    reasons[np.append(True, is_last)] = NO_PREVIOUS_ROW
    return replace(ordered, steps=replace(steps, observations=observations)).without(reasons)
