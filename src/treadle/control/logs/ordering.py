"""Puts rows in the order of their times, and finds where one row does not follow from the one before.

Each table is first turned or sorted by itself. What is then in order is a run: rows of one episode whose times rise.
Runs that fit into each other are merged, as overlapping exports do. Runs that claim the same times stay apart, as do
two machines, an hour that a clock repeats, or episodes that each start at 0. What results is cut at its gaps.
"""

from dataclasses import dataclass

import numpy as np

from treadle.control.logs.steps import Steps

GAP = 1.5  # steps: halfway between jitter and one missing row
CLOSE = 0.6  # steps: rows of two runs that are closer than this claim the same time
MOSTLY = 0.75


@dataclass(frozen=True)
class Order:
    """What was found. The flags are [kept rows], in the new order, and each speaks of what comes after its row."""

    rows: np.ndarray  # the kept rows, in order
    is_gap: np.ndarray  # rows are missing
    is_restart: (
        np.ndarray
    )  # the time starts again, in the same table and under the same episode's name
    is_open: np.ndarray  # the record stops, and does not say whether the episode did
    step: float  # the usual time between rows
    is_regular: bool
    was_reversed: bool
    was_shuffled: bool
    was_interleaved: bool
    was_merged: bool  # runs changed places, or went into each other
    duplicates: np.ndarray  # rows that were left out because they repeat another
    clashes: np.ndarray  # rows that have the time of another, and other values
    is_coarse: bool  # most rows clash, so they were kept as they stand


def regularity(spacings: np.ndarray) -> tuple[float, bool]:
    """The usual time between rows, and whether most rows keep to it."""
    spacings = spacings[spacings > 0]
    if not len(spacings):
        return np.inf, False
    step = float(np.quantile(spacings, 0.5, method="lower"))
    return step, bool((abs(spacings - step) < step / 2).mean() >= MOSTLY)


def _spacings(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[rows - 1], the time from each row to the next, or NaN where that is in another group."""
    return np.where(groups[1:] == groups[:-1], np.diff(times), np.nan)


def _by_episode(rows: np.ndarray, steps: Steps) -> np.ndarray:
    return rows[np.argsort(steps.episodes[rows], kind="stable")]


def _is_newest_first(rows: np.ndarray, times: np.ndarray, steps: Steps) -> bool:
    rows = _by_episode(rows, steps)
    spacings = _spacings(times[rows], steps.episodes[rows])
    return bool((spacings < 0).sum() > (spacings > 0).sum())


def _is_shuffled(rows: np.ndarray, times: np.ndarray, steps: Steps) -> bool:
    """Short episodes that each start at the same time also go back often, and are in order all the same."""
    rows = _by_episode(rows, steps)
    spacings = _spacings(times[rows], steps.episodes[rows])
    back = np.flatnonzero(spacings < 0)
    if len(back) <= (1 - MOSTLY) * (len(back) + (spacings > 0).sum()):
        return False
    if len(np.unique(times[rows])) == len(rows):
        return True
    return not (steps.ended[rows[back]].all() or (times[rows[back + 1]] == times[rows].min()).all())


def _duplicates(
    rows: np.ndarray, times: np.ndarray, groups: np.ndarray, steps: Steps
) -> np.ndarray:
    """Which of `rows`, sorted by group and time, repeat an earlier one in time and in all values."""
    is_tied = _spacings(times[rows], groups[rows]) == 0
    tied = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
    content = np.column_stack([groups[rows[tied]], times[rows[tied]], steps.values(rows[tied])])
    is_duplicate = np.zeros(len(rows), bool)
    is_duplicate[tied] = True
    is_duplicate[tied[np.unique(content, axis=0, return_index=True)[1]]] = False
    return is_duplicate


def _sorted(rows: np.ndarray, times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Rows with equal times keep their order."""
    return rows[np.lexsort((times[rows], groups[rows]))]


def _streams(
    rows: np.ndarray, times: np.ndarray, tables: np.ndarray, steps: Steps, is_dated: bool
) -> np.ndarray:
    """For each row, the number of the merged runs that it belongs to."""
    rows = _by_episode(rows, steps)
    episodes = steps.episodes
    spacings = _spacings(times[rows], episodes[rows])
    is_first = np.append(True, ~(spacings >= 0) | (np.diff(tables[rows]) != 0))
    runs = np.empty(len(rows), np.int64)
    runs[rows] = np.cumsum(is_first)
    step, are_runs_regular = regularity(spacings[~is_first[1:]])

    merged = _sorted(rows, times, episodes)
    merged = merged[~_duplicates(merged, times, episodes, steps)]
    merged_spacings = _spacings(times[merged], episodes[merged])
    is_close = merged_spacings < CLOSE * step
    if (
        not are_runs_regular and regularity(merged_spacings)[1]
    ):  # the rows were dealt out to files at random
        is_close = merged_spacings == 0
    # An episode's last row may have the time of the next one's first.
    is_handover = steps.ended[merged[:-1]] & is_dated
    conflicts = merged[1:][is_close & (np.diff(runs[merged]) != 0) & ~is_handover]
    stays_apart = np.isin(episodes, episodes[conflicts])
    if (
        not is_dated
    ):  # even episodes with the very same values are two, if both start at the same time
        firsts = _sorted(rows[is_first], times, episodes)
        lengths = np.bincount(runs)[runs[firsts]]
        firsts = firsts[lengths > 1]
        restarts = firsts[1:][_spacings(times[firsts], episodes[firsts]) == 0]
        stays_apart |= np.isin(episodes, episodes[restarts])
    return np.where(stays_apart, len(steps.episode_names) + runs, episodes)


def _numbered(streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The streams, numbered anew as they first appear in `rows`."""
    names, firsts = np.unique(streams[rows], return_index=True)
    return firsts[np.searchsorted(names, streams)]


def _by_time_and_name(times: np.ndarray, steps: Steps) -> np.ndarray:
    """All rows in time. At equal times, episode 9 comes before episode 10, and an episode's end before a start."""
    names = steps.episode_names
    ranks = np.argsort(
        sorted(range(len(names)), key=lambda index: (len(names[index]), names[index]))
    )
    return np.lexsort((~steps.ended, ranks[steps.episodes], times))


def find_order(steps: Steps, times: np.ndarray, tables: np.ndarray, *, is_dated: bool) -> Order:
    """`times` and `tables` are [rows]: each row's time, and the rising number of the table that it is from."""
    turned = []
    was_reversed = False
    was_shuffled = False
    was_interleaved = False
    chronology = np.argsort(_by_time_and_name(times, steps))
    for rows in np.split(np.arange(len(times)), np.flatnonzero(np.diff(tables)) + 1):
        is_newest_first = _is_newest_first(rows, times, steps)
        if is_newest_first:
            rows = rows[::-1]
        if _is_shuffled(rows, times, steps):
            rows = rows[np.argsort(chronology[rows])]
            was_shuffled = True
        else:
            was_reversed |= is_newest_first
        is_left = (np.diff(steps.episodes[rows]) != 0) & ~steps.ended[rows[:-1]]
        was_interleaved |= len(np.unique(steps.episodes[rows[:-1]][is_left])) < is_left.sum()
        turned.append(rows)
    given = np.concatenate(turned)

    streams = _numbered(_streams(given, times, tables, steps, is_dated), given)
    rows = _sorted(given, times, streams)
    # A moment in history happens once, so a row that repeats one of another stream is a duplicate too.
    groups = steps.episodes if is_dated else streams
    by_group = _sorted(given, times, groups)
    duplicates = by_group[_duplicates(by_group, times, groups, steps)]
    distinct = rows[~np.isin(rows, duplicates)]
    is_tied = (_spacings(times[distinct], streams[distinct]) == 0) & ~steps.ended[distinct[:-1]]
    is_clash = np.append(is_tied, False) | np.append(False, is_tied)
    clashes = distinct[is_clash]
    is_coarse = bool(is_clash.mean() > 0.5)
    if is_coarse:
        duplicates = duplicates[:0]
        step, is_regular = regularity(_spacings(times[rows], streams[rows]))
    else:
        step, is_regular = regularity(_spacings(times[distinct], streams[distinct]))
        rows = distinct[~is_clash]

    spacings = np.append(_spacings(times[rows], streams[rows]), np.nan)
    is_last = np.isnan(spacings)
    goes_on = ~steps.ended[rows]
    is_gap = spacings > GAP * step
    if len(clashes) and not is_coarse:
        kept = np.flatnonzero(~is_clash)
        is_gap[:-1] |= (np.diff(kept) > 1) & ~is_last[:-1]
    is_table_end = np.isin(streams[rows], [streams[part[-1]] for part in turned])
    is_table_end[-1:] = True
    is_same_episode = np.append(np.diff(steps.episodes[rows]) == 0, False)
    is_mixed = was_shuffled or was_interleaved
    # Where a table can mark an episode as cut off, an unmarked end among mixed rows is the end of the record.
    is_open = is_last & (is_table_end | (is_mixed and "truncated" in steps.columns))
    return Order(
        rows=rows,
        is_gap=is_gap & goes_on,
        is_restart=is_last & is_same_episode & ~is_open & goes_on,
        is_open=is_open,
        step=step,
        is_regular=is_regular,
        was_reversed=was_reversed,
        was_shuffled=was_shuffled,
        was_interleaved=was_interleaved,
        was_merged=bool((np.diff(np.argsort(given)[rows])[~is_last[:-1]] < 0).any()),
        duplicates=duplicates,
        clashes=clashes,
        is_coarse=is_coarse,
    )
