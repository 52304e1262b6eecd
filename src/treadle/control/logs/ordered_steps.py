"""Applies the order of time to tables: which are one record, when their times cannot be trusted, and what to tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from treadle.control.logs.columns import AMBIGUOUS_TIME_NAMES, COUNTER_NAMES, TIME
from treadle.control.logs.log import refuse
from treadle.control.logs.ordering import Order, find_order, regularity
from treadle.control.logs.steps import Steps
from treadle.control.logs.tables import Table
from treadle.control.logs.times import DAY, DAY_FIRST, MONTH_FIRST, REMEDY, Times, read_times
from treadle.errors import UserError

KEEP_ORDER = "To take the rows as they stand: --set columns.time=[]"
MANY_GAPS = 0.1  # of the rows


class Timed(NamedTuple):
    """One table's steps, with their times if it has any."""

    steps: Steps
    times: Times | None
    machine_column: str | None  # one that tells apart rows with the same time


@dataclass(frozen=True)
class Timeline:
    """Steps in their order. The flags are [rows], and each speaks of what comes after its row."""

    steps: Steps
    is_gap: np.ndarray  # rows of its episode are missing
    is_restart: np.ndarray  # a new episode, known only by its time
    is_open: np.ndarray  # the record stops
    is_by_time: bool = False
    warnings: list[str] = field(default_factory=list)  # of what was done, and of what is doubtful

    @classmethod
    def as_given(cls, steps: Steps, warnings: Sequence[str] = ()) -> "Timeline":
        never = np.zeros(len(steps), bool)
        return cls(
            steps, never, never, np.arange(len(steps)) == len(steps) - 1, warnings=list(warnings)
        )


def timed(table: Table, steps: Steps, *, is_chosen: bool) -> Timed:
    """`is_chosen` says that the user named the time's column."""
    times = read_times(table, steps.columns[TIME]) if TIME in steps.columns else None
    if times is None:
        if is_chosen and TIME in steps.columns:
            raise UserError(f"{table.name}: {_label(steps)} holds no times. {REMEDY}")
        return Timed(steps, None, None)
    values = next(iter(times.readings.values()))
    counted = None if is_chosen else _counted_instead(table, steps, values)
    return counted or Timed(steps, times, _machine_column(table, steps, values))


def _counted_instead(table: Table, steps: Steps, times: np.ndarray) -> Timed | None:
    """The wall clock beside a simulation rises unevenly, and its pauses lose no row. A column of steps tells better."""
    used = {name for names in steps.columns.values() for name in names}
    counter = next(
        (name for name in COUNTER_NAMES if name in table.columns and name not in used), None
    )
    if counter is None or (np.diff(times) < 0).any() or _is_even(times):
        return None
    counts = read_times(table, [counter])
    if counts is None or not _is_even(next(iter(counts.readings.values()))):
        return None
    return Timed(replace(steps, columns={**steps.columns, TIME: [counter]}), counts, None)


def _is_even(times: np.ndarray) -> bool:
    _, is_regular = regularity(np.diff(times))
    return is_regular


def _machine_column(table: Table, steps: Steps, times: np.ndarray) -> str | None:
    """An unused column with few values, each of which comes about once at each time."""
    if np.count_nonzero(np.diff(np.sort(times))) >= len(times) * 0.75:
        return None
    _, moments, counts = np.unique(times, return_inverse=True, return_counts=True)
    used = {name for names in steps.columns.values() for name in names}
    for name in table.columns:
        if name not in used:
            values, names = table.categories(name)
            pairs = np.unique(moments * len(names) + values)
            if 1 < len(names) <= 2 * counts.max() and len(pairs) > 0.9 * len(times):
                return name
    return None


def timelines(tables: Sequence[Timed], *, is_chosen: bool) -> list[Timeline]:
    """Tables with the same columns and the same kind of time are ordered together, since one may continue another."""
    groups: dict[object, list[Timed]] = {}
    for number, table in enumerate(tables):
        steps = table.steps
        sizes = [values.shape[1] for values in (*steps.now.values(), steps.actions)]
        kind = table.times and (
            table.times.is_dated,
            table.times.in_seconds,
            *sorted(steps.columns),
            *sizes,
        )
        groups.setdefault(kind or number, []).append(table)
    return [
        _without_outages(timeline)
        for group in groups.values()
        for timeline in _ordered(group, is_chosen)
    ]


def _without_outages(timeline: Timeline) -> Timeline:
    """A row that lacks a reading is a gap."""
    steps = timeline.steps
    is_outage = steps.outages()
    if not is_outage.any():
        return timeline
    problem = "the task ends here, and a reading is empty or no number. Fill it in, or the end cannot be learned."
    refuse(steps.place, is_outage & steps.terminated, lambda _: problem)
    kept = np.flatnonzero(~is_outage)
    if not len(kept):
        raise UserError(
            f"Each row of {steps.name} lacks a reading. Name other columns, or fill them in."
        )
    warning = (
        f"Left out {_count(is_outage.sum(), 'row')} in which a reading is empty or no number, and cut the log there. "
        f"The first is {steps.place(int(is_outage.argmax()))}."
    )
    return replace(
        timeline,
        steps=steps.take(kept),
        is_gap=(timeline.is_gap | np.append(is_outage[1:], False))[kept],
        is_restart=timeline.is_restart[kept],
        is_open=timeline.is_open[kept],
        warnings=[*timeline.warnings, warning],
    )


def _ordered(tables: list[Timed], is_chosen: bool) -> list[Timeline]:
    first = tables[0]
    label = _label(first.steps)
    if first.times is None:
        if TIME in first.steps.columns:
            return _unordered(tables, f"{label} holds no times in a known form")
        return [Timeline.as_given(first.steps)]
    is_dated = first.times.is_dated
    steps = Steps.joined([table.steps for table in tables])
    order = _order_of_dates(tables, steps, is_dated)
    if not (is_dated or is_chosen):
        is_ambiguous = steps.columns[TIME][0] in AMBIGUOUS_TIME_NAMES
        is_doubtful = order.was_shuffled or is_ambiguous
        is_erratic = not order.is_regular or (
            order.was_shuffled and order.is_coarse and is_ambiguous
        )
        if is_doubtful and is_erratic and np.isfinite(order.step):
            return _unordered(tables, f"{label} does not move in even steps, as a clock would")
        if order.was_reversed and _counts_down(first):
            return _unordered(tables, f"{label} counts down to the episodes' ends")
    if order.is_coarse:
        machine_column = next(
            (table.machine_column for table in tables if table.machine_column), None
        )
        is_hopeless = order.was_shuffled or (machine_column and np.isfinite(order.step))
        if is_hopeless and steps.after:  # each row is a whole transition, so no order is needed
            return [Timeline.as_given(table.steps) for table in tables]
        if is_hopeless:
            raise UserError(
                f"{steps.place(order.clashes[1])} has the same {label} as {steps.place(order.clashes[0])}, and most "
                "rows are like that, so their order is unknown. If they are from several machines or episodes, name "
                f"the column that tells which: --set columns.episode={machine_column or 'NAME'}. {KEEP_ORDER}"
            )
    in_order = steps.take(order.rows)
    if (
        steps.after and not order.is_regular
    ):  # such as the wall clock beside a simulation, whose pauses lose no row
        order = replace(order, is_gap=order.is_gap & in_order.jumps())
    # An episode does not start again at a moment in history: that is a clock change, or another machine's rows.
    is_gap = order.is_gap | (order.is_restart & is_dated)
    warnings = [*_changes(steps, order, first.times), *_doubts(steps, order)]
    return [Timeline(in_order, is_gap, order.is_restart & ~is_gap, order.is_open, True, warnings)]


def _label(steps: Steps) -> str:
    return " and ".join(f"'{name}'" for name in steps.columns.get(TIME, ()))


def _unordered(tables: list[Timed], reason: str) -> list[Timeline]:
    warning = (
        f"In {tables[0].steps.name}, {reason}, so the rows are taken as they stand. If another column is the time, "
        "or this one after all: --set columns.time=NAME. If none is: --set columns.time=[]"
    )
    return [
        Timeline.as_given(table.steps, [warning] if table is tables[0] else []) for table in tables
    ]


def _counts_down(table: Timed) -> bool:
    """In a log that is newest first, an episode's flag is on its latest row. In a countdown, it is on the lowest."""
    assert table.times
    times = next(iter(table.times.readings.values()))
    ends = times[table.steps.ended]
    return len(ends) > 0 and bool((ends == times.min()).all())


def _order_of_dates(tables: list[Timed], steps: Steps, is_dated: bool) -> Order:
    """Dates such as 01/02/2024 are accepted if their reading makes no difference, or if only one runs on."""
    numbers = np.repeat(np.arange(len(tables)), [len(table.steps) for table in tables])
    readings = [table.times.readings for table in tables if table.times]
    times = [
        np.concatenate([reading[name] for reading in readings])
        for name in (DAY_FIRST, MONTH_FIRST)
        if all(name in reading for reading in readings)
    ]
    if not times:
        raise UserError(
            f"{steps.name}: some tables have the day first in {_label(steps)}, some the month. {REMEDY}"
        )
    order = find_order(steps, times[0], numbers, is_dated=is_dated)
    if np.array_equal(times[0], times[-1]):
        return order
    other = find_order(steps, times[1], numbers, is_dated=is_dated)
    if np.array_equal(order.rows, other.rows) and np.array_equal(order.is_gap, other.is_gap):
        return order
    if max(order.step, other.step) < DAY / 2 and order.is_gap.sum() != other.is_gap.sum():
        return min(
            order, other, key=lambda candidate: candidate.is_gap.sum()
        )  # it runs on through a midnight
    row = np.flatnonzero(times[0] != times[1])[0]
    raise UserError(
        f"{steps.place(row)}: the date in {_label(steps)} may have the day or the month first. No other row tells, "
        f"and the order of the rows depends on it. {REMEDY}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _first_place(steps: Steps, order: Order, flags: np.ndarray) -> str:
    return steps.place(order.rows[np.flatnonzero(flags)[0]])


def _changes(steps: Steps, order: Order, times: Times) -> list[str]:
    label = _label(steps)
    notes = []
    if order.was_reversed:
        notes.append(
            f"The rows of {steps.name} were newest first by {label}, and are now in the order of time."
        )
    if order.was_shuffled or order.was_merged:
        notes.append(f"The rows of {steps.name} were out of order, and are now sorted by {label}.")
    if order.was_interleaved:
        notes.append(
            f"The episodes of {steps.name} were mixed, and each is now followed by itself through {label}."
        )
    if len(order.duplicates):
        notes.append(
            f"Left out {_count(len(order.duplicates), 'duplicate')} with the time and the values of another row, "
            f"such as {steps.place(order.duplicates[0])}."
        )
    if order.is_gap.any():
        notes.append(
            f"Cut at {_count(order.is_gap.sum(), 'gap')} in {label}, whose usual step is {order.step:.6g}"
            f"{' s' if times.in_seconds else ''}. The first is after {_first_place(steps, order, order.is_gap)}."
        )
    if order.is_restart.any():
        cause = (
            "goes back, as when a clock is changed"
            if times.is_dated
            else "starts again, as a new episode"
        )
        notes.append(
            f"Cut at {_count(order.is_restart.sum(), 'place')} where {label} {cause}. The first is after "
            f"{_first_place(steps, order, order.is_restart)}."
        )
    return notes


def _doubts(steps: Steps, order: Order) -> list[str]:
    label = _label(steps)
    warnings = []
    if order.is_coarse:
        warnings.append(
            f"Most rows of {steps.name} share their {label} with another. They are taken for successive steps under "
            "a coarse clock. If they are from several machines, add a column 'episode' that tells which."
        )
    elif len(order.clashes):
        warnings.append(
            f"{_count(len(order.clashes), 'row')} have the same {label} as another row but other values, such as "
            f"{steps.place(order.clashes[0])}. Their order is unknown, so they are left out, and the log is cut there."
        )
    if order.is_gap.sum() > max(2, MANY_GAPS * len(order.rows)):
        warnings.append(
            f"The rows of {steps.name} are unevenly spaced in {label}: {order.is_gap.mean():.0%} are followed by a "
            f"gap, where the log is cut. Resample it to even steps. {KEEP_ORDER}"
        )
    return warnings
