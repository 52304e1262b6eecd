"""Rounds trained weights to 16 bits without undoing the training.

Most models start from weights that bfloat16 holds exactly, and training moves many of them by less
than half of the gap to the next such number. Rounding to nearest puts all those back where they
started. Stochastic rounding picks one of the two neighbours, the nearer one more often, so that
each weight is right on average and the errors cancel in a layer.
"""

import torch

from treadle.errors import UserError

ELEMENTS_AT_ONCE = 2**21  # bounds the memory for intermediate results


class StochasticRounding:
    """Rounds at random, but the same tensors in the same order always give the same result."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.has_changed_a_weight = False

    def __call__(self, weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Round weights that are on the CPU. One that the dtype holds exactly stays as it is."""
        if weights.dtype == dtype or dtype.itemsize > 2 or not weights.is_floating_point():
            return weights.to(dtype)
        parts = weights.detach().flatten().split(ELEMENTS_AT_ONCE)
        return torch.cat([self._round(part.float(), dtype) for part in parts]).view(weights.shape)

    def _round(self, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        overflows = exact.isfinite() & (exact.abs() > torch.finfo(dtype).max)
        if overflows.any():
            name = str(dtype).removeprefix("torch.")
            raise UserError(
                f"This model has weights that are too large for {name}. Choose another dtype."
            )
        nearest = exact.to(dtype)
        error = exact - nearest.float()
        if error.any():
            self.has_changed_a_weight = True

        direction = torch.where(error > 0, torch.inf, -torch.inf).to(dtype)
        other = torch.nextafter(nearest, direction)
        chance_of_other = error / (other.float() - nearest.float())  # from 0 to 0.5
        draws = torch.rand(exact.shape, generator=self._generator)
        return torch.where(draws < chance_of_other, other, nearest)
