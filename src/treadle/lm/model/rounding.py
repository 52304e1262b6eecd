"""Rounds trained weights to 16 bits without undoing the training.

Most models start from weights that bfloat16 holds exactly, and training moves many of them by less
than half of the gap to the next such number. Rounding to nearest puts all those back where they
started. Stochastic rounding picks one of the two neighbours, the nearer one more often, so that
each weight is right on average and the errors cancel in a layer. `dither` does the same for the
weights that a run computes with while it trains.
"""

from collections.abc import Iterable

import torch

from treadle.errors import UserError

ELEMENTS_AT_ONCE = 2**21  # bounds the memory for intermediate results
# bfloat16 is float32 without its low 16 bits, so its steps are this long, in float32's.
BFLOAT16_STEP = 2**16
# The dither repeats after this many weights. A prime lines up with no matrix's rows.
DITHER_PERIOD = 1_000_003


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


@torch.no_grad()
def dither(weights: Iterable[torch.Tensor]) -> None:
    """Move float32 weights that bfloat16 holds exactly to random places that round to the same.

    Their bfloat16 copy stays as it is. But after any update, some are past the midpoint to the next
    number, and so many that the copy changes by the update on average. The offsets are in the
    weights themselves, so whatever rounds them to nearest gets the same model, also after a resume.
    """
    generator = torch.Generator().manual_seed(0)
    half_step = BFLOAT16_STEP // 2
    offsets = torch.randint(
        1 - half_step, half_step, (DITHER_PERIOD,), generator=generator, dtype=torch.int32
    )
    for weight in weights:
        offsets = offsets.to(weight.device)
        weight.data = weight.data.contiguous()
        for part in weight.view(-1).split(DITHER_PERIOD):
            bits = part.view(torch.int32)
            # Near 0 the steps are tiny anyway.
            is_on_grid = (bits % BFLOAT16_STEP == 0) & (part != 0) & part.isfinite()
            bits.add_(offsets[: len(bits)] * is_on_grid)
