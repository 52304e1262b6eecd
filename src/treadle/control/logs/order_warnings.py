"""Tells the user what putting a log in order has changed, and what is doubtful about the result."""

import numpy as np

from treadle.control.logs.columns import TIME
from treadle.control.logs.ordering import RowOrder
from treadle.control.logs.row_errors import counted
from treadle.control.logs.steps import LoggedSteps
from treadle.control.logs.times import Times, time_label

KEEP_ORDER = "To take the rows as they stand: --set columns.time=[]"
MANY_GAPS = 0.1  # as a share of the rows


def order_warnings(steps: LoggedSteps, order: RowOrder, times: Times) -> list[str]:
    """Return all that there is to say about an order. `steps` are in their original order."""
    label = time_label(steps.columns[TIME])
    return [
        *_about_moved_rows(steps, order, label),
        *_about_cuts(steps, order, times, label),
        *_about_doubts(steps, order, label),
        *_about_uneven_steps(steps, order, times),
    ]


def _about_moved_rows(steps: LoggedSteps, order: RowOrder, label: str) -> list[str]:
    warnings = []
    if order.was_reversed:
        warnings.append(
            f"The rows of {steps.name} were newest first by {label}, "
            "and are now in the order of time."
        )
    if order.was_shuffled or order.was_merged:
        warnings.append(
            f"The rows of {steps.name} were out of order, and are now sorted by {label}."
        )
    if order.was_interleaved:
        warnings.append(
            f"The episodes of {steps.name} were mixed, "
            f"and each is now followed by itself through {label}."
        )
    if len(order.duplicates) > 0:
        warnings.append(
            f"Left out {counted(len(order.duplicates), 'duplicate')} with the time and the values "
            f"of another row, such as {steps.place(order.duplicates[0])}."
        )
    return warnings


def _about_cuts(steps: LoggedSteps, order: RowOrder, times: Times, label: str) -> list[str]:
    warnings = []
    before_gaps = order.rows[order.is_gap]
    if len(before_gaps) > 0:
        period = _time_text(order.period, times)
        warnings.append(
            f"Cut at {counted(len(before_gaps), 'gap')} in {label}, whose usual step is {period}. "
            f"The first is after {steps.place(before_gaps[0])}."
        )
    before_restarts = order.rows[order.is_restart]
    if len(before_restarts) > 0:
        if times.is_dated:
            cause = "goes back, as when a clock is changed"
        else:
            cause = "starts again, as a new episode"
        warnings.append(
            f"Cut at {counted(len(before_restarts), 'place')} where {label} {cause}. "
            f"The first is after {steps.place(before_restarts[0])}."
        )
    return warnings


def _about_doubts(steps: LoggedSteps, order: RowOrder, label: str) -> list[str]:
    warnings = []
    if order.is_coarse:
        warnings.append(
            f"Most rows of {steps.name} share their {label} with another. "
            "They are taken for successive steps under a coarse clock. "
            "If they are from several machines, add a column 'episode' that tells which."
        )
    elif len(order.clashes) > 0:
        warnings.append(
            f"{counted(len(order.clashes), 'row')} have the same {label} as another row but other "
            f"values, such as {steps.place(order.clashes[0])}. "
            "Their order is unknown, so they are left out, and the log is cut there."
        )
    if np.count_nonzero(order.is_gap) > max(2, MANY_GAPS * len(order.rows)):
        warnings.append(
            f"The rows of {steps.name} are unevenly spaced in {label}: "
            f"{order.is_gap.mean():.0%} are followed by a gap, where the log is cut. "
            "If each action held until the next row, raise --longest-step from "
            f"{order.longest_step:.6g}. {KEEP_ORDER}"
        )
    return warnings


def _about_uneven_steps(steps: LoggedSteps, order: RowOrder, times: Times) -> list[str]:
    # Next observations would show a missing row, so with them nothing has to be assumed.
    if order.is_even or order.is_coarse or steps.next_observations:
        return []
    return [
        f"The steps of {steps.name} are uneven. Each action is taken to hold until the next row, "
        f"for up to {_time_text(order.longest_step, times)}, and its step is discounted by its "
        "duration. If rows are missing instead, lower --longest-step."
    ]


def _time_text(time: float, times: Times) -> str:
    if times.in_seconds:
        return f"{time:.6g} s"
    return f"{time:.6g}"
