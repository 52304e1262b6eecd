"""Puts tables in the order of time, as far as their times can be trusted.

`ordering` finds the order that some times imply. This module decides which column is the clock,
which tables make one record, and whether to believe the result.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.control.logs.columns import AMBIGUOUS_TIME_NAMES, COUNTER_NAMES, TIME, unused_columns
from treadle.control.logs.numbers import read_categories
from treadle.control.logs.order_warnings import KEEP_ORDER, order_warnings
from treadle.control.logs.ordering import MOST_ROWS, RowOrder, find_order, regularity
from treadle.control.logs.steps import LoggedSteps, concatenate_steps
from treadle.control.logs.stretches import OrderedSteps
from treadle.control.logs.tables import LogTable
from treadle.control.logs.times import (
    DAY,
    DAY_FIRST,
    MONTH_FIRST,
    TIME_REMEDY,
    Times,
    read_times,
    time_label,
)
from treadle.control.settings import LogSettings
from treadle.errors import UserError

# A column tells machines apart if it and the time together identify more than this share of rows.
IDENTIFIED_SHARE = 0.9
# A step that differs from the usual one by less than this share of it counts as a usual step.
DURATION_TOLERANCE = 0.05


class TimedSteps(NamedTuple):
    """One table's steps in their original order, with their times if it has any."""

    steps: LoggedSteps
    times: Times | None = None
    machine_column: str | None = None  # an unused one that tells apart rows with the same time


# The clock of one table


def with_times(table: LogTable, steps: LoggedSteps, *, is_time_chosen: bool) -> TimedSteps:
    """Read a table's times. `is_time_chosen` says that the user named their column."""
    if TIME not in steps.columns:
        return TimedSteps(steps)
    times = read_times(table, steps.columns[TIME])
    if times is None:
        if is_time_chosen:
            raise UserError(f"{table.name}: {_label(steps)} holds no times. {TIME_REMEDY}")
        return TimedSteps(steps)
    if not is_time_chosen:
        by_counter = _timed_by_counter(table, steps, times.first_reading)
        if by_counter is not None:
            return by_counter
    return TimedSteps(steps, times, _find_machine_column(table, steps, times.first_reading))


def _timed_by_counter(table: LogTable, steps: LoggedSteps, times: np.ndarray) -> TimedSteps | None:
    """Take a column that counts steps as the clock, if it is even and the time rises unevenly.

    Such a time is the wall clock beside a simulation, whose pauses lose no row.
    """
    unused = unused_columns(table.columns, steps.columns)
    counters = [name for name in COUNTER_NAMES if name in unused]
    if not counters:
        return None
    goes_back = (np.diff(times) < 0).any()
    if goes_back or _is_even(times):
        return None
    counter = counters[0]
    counts = read_times(table, [counter])
    if counts is None or not _is_even(counts.first_reading):
        return None
    columns = {**steps.columns, TIME: [counter]}
    return TimedSteps(replace(steps, columns=columns), counts)


def _is_even(times: np.ndarray) -> bool:
    return regularity(np.diff(times)).is_regular


def _find_machine_column(table: LogTable, steps: LoggedSteps, times: np.ndarray) -> str | None:
    """Return an unused column with few values, each of which comes about once at each time."""
    tick_count = np.count_nonzero(np.diff(np.sort(times)))
    if tick_count >= MOST_ROWS * len(times):
        # Most rows have a time of their own.
        return None
    _, moments, rows_per_moment = np.unique(times, return_inverse=True, return_counts=True)
    for name in unused_columns(table.columns, steps.columns):
        machines, machine_names = read_categories(table, name)
        has_few_values = 1 < len(machine_names) <= 2 * rows_per_moment.max()
        # Each pair of a moment and a machine gets a number of its own.
        distinct_pairs = np.unique(moments * len(machine_names) + machines)
        if has_few_values and len(distinct_pairs) > IDENTIFIED_SHARE * len(times):
            return name
    return None


# The order of all tables


def put_in_order(tables: Sequence[TimedSteps], settings: LogSettings) -> list[OrderedSteps]:
    """Order the tables. Those of one kind are ordered together, since one may continue another."""
    groups: dict[Hashable, list[TimedSteps]] = {}
    for number, table in enumerate(tables):
        if table.times is None:
            # Without times, nothing says that it belongs with another.
            groups[number] = [table]
        else:
            groups.setdefault(_kind_of(table.steps, table.times), []).append(table)

    records = []
    for group in groups.values():
        records += _order_group(group, settings)
    return records


def _kind_of(steps: LoggedSteps, times: Times) -> Hashable:
    """Return a value that is equal for tables with the same roles, sizes and kind of time."""
    sizes = [values.shape[1] for values in (*steps.observations.values(), steps.actions)]
    return times.is_dated, times.in_seconds, frozenset(steps.columns), tuple(sizes)


def _order_group(tables: list[TimedSteps], settings: LogSettings) -> list[OrderedSteps]:
    """Return tables of one kind as one record, or each by itself if their times are of no use."""
    first = tables[0]
    if first.times is None:
        if TIME in first.steps.columns:
            return _as_given_with_warning(tables, "holds no times in a known form")
        return _as_given(tables)

    steps = concatenate_steps([table.steps for table in tables])
    order = _order_by_best_reading(
        tables, steps, settings.longest_step, is_dated=first.times.is_dated
    )

    # Plain numbers in a column that was picked by its name alone may be no clock at all.
    if not first.times.is_dated and TIME not in settings.columns:
        if _moves_unlike_a_clock(steps, order):
            return _as_given_with_warning(tables, "does not move in even steps, as a clock would")
        if order.was_reversed and _counts_down(first.steps, first.times):
            return _as_given_with_warning(tables, "counts down to the episodes' ends")

    machine_column = _first_machine_column(tables)
    if _is_order_unknown(order, machine_column):
        if steps.next_observations:
            # Each row is a whole transition, so no order is needed.
            return _as_given(tables)
        raise _unknown_order_error(steps, order, machine_column)
    ordered = _apply_order(steps, order, first.times)
    # A program writes next observations, and its clock may only tell how fast it ran.
    if steps.next_observations and not (settings.longest_step or settings.reward_is_rate):
        ordered = replace(ordered, durations=np.ones(len(ordered.steps)))
    return [ordered]


def _apply_order(steps: LoggedSteps, order: RowOrder, times: Times) -> OrderedSteps:
    in_order = steps.take(order.rows)
    if steps.next_observations and not order.is_regular:
        # An uneven clock may pause without losing a row, as the wall clock beside a simulation
        # does. The next observations show where rows really are missing.
        order = replace(order, is_gap=order.is_gap & in_order.jumps())
    is_gap = order.is_gap
    if times.is_dated:
        # An episode does not start again at a moment in history. That is a change of the clock, or
        # another machine's rows.
        is_gap = is_gap | order.is_restart
    left_out: Counter[str] = Counter()
    if not order.is_coarse:
        left_out["it repeats another row"] = len(order.duplicates)
        left_out["another row has its time, and other values"] = len(order.clashes)
    has_usual_step = times.in_seconds and np.isfinite(order.period) and not order.is_coarse
    return OrderedSteps(
        steps=in_order,
        is_gap=is_gap,
        is_restart=order.is_restart & ~is_gap,
        is_open=order.is_open,
        durations=_durations(order, in_order),
        is_by_time=True,
        usual_step=order.period if has_usual_step else None,
        warnings=order_warnings(steps, order, times),
        left_out=left_out,
    )


def _durations(order: RowOrder, in_order: LoggedSteps) -> np.ndarray:
    """Return the time from each row to the next in usual steps, or 1 where it does not follow."""
    durations = order.time_to_next / order.period
    is_known = (durations > 0) & ~order.is_gap & ~in_order.ended & (not order.is_coarse)
    is_unusual = abs(durations - 1) > DURATION_TOLERANCE
    return np.where(is_known & is_unusual, durations, 1.0)


def _order_by_best_reading(
    tables: list[TimedSteps], steps: LoggedSteps, longest_step: float | None, *, is_dated: bool
) -> RowOrder:
    """Find the order where dates such as 01/02/2024 may have two readings.

    They are accepted if the reading makes no difference, or if one of them runs on through a
    midnight where the other leaves a gap.
    """
    readings = _common_readings(tables)
    if not readings:
        raise UserError(
            f"{steps.name}: some tables have the day first in {_label(steps)}, some the month. "
            f"{TIME_REMEDY}"
        )
    table_lengths = [len(table.steps) for table in tables]
    table_numbers = np.repeat(np.arange(len(tables)), table_lengths)

    def order_by(times: np.ndarray) -> RowOrder:
        return find_order(steps, times, table_numbers, longest_step, is_dated=is_dated)

    if len(readings) == 1 or np.array_equal(readings[0], readings[1]):
        return order_by(readings[0])

    day_first_times, month_first_times = readings
    day_first = order_by(day_first_times)
    month_first = order_by(month_first_times)
    has_same_rows = np.array_equal(day_first.rows, month_first.rows)
    if has_same_rows and np.array_equal(day_first.is_gap, month_first.is_gap):
        return day_first
    has_several_rows_a_day = max(day_first.period, month_first.period) < DAY / 2
    if has_several_rows_a_day and _gap_count(day_first) != _gap_count(month_first):
        return min(day_first, month_first, key=_gap_count)

    row = np.flatnonzero(day_first_times != month_first_times)[0]
    raise UserError(
        f"{steps.place(row)}: the date in {_label(steps)} may have the day or the month first. "
        f"No other row tells, and the order of the rows depends on it. {TIME_REMEDY}"
    )


def _common_readings(tables: list[TimedSteps]) -> list[np.ndarray]:
    """Return the times of all rows, for each way of reading dates that suits every table."""
    by_table = [table.times.readings for table in tables if table.times]
    common = []
    for date_order in (DAY_FIRST, MONTH_FIRST):
        if all(date_order in readings for readings in by_table):
            common.append(np.concatenate([readings[date_order] for readings in by_table]))
    return common


def _gap_count(order: RowOrder) -> int:
    return int(order.is_gap.sum())


def _moves_unlike_a_clock(steps: LoggedSteps, order: RowOrder) -> bool:
    """Say whether the column is more likely a measurement, such as a temperature called `T`."""
    if not np.isfinite(order.period):
        # A column that never moves changes no order.
        return False
    has_ambiguous_name = steps.columns[TIME][0] in AMBIGUOUS_TIME_NAMES
    if not order.is_regular:
        return has_ambiguous_name or order.was_shuffled
    # A measurement that wanders among a few evenly spaced values looks regular once it is sorted.
    return has_ambiguous_name and order.was_shuffled and order.is_coarse


def _counts_down(steps: LoggedSteps, times: Times) -> bool:
    """Tell a countdown from a log that is newest first.

    In a countdown, episodes end at the lowest value. In the other, they end at their latest time.
    """
    values = times.first_reading
    at_ends = values[steps.ended]
    return len(at_ends) > 0 and bool((at_ends == values.min()).all())


def _first_machine_column(tables: list[TimedSteps]) -> str | None:
    for table in tables:
        if table.machine_column:
            return table.machine_column
    return None


def _is_order_unknown(order: RowOrder, machine_column: str | None) -> bool:
    """Say whether most rows share their times, and cannot be taken as successive steps either."""
    if not order.is_coarse:
        return False
    are_several_machines = machine_column is not None and bool(np.isfinite(order.period))
    return order.was_shuffled or are_several_machines


def _unknown_order_error(
    steps: LoggedSteps, order: RowOrder, machine_column: str | None
) -> UserError:
    first_row, second_row = order.clashes[:2]
    return UserError(
        f"{steps.place(second_row)} has the same {_label(steps)} as {steps.place(first_row)}, "
        "and most rows are like that, so their order is unknown. "
        "If they are from several machines or episodes, name the column that tells which: "
        f"--set columns.episode={machine_column or 'NAME'}. {KEEP_ORDER}"
    )


def _as_given(tables: list[TimedSteps]) -> list[OrderedSteps]:
    return [OrderedSteps.as_given(table.steps) for table in tables]


def _as_given_with_warning(tables: list[TimedSteps], problem: str) -> list[OrderedSteps]:
    """Leave the tables as they stand, and say once what the `problem` with their time is."""
    first, *others = _as_given(tables)
    warning = (
        f"In {first.steps.name}, {_label(first.steps)} {problem}, "
        "so the rows are taken as they stand. "
        "If another column is the time, or this one after all: --set columns.time=NAME. "
        "If none is: --set columns.time=[]"
    )
    return [replace(first, warnings=[warning]), *others]


def _label(steps: LoggedSteps) -> str:
    return time_label(steps.columns[TIME])
