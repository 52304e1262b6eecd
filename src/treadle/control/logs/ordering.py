"""Works out the order of rows from their times, and where one does not follow from the one before.

Sorting by time is not enough. Two machines may log at the same moments, a clock may repeat an hour,
and each episode may start at 0. Sorting would shuffle such rows into each other. So:

1. Each table is put in order by itself: reversed if it is newest first, and sorted if shuffled.
2. The rows then fall into *runs*: stretches of one episode in one table whose times rise.
3. An episode's runs are merged if they fit into each other, as overlapping exports do. If any two
   claim the same times, all stay apart. Either way the result is called a *stream*.
4. Rows that have the time of another are left out: *duplicates*, which have its values too, and
   *clashes*, which have other values.
5. Each stream is cut at its *gaps*, where rows are missing.

Here `rows` is always an array of row numbers in some order. `times`, `tables`, `groups` and
`streams` have a value for every row, and are indexed by those numbers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.control.logs.steps import LoggedSteps

# These are multiples of the period, which is the usual time between rows.
GAP_PERIODS = 1.5  # halfway between jitter and one missing row
UNEVEN_GAP_PERIODS = 5.0  # in a log that keeps to no period
JITTER_PERIODS = 0.2  # a log keeps to its period if half of its steps are this close to it
CLOSE_PERIODS = 0.6  # rows of two runs that are closer than this claim the same time
MOST_ROWS = 0.75  # the share of rows that makes a rule, such as "the times rise"


@dataclass(frozen=True)
class RowOrder:
    """The order that was found, and what it took to get there."""

    rows: np.ndarray  # the rows that are kept, in order

    # These are [kept rows], in the new order. Each says what comes after its row.
    is_gap: np.ndarray  # rows are missing
    is_restart: np.ndarray  # the time starts again, in the same table and the same named episode
    is_open: np.ndarray  # the record stops, and does not say whether the episode did
    time_to_next: np.ndarray  # NaN where the next row is of another stream

    period: float  # the usual time between rows, or infinity if the time never moves
    longest_step: float  # a longer time between two rows is a gap
    is_even: bool  # the rows were logged by a clock, and not at events
    is_regular: bool  # most rows keep to the period
    is_coarse: bool  # most rows clash, so they were all kept as they stand

    was_reversed: bool
    was_shuffled: bool
    was_interleaved: bool  # the rows of several episodes took turns
    was_merged: bool  # runs changed places, or went into each other
    duplicates: np.ndarray  # the rows that were left out because they repeat another
    clashes: np.ndarray  # the rows that have the time of another, and other values


class Regularity(NamedTuple):
    """How evenly rows are spaced in time."""

    period: float
    is_regular: bool


class _OrderedTables(NamedTuple):
    """Each table's rows, put in order without regard to the other tables."""

    rows_by_table: list[np.ndarray]
    was_reversed: bool
    was_shuffled: bool
    was_interleaved: bool


class _Selection(NamedTuple):
    """The rows that are left once duplicates and clashes have been dealt with."""

    rows: np.ndarray  # sorted by stream and time
    precedes_clash: np.ndarray  # [kept rows]: clashing rows were left out right after this one
    duplicates: np.ndarray
    clashes: np.ndarray
    is_coarse: bool
    regularity: Regularity


def find_order(
    steps: LoggedSteps,
    times: np.ndarray,
    tables: np.ndarray,
    longest_step: float | None,
    *,
    is_dated: bool,
) -> RowOrder:
    """Order the rows of one or more tables. `tables` has the rising number of each row's table."""
    ordered = _order_each_table(steps, times, tables)
    given = np.concatenate(ordered.rows_by_table)
    streams = _find_streams(steps, given, times, tables, is_dated=is_dated)
    streams = _number_by_first_row(streams, given)
    selection = _select_rows(steps, given, times, streams, is_dated=is_dated)
    rows = selection.rows

    time_to_next = np.append(_spacings(rows, times, streams), np.nan)
    ends_stream = np.isnan(time_to_next)
    period = selection.regularity.period
    is_even = _keeps_to(period, time_to_next)
    if longest_step is None:
        longest_step = period * (GAP_PERIODS if is_even else UNEVEN_GAP_PERIODS)
    is_late = time_to_next > longest_step
    is_gap = is_late | (selection.precedes_clash & ~ends_stream)

    is_open = ends_stream & _may_end_record(steps, rows, streams, ordered)
    is_next_in_same_episode = np.append(np.diff(steps.episodes[rows]) == 0, False)
    is_restart = ends_stream & is_next_in_same_episode & ~is_open

    position_in_given = np.argsort(given)[rows]
    is_next_from_earlier = np.diff(position_in_given) < 0
    was_merged = bool((is_next_from_earlier & ~ends_stream[:-1]).any())

    # After a row that ends its episode, neither a gap nor a new start is a surprise.
    goes_on = ~steps.ended[rows]
    return RowOrder(
        rows=rows,
        is_gap=is_gap & goes_on,
        is_restart=is_restart & goes_on,
        is_open=is_open,
        time_to_next=time_to_next,
        period=period,
        longest_step=longest_step,
        is_even=is_even,
        is_regular=selection.regularity.is_regular,
        is_coarse=selection.is_coarse,
        was_reversed=ordered.was_reversed,
        was_shuffled=ordered.was_shuffled,
        was_interleaved=ordered.was_interleaved,
        was_merged=was_merged,
        duplicates=selection.duplicates,
        clashes=selection.clashes,
    )


def regularity(spacings: np.ndarray) -> Regularity:
    """Return the median of the positive spacings, and whether most are within half of it."""
    spacings = spacings[spacings > 0]
    if len(spacings) == 0:
        return Regularity(period=np.inf, is_regular=False)
    period = float(np.quantile(spacings, 0.5, method="lower"))
    is_usual = abs(spacings - period) < period / 2
    return Regularity(period, is_regular=bool(is_usual.mean() >= MOST_ROWS))


def _keeps_to(period: float, spacings: np.ndarray) -> bool:
    spacings = spacings[spacings > 0]
    is_close = abs(spacings - period) <= JITTER_PERIODS * period
    return bool(2 * np.count_nonzero(is_close) >= len(spacings))


def _may_end_record(
    steps: LoggedSteps, rows: np.ndarray, streams: np.ndarray, ordered: _OrderedTables
) -> np.ndarray:
    """Say for each row whether its stream stops because the logging did."""
    was_mixed = ordered.was_shuffled or ordered.was_interleaved
    if was_mixed and "truncated" in steps.columns:
        # The table could mark an episode as cut off. Among mixed rows, any episode may have been
        # under way when the record stopped.
        return np.ones(len(rows), bool)
    last_streams = [streams[table_rows[-1]] for table_rows in ordered.rows_by_table]
    is_in_last_stream = np.isin(streams[rows], last_streams)
    is_in_last_stream[-1:] = True
    return is_in_last_stream


# Each table by itself


def _order_each_table(steps: LoggedSteps, times: np.ndarray, tables: np.ndarray) -> _OrderedTables:
    rows_by_table = []
    was_reversed = False
    was_shuffled = False
    was_interleaved = False
    rank_in_time = _rank_in_time(steps, times)
    table_starts = np.flatnonzero(np.diff(tables)) + 1
    for rows in np.split(np.arange(len(times)), table_starts):
        is_newest_first = _is_newest_first(steps, rows, times)
        if is_newest_first:
            rows = rows[::-1]
        if _is_shuffled(steps, rows, times):
            rows = rows[np.argsort(rank_in_time[rows])]
            was_shuffled = True
        elif is_newest_first:
            was_reversed = True
        if _is_interleaved(steps, rows):
            was_interleaved = True
        rows_by_table.append(rows)
    return _OrderedTables(rows_by_table, was_reversed, was_shuffled, was_interleaved)


def _rank_in_time(steps: LoggedSteps, times: np.ndarray) -> np.ndarray:
    """Return each row's place if all are sorted by time.

    At equal times, episode 9 comes before episode 10, and an episode's end before a start.
    """
    sort_keys = [(len(name), name) for name in steps.episode_names]
    episodes_by_name = sorted(range(len(sort_keys)), key=lambda episode: sort_keys[episode])
    episode_ranks = np.argsort(episodes_by_name)
    # `lexsort` sorts by its last key first.
    rows = np.lexsort((~steps.ended, episode_ranks[steps.episodes], times))
    return np.argsort(rows)


def _is_newest_first(steps: LoggedSteps, rows: np.ndarray, times: np.ndarray) -> bool:
    spacings = _spacings(_by_episode(steps, rows), times, steps.episodes)
    return bool(np.count_nonzero(spacings < 0) > np.count_nonzero(spacings > 0))


def _is_shuffled(steps: LoggedSteps, rows: np.ndarray, times: np.ndarray) -> bool:
    """Say whether the time goes back too often for the rows to be in any order."""
    rows = _by_episode(steps, rows)
    spacings = _spacings(rows, times, steps.episodes)
    backward = np.flatnonzero(spacings < 0)
    move_count = len(backward) + np.count_nonzero(spacings > 0)
    if len(backward) <= (1 - MOST_ROWS) * move_count:
        return False
    # Short episodes that each start at the same time also go back often, and are in order all the
    # same. Their times repeat, and go back only after an episode's end or to the very start.
    if len(np.unique(times[rows])) == len(rows):
        return True
    goes_back_only_after_ends = steps.ended[rows[backward]].all()
    goes_back_only_to_start = (times[rows[backward + 1]] == times[rows].min()).all()
    return not (goes_back_only_after_ends or goes_back_only_to_start)


def _is_interleaved(steps: LoggedSteps, rows: np.ndarray) -> bool:
    """Say whether the rows leave some unfinished episode for another more than once."""
    episodes = steps.episodes[rows]
    leaves_unfinished = (np.diff(episodes) != 0) & ~steps.ended[rows[:-1]]
    left_episodes = episodes[:-1][leaves_unfinished]
    return len(np.unique(left_episodes)) < len(left_episodes)


# Runs and streams


def _find_streams(
    steps: LoggedSteps, given: np.ndarray, times: np.ndarray, tables: np.ndarray, *, is_dated: bool
) -> np.ndarray:
    """Return each row's stream: its episode, or its run if that episode's runs must stay apart."""
    rows = _by_episode(steps, given)
    spacings = _spacings(rows, times, steps.episodes)
    # The spacing between two episodes is NaN, so it does not count as rising.
    continues_run = (spacings >= 0) & (np.diff(tables[rows]) == 0)
    starts_run = np.append(True, ~continues_run)
    runs = np.empty(len(rows), np.int64)
    runs[rows] = np.cumsum(starts_run)

    within_runs = regularity(spacings[continues_run])
    conflicts = _conflicting_rows(steps, rows, times, runs, within_runs, is_dated=is_dated)
    stays_apart = np.isin(steps.episodes, steps.episodes[conflicts])
    if not is_dated:
        restarts = _repeated_starts(steps, rows[starts_run], times, runs)
        stays_apart |= np.isin(steps.episodes, steps.episodes[restarts])
    # Runs are numbered after the episodes, so that no two streams share a number.
    return np.where(stays_apart, len(steps.episode_names) + runs, steps.episodes)


def _conflicting_rows(
    steps: LoggedSteps,
    rows: np.ndarray,
    times: np.ndarray,
    runs: np.ndarray,
    within_runs: Regularity,
    *,
    is_dated: bool,
) -> np.ndarray:
    """Merge each episode's runs on trial, and return the rows that claim another run's time."""
    merged = _sort(rows, times, steps.episodes)
    merged = merged[~_is_duplicate(steps, merged, times, steps.episodes)]
    spacings = _spacings(merged, times, steps.episodes)
    if not within_runs.is_regular and regularity(spacings).is_regular:
        # The rows were dealt out to files at random, so the period within a run means nothing.
        is_close = spacings == 0
    else:
        is_close = spacings < CLOSE_PERIODS * within_runs.period
    is_conflict = is_close & (np.diff(runs[merged]) != 0)
    if is_dated:
        # An episode's last row may have the time of the next one's first.
        is_conflict &= ~steps.ended[merged[:-1]]
    return merged[1:][is_conflict]


def _repeated_starts(
    steps: LoggedSteps, first_rows: np.ndarray, times: np.ndarray, runs: np.ndarray
) -> np.ndarray:
    """Return the first rows of runs that start when another run of their episode does.

    Under a clock that starts again they are two episodes, even if all their values are the same.
    """
    first_rows = _sort(first_rows, times, steps.episodes)
    run_lengths = np.bincount(runs)[runs[first_rows]]
    # A run of one row may just be a duplicate.
    first_rows = first_rows[run_lengths > 1]
    starts_at_same_time = _spacings(first_rows, times, steps.episodes) == 0
    return first_rows[1:][starts_at_same_time]


def _number_by_first_row(streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Number each stream by where it first appears in `rows`, so that sorting keeps that order."""
    old_numbers, first_positions = np.unique(streams[rows], return_index=True)
    return first_positions[np.searchsorted(old_numbers, streams)]


# Duplicates and clashes


def _select_rows(
    steps: LoggedSteps, given: np.ndarray, times: np.ndarray, streams: np.ndarray, *, is_dated: bool
) -> _Selection:
    """Sort the rows, and leave out duplicates and clashes unless the clock is coarse."""
    # A moment in history happens once, so a row that repeats one of another stream is a duplicate.
    groups = steps.episodes if is_dated else streams
    by_group = _sort(given, times, groups)
    duplicates = by_group[_is_duplicate(steps, by_group, times, groups)]

    all_rows = _sort(given, times, streams)
    distinct = all_rows[~np.isin(all_rows, duplicates)]
    spacings = _spacings(distinct, times, streams)
    # An episode's last row may have the time of the next one's first.
    is_clash = _in_any_pair((spacings == 0) & ~steps.ended[distinct[:-1]])
    clashes = distinct[is_clash]

    if is_clash.mean() > 0.5:
        # The clock ticks more slowly than rows are logged, so even equal rows are separate steps.
        return _Selection(
            rows=all_rows,
            precedes_clash=np.zeros(len(all_rows), bool),
            duplicates=duplicates[:0],
            clashes=clashes,
            is_coarse=True,
            regularity=regularity(_spacings(all_rows, times, streams)),
        )
    is_next_clash = np.append(is_clash[1:], False)
    return _Selection(
        rows=distinct[~is_clash],
        precedes_clash=is_next_clash[~is_clash],
        duplicates=duplicates,
        clashes=clashes,
        is_coarse=False,
        regularity=regularity(spacings),
    )


def _is_duplicate(
    steps: LoggedSteps, rows: np.ndarray, times: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Say which `rows`, sorted by group and time, repeat an earlier one in time and all values."""
    # Only rows that share their time are compared, since they are usually few.
    tied_positions = np.flatnonzero(_in_any_pair(_spacings(rows, times, groups) == 0))
    tied_rows = rows[tied_positions]
    contents = np.column_stack([groups[tied_rows], times[tied_rows], steps.contents(tied_rows)])
    _, first_copies = np.unique(contents, axis=0, return_index=True)
    is_duplicate = np.zeros(len(rows), bool)
    is_duplicate[tied_positions] = True
    is_duplicate[tied_positions[first_copies]] = False
    return is_duplicate


# Operations on arrays of rows


def _spacings(rows: np.ndarray, times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the time from each row to the next as [rows - 1], with NaN between two groups."""
    is_same_group = np.diff(groups[rows]) == 0
    return np.where(is_same_group, np.diff(times[rows]), np.nan)


def _in_any_pair(is_marked_pair: np.ndarray) -> np.ndarray:
    """Turn flags on pairs of neighbours, [rows - 1], into flags on both rows of each, [rows]."""
    return np.append(is_marked_pair, False) | np.append(False, is_marked_pair)


def _by_episode(steps: LoggedSteps, rows: np.ndarray) -> np.ndarray:
    """Bring each episode's rows together, and keep their order within it."""
    return rows[np.argsort(steps.episodes[rows], kind="stable")]


def _sort(rows: np.ndarray, times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sort rows by group, and then by time. Rows with equal times keep their order."""
    return rows[np.lexsort((times[rows], groups[rows]))]
