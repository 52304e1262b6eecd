"""Finds the numbers, such as -9999, that a logger writes in place of a missing reading.

A true value may be rare and far out too. So a number must also be one that loggers use for this.
"""

import numpy as np

NINES = [10**digits - 1 + part for digits in range(4, 11) for part in (0, 0.9, 0.99, 0.999)]
LIMITS_OF_INTEGERS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]
# Each of these counts with either sign.
USUAL_SIZES = np.array([*NINES, *LIMITS_OF_INTEGERS], np.float32)
USUAL_NEGATIVES = np.array([-999, -999.25, -999.9, -999.99], np.float32)
HUGE = 1e20

MOST_SENTINELS = 0.02  # as a share of a column. More of them are its usual values
# A sentinel lies this many widths beyond the range of the column's other values.
LEAST_WIDTHS = 5
# A column that hardly moves counts as this wide, as a share of its largest size.
LEAST_WIDTH = 0.1


def find_sentinels(values: np.ndarray) -> np.ndarray:
    """Say for each of a column's values, [rows], whether it stands for a missing one."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    is_number = np.isfinite(rounded)
    is_huge = is_number & (abs(rounded) >= HUGE)
    is_suspect = is_huge | np.isin(abs(rounded), USUAL_SIZES) | np.isin(rounded, USUAL_NEGATIVES)
    others = values[is_number & ~is_suspect]
    if not is_suspect.any() or len(others) == 0:
        return np.zeros(len(values), bool)

    width = max(np.ptp(others), LEAST_WIDTH * abs(others).max())
    distances = np.maximum(others.min() - values, values - others.max())
    is_sentinel: np.ndarray = is_suspect & (distances > LEAST_WIDTHS * width)
    # In a flag, or in a column that is mostly 0, the rare values are what it is there for.
    is_flag = np.isin(others, (0, 1)).all()
    if is_flag or np.mean(others == 0) > 0.5:
        is_sentinel &= is_huge
    if is_sentinel.mean() > MOST_SENTINELS:
        return np.zeros(len(values), bool)
    return is_sentinel
