"""Finds the columns that are set from outside the plant, such as set-points and a feed.

Such a column holds still and then jumps. A model can guess a part of each jump, since a high value
is followed by a lower one, and jumps may come on a timer. That guess is not what the plant met, so
these columns are replayed from the log.
"""

import torch

from treadle.control.log_evaluation.regression import least_squares, linear_errors

# A change is a jump from this size on, in standard deviations of its column. The steps of a
# coarse sensor are smaller.
LEAST_JUMP = 0.25
MOST_JUMPS = 0.2  # as a share of the steps
# The share of a column's squared change that must lie in its jumps.
LEAST_IN_JUMPS = 0.9
# The share of the jumps' squares that a fit must miss. A fit misses half of a value drawn afresh,
# and nothing of a flag, which has only one way to go.
LEAST_MISSED = 0.25


def find_outside_inputs(
    present: torch.Tensor, with_past: torch.Tensor, changes: torch.Tensor
) -> torch.Tensor:
    """Say for each column whether it moves by jumps that neither states nor actions predict.

    `changes` is [rows, columns]. It followed on each row's observation and action, which are
    `present`. `with_past` has earlier steps too, since a jump may be an action's late effect.
    """
    is_outside = _missed_shares(with_past, changes) > LEAST_MISSED
    for column in is_outside.nonzero()[:, 0].tolist():
        is_outside[column] = _jumps_by_chance(present, changes[:, column, None])
    return is_outside


def _jumps_by_chance(inputs: torch.Tensor, changes: torch.Tensor) -> bool:
    """Say whether one column's changes, [rows, 1], are rare jumps of unforeseen sizes."""
    is_jump = changes[:, 0].abs() > LEAST_JUMP
    jumps = changes[is_jump]
    # A fit would pass through fewer jumps than these, whatever they are.
    if len(jumps) <= 2 * (inputs.shape[1] + 1) or len(jumps) > MOST_JUMPS * len(changes):
        return False
    if jumps.square().sum() < LEAST_IN_JUMPS * changes.square().sum():
        return False
    return bool(_missed_shares(inputs[is_jump], jumps) > LEAST_MISSED)


def _missed_shares(inputs: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    """Return the share of each column's squared change that a linear fit leaves."""
    fit = least_squares(inputs, changes, torch.ones(len(inputs)))
    errors = linear_errors(inputs, changes, fit)
    # A fit has smaller errors on its own rows, by one row for each of its coefficients.
    free_rows = max(1, len(inputs) - len(fit))
    return errors.square().sum(0) / free_rows / changes.square().mean(0).clamp(min=1e-12)
