"""`coba` and `e3`: some rows of a round get more episodes, and others fewer."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

import numpy as np
from pydantic import Field

from treadle.errors import UserError
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.runtime.settings import Share

Several = Annotated[int, Field(ge=2)]
# Given a row's index in the round and its group's size, returns what one more episode is worth.
Gain = Callable[[int, int], float]


@dataclass
class _Budget(Strategy):
    """Shares out a round's episodes among its rows. Their mean stays `group_size`."""

    exclusive_job = "shares out the episodes"
    resizes_groups = True

    least: Several = 2
    most: Several | None = None  # by default four times `group_size`

    def prepare(self) -> None:
        """Refuse a `group_size` outside of the limits."""
        self._most = self.most or 4 * self.run_context.group_size
        if not self.least <= self.run_context.group_size <= self._most:
            raise UserError(
                f"{self.name} needs a group_size from its least ({self.least}) to its most "
                f"({self._most})."
            )

    def plan(self, assignments: list[Assignment]) -> None:
        """Resize the groups by their rows' likely pass rates, once any have been measured."""
        history = self.run_context.history
        if not history.rates:
            return
        rates = history.likely([assignment.row for assignment in assignments])
        sizes = [self.least] * len(assignments)
        spare = (self.run_context.group_size - self.least) * len(assignments)
        self._share_out(rates, sizes, spare)
        for assignment, size in zip(assignments, sizes, strict=True):
            assignment.spec.episodes = GroupSpec.of(size).episodes

    def _share_out(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        """Add the spare episodes to `sizes`."""
        raise NotImplementedError

    def _add_greedily(self, sizes: list[int], rows: Iterable[int], count: int, gain: Gain) -> int:
        """Add each episode to the row where it gains most, and return how many found no room."""
        heap = sorted((-gain(row, sizes[row]), row) for row in rows if sizes[row] < self._most)
        while count and heap:
            _, row = heapq.heappop(heap)
            sizes[row] += 1
            count -= 1
            if sizes[row] < self._most:
                heapq.heappush(heap, (-gain(row, sizes[row]), row))
        return count


def _smallest_first(row: int, size: int) -> float:
    return -size


@dataclass
class Coba(_Budget):
    """Values rows by a Beta density over pass rates.

    Its peak moves from easy rows to hard ones as the model improves.
    """

    sharpness: Annotated[float, Field(gt=2)] = 11.0  # the sum of the Beta density's two parameters
    by_value: Share = 0.7  # of the spare episodes; the rest go to rows that hardly ever pass

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Remember the step's share of failures."""
        self.memory["failing"] = 1 - fmean(outcome.pass_rate() for outcome in outcomes)

    def _share_out(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        gain = self._gain(rates)
        learnable_rows = np.flatnonzero((rates >= 0.05) & (rates <= 0.99))
        hardest_rows = np.flatnonzero(rates < 0.05)

        # What finds no room in one pass goes on to the next.
        by_value = round(spare * self.by_value)
        left = spare - by_value + self._add_greedily(sizes, learnable_rows, by_value, gain)
        left = self._add_greedily(sizes, hardest_rows, left, _smallest_first)
        left = self._add_greedily(sizes, learnable_rows, left, gain)
        self._add_greedily(sizes, range(len(sizes)), left, _smallest_first)

    def _gain(self, rates: np.ndarray) -> Gain:
        """Return the marginal value. A row's value is density * (1 - exp(-size * saturation))."""
        failing = self.memory.get("failing", 0.5)
        if failing <= 0.5:
            failing = 1 / (1 + math.exp(-10 * (failing - 0.5)))
        alpha = 1 + (self.sharpness - 2) * failing
        density = rates ** (alpha - 1) * (1 - rates) ** (self.sharpness - alpha - 1)
        scale = 3 + 9 * min(1, rates.var() * 6)
        saturation = rates * (1 - rates) / scale

        def gain(row: int, size: int) -> float:
            before = math.exp(-size * saturation[row])
            after = math.exp(-(size + 1) * saturation[row])
            return density[row] * (before - after)

        return gain


@dataclass
class E3(_Budget):
    """Gives rows episodes in proportion to the rank of their difficulty."""

    def _share_out(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        easier_rows = np.count_nonzero(rates[:, None] < rates, axis=1)
        equal_rows = np.count_nonzero(rates[:, None] == rates, axis=1)
        ranks = easier_rows + equal_rows / 2

        def gain(row: int, size: int) -> float:
            # These quotients share out in proportion, as in the Sainte-Laguë method.
            return ranks[row] / (size - self.least + 0.5)

        self._add_greedily(sizes, range(len(sizes)), spare, gain)
