"""Tells steps that are like some logged step from steps of which the log knows nothing."""

import torch

from treadle.control.log_evaluation.rows import LogRows

MOST_ROWS = 10_000  # that a step is compared with
ROWS_AT_ONCE = 250
# A step is unfamiliar if it is further from the log than this share of the held-out steps are.
USUAL_SHARE = 0.99
# In standard deviations. A step that is this close is familiar, however densely the log lies.
ALWAYS_FAMILIAR = 0.5


class Familiarity:
    """Measures the distance from an observation with its action to the nearest logged pair."""

    def __init__(self, log: LogRows) -> None:
        steps = torch.cat([log.observations, log.actions], 1)
        self._logged = steps[log.training[:: len(log.training) // MOST_ROWS + 1]]
        held_out = steps[log.held_out[:: len(log.held_out) // 2000 + 1]]
        usual = self._distances(held_out).quantile(USUAL_SHARE).item()
        self._limit = max(usual, ALWAYS_FAMILIAR)

    def is_unfamiliar(self, steps: torch.Tensor) -> torch.Tensor:
        """Return [rows], for observations and actions side by side."""
        return self._distances(steps) > self._limit

    def _distances(self, steps: torch.Tensor) -> torch.Tensor:
        parts = steps.split(ROWS_AT_ONCE)
        return torch.cat([torch.cdist(part, self._logged).amin(1) for part in parts])
