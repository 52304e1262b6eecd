"""Two ways to choose rows by their difficulty, for the setting `select`."""

from typing import Annotated

import numpy as np
from pydantic import Field

from treadle.runtime.settings import Share


def dots(
    expected: np.ndarray,
    *,
    target: Share = 0.5,
    temperature: Annotated[float, Field(ge=1e-3)] = 0.05,
) -> np.ndarray:
    """Favour the rows whose predicted pass rate is near the target."""
    distances = abs(expected - target)
    return np.exp((distances.min() - distances) / temperature)


def hard_focus(pass_rates: np.ndarray, *, share: Share = 0.25) -> np.ndarray:
    """Give half of the draws to the hardest `share` of the tried rows, and half to new rows."""
    is_new = np.isnan(pass_rates)
    if is_new.all():
        return _spread_over(is_new)
    is_hard = pass_rates <= np.nanquantile(pass_rates, share)
    return _spread_over(is_hard) + _spread_over(is_new)


def _spread_over(mask: np.ndarray) -> np.ndarray:
    """Return equal weights that sum to 1 for the rows in a mask, and 0 for the others."""
    return np.where(mask, 1 / max(1, int(mask.sum())), 0.0)
