"""Tells from real steps whether a plant still feels its earlier actions."""

import torch

# Plants with a dead time have shown 0.7 and more, and others up to 0.26, by chance or by curvature.
TELLING_SHARE = 0.3
RIDGE = 1e-6  # for inputs that repeat each other, as the parts of a one-hot action do
# Of a change's variance. A fit that leaves less is good enough, and what it leaves may be rounding.
NEGLIGIBLE_SHARE = 0.02


def share_explained_by_past(
    present: torch.Tensor, past_actions: torch.Tensor, changes: torch.Tensor
) -> float:
    """Return how much of a linear fit's error goes away once it knows the past actions.

    Each argument is [steps, numbers]. `present` holds the observations and the actions, and
    `changes` what then happened to the observations. The share is that of the number that gains
    most. It is 0 if there are too few steps to tell.
    """
    with_past = torch.cat([present, past_actions], 1)
    if len(changes) < 4 * (with_past.shape[1] + 1):
        return 0.0
    errors = _unexplained_variance(present, changes)
    gains = errors - _unexplained_variance(with_past, changes)
    scales = errors.maximum(NEGLIGIBLE_SHARE * changes.var(0).cpu()).clamp(min=1e-12)
    return max(0.0, (gains / scales).max().item())


def _unexplained_variance(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return an unbiased estimate of the squared error of least squares, for each target."""
    inputs = (inputs - inputs.mean(0)).cpu().double()
    targets = (targets - targets.mean(0)).cpu().double()
    steps, width = inputs.shape
    covariance = inputs.T @ inputs + RIDGE * steps * torch.eye(width)
    weights = torch.linalg.solve(covariance, inputs.T @ targets)
    return (targets - inputs @ weights).square().sum(0) / (steps - width - 1)
