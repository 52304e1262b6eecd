"""Cuts a log into stretches, and sets some of them aside.

Neighbouring rows are nearly the same, so rows that were held out one by one would test nothing.
The choice follows from the log alone. So all runs on one log hold out the same stretches, and an
evaluation finds them again.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from treadle.control.fragments import Fragment
from treadle.control.logs.log import Log
from treadle.control.spaces import select

HELD_OUT_SHARE = 0.2
# A run holds nothing out of a log with fewer rows than this, unless it is told to.
ROWS_TO_HOLD_OUT = 5000
# An episode stays whole, unless it is more than this share of the log.
LONGEST_EPISODE_SHARE = 1 / 25
# A longer one is cut into stretches of at most so many rows.
LONGEST_STRETCH = 500


@dataclass(frozen=True)
class Split:
    """A log's stretches, each a range of consecutive rows within one episode."""

    training: list[range]
    held_out: list[range]

    def thinned(self, most_training_rows: int, most_held_out_rows: int) -> "Split":
        """Return a split of about so many rows at most, from all over the log."""
        return Split(
            training=_thinned(self.training, most_training_rows),
            held_out=_thinned(self.held_out, most_held_out_rows),
        )


def split_log(fragment: Fragment, share: float) -> Split:
    """Hold out this share of a log's stretches, evenly spread over the log."""
    training: list[range] = []
    held_out = []
    for number, stretch in enumerate(_stretches(fragment)):
        # A stretch is held out each time that the share owed, rounded, grows by one.
        is_due = math.floor((number + 1) * share + 0.5) > math.floor(number * share + 0.5)
        if is_due and training:
            held_out.append(stretch)
        else:
            training.append(stretch)
    return Split(training, held_out)


def rows_of(stretches: list[range]) -> np.ndarray:
    """Return the numbers of all the stretches' rows."""
    return np.fromiter((row for stretch in stretches for row in stretch), np.int64)


def without_held_out(log: Log, fragment: Fragment, share: float) -> Fragment:
    """Return a log's `fragment` without its held-out stretches, which cut their episodes off."""
    held_out = rows_of(split_log(log.without_lags.fragment, share).held_out)
    rows = np.flatnonzero(~np.isin(log.rows_without_lags, held_out))
    is_next_kept = np.append(np.diff(rows) == 1, False)
    goes_on = fragment.goes_on[rows] & is_next_kept[:, None]
    last_rows = rows[~goes_on[:, 0]]

    # The fields that are not named here are [steps, 1 slot, ...].
    not_by_step = ("observations", "finals", "ends", "memory")
    fields = {
        name: values[rows]
        for name, values in vars(fragment).items()
        if name not in not_by_step and values is not None
    }
    fields["goes_on"] = goes_on
    fields["observations"] = select(fragment.observations, np.append(rows, rows[-1]))
    fields["finals"] = next_observations(fragment, last_rows)
    fields["ends"] = np.argwhere(~goes_on)
    return replace(fragment, **fields)


def next_observations(fragment: Fragment, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the observations that these rows led to, [rows, ...]."""
    is_last = ~fragment.goes_on[rows, 0]
    end_numbers = np.searchsorted(fragment.ends[:, 0], rows[is_last])
    observations = select(fragment.observations, (rows + 1, 0))
    for key, values in observations.items():
        values[is_last] = fragment.finals[key][end_numbers]
    return observations


def _stretches(fragment: Fragment) -> list[range]:
    longest_episode = math.ceil(LONGEST_EPISODE_SHARE * len(fragment.goes_on))
    longest_stretch = min(longest_episode, LONGEST_STRETCH)
    episode_bounds = [0, *(np.flatnonzero(~fragment.goes_on) + 1).tolist()]
    stretches = []
    for start, stop in pairwise(episode_bounds):
        pieces = 1
        if stop - start > longest_episode:
            pieces = math.ceil((stop - start) / longest_stretch)
        bounds = [start + (stop - start) * piece // pieces for piece in range(pieces + 1)]
        stretches += [range(first, end) for first, end in pairwise(bounds)]
    return stretches


def _thinned(stretches: list[range], most_rows: int) -> list[range]:
    every = math.ceil(sum(map(len, stretches)) / most_rows)
    return [stretch[:most_rows] for stretch in stretches[:: max(1, every)]]
