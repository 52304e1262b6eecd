"""Gives each logged transition the past steps that a policy with `lags` sees."""

from dataclasses import replace

import numpy as np

from treadle.control.history import History
from treadle.control.logs.log import LoggedTransitions
from treadle.control.spaces import PAST_STEPS, select

NO_PAST = (
    "it is among the first of a stretch, so the past that lags asks for is unknown "
    "(--lags 0 asks for none)"
)


def with_past_steps(source: LoggedTransitions, history: History) -> LoggedTransitions:
    """Add the past to the observations, and leave out the rows whose past lies in a gap.

    Where an episode is known to start, its past is filled in as it is when the policy acts.
    """
    rows = np.arange(len(source.ended))
    is_first = np.append(True, source.ended[:-1])
    first_rows = np.maximum.accumulate(np.where(is_first, rows, 0))  # of each row's stretch

    steps = history.as_rows(source.observations, source.actions)
    past = history.at_start(select(source.observations, first_rows))
    for age in range(1, history.lags + 1):
        is_logged = rows - age >= first_rows
        past[is_logged, age - 1] = steps[rows[is_logged] - age]
    observations = source.observations | {PAST_STEPS: past}
    next_past = history.advanced(observations, source.actions)

    is_unknown = (rows - history.lags < first_rows) & ~source.starts_episode[first_rows]
    return replace(
        source.without(np.where(is_unknown, NO_PAST, "").astype(object)),
        observations=observations,
        next_observations=source.next_observations | {PAST_STEPS: next_past},
    )
