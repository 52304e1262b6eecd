"""How to sample: how many episodes each row gets, at what temperature and from which weights."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from treadle.errors import UserError
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.settings import MAX_TEMPERATURE, MIN_TEMPERATURE
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy, entropy_of
from treadle.runtime.settings import Share

Several = Annotated[int, Field(ge=2)]
ENTROPY_SLOPE = 14  # ln V + ln ln V, for a vocabulary of about 100,000


@dataclass
class _Budget(Strategy):
    """Shares out a round's episodes, whose mean stays `group_size`."""

    duty = "shares out the episodes"

    least: Several = 2
    most: Several | None = None  # by default four times `group_size`

    def begin(self) -> None:
        self._most = self.most or 4 * self.run_context.group_size
        if not self.least <= self.run_context.group_size <= self._most:
            raise UserError(
                f"{self.name} needs a group_size from its least ({self.least}) to its most ({self._most})."
            )

    def plan(self, assignments: list[Assignment]) -> None:
        history, rows = self.run_context.history, [assignment.row for assignment in assignments]
        if history.rates:
            sizes = [self.least] * len(rows)
            self._share(
                history.likely(rows), sizes, (self.run_context.group_size - self.least) * len(rows)
            )
            for assignment, size in zip(assignments, sizes, strict=True):
                assignment.brief.members = GroupSpec.of(size).members

    def _share(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        raise NotImplementedError

    def _deal(
        self, sizes: list[int], among: Iterable[int], count: int, gain: Callable[[int, int], float]
    ) -> int:
        """Each further episode goes where it gains most. Returns how many found no room."""
        heap = sorted((-gain(row, sizes[row]), row) for row in among if sizes[row] < self._most)
        while count and heap:
            _, row = heapq.heappop(heap)
            sizes[row], count = sizes[row] + 1, count - 1
            if sizes[row] < self._most:
                heapq.heappush(heap, (-gain(row, sizes[row]), row))
        return count


@dataclass
class Coba(_Budget):
    """By a Beta density over pass rates, whose peak moves from easy rows to hard ones as the model improves."""

    sharpness: Annotated[float, Field(gt=2)] = 11.0  # the sum of the Beta density's two parameters
    by_value: Share = 0.7  # of the spare episodes; the rest go to rows that hardly ever pass

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        self.memory["failing"] = 1 - fmean(
            fmean(map(own.passes, episodes)) for own, episodes in outcomes
        )

    def _share(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        failing = self.memory.get("failing", 0.5)
        failing = failing if failing > 0.5 else 1 / (1 + math.exp(-10 * (failing - 0.5)))
        a, scale = 1 + (self.sharpness - 2) * failing, 3 + 9 * min(1, rates.var() * 6)
        density, speed = (
            rates ** (a - 1) * (1 - rates) ** (self.sharpness - a - 1),
            rates * (1 - rates) / scale,
        )

        def gain(row: int, size: int) -> float:
            return density[row] * (
                math.exp(-size * speed[row]) - math.exp(-(size + 1) * speed[row])
            )

        live, hardest = (
            np.flatnonzero((rates >= 0.05) & (rates <= 0.99)),
            np.flatnonzero(rates < 0.05),
        )
        left = (
            spare - (valued := round(spare * self.by_value)) + self._deal(sizes, live, valued, gain)
        )
        left = self._deal(
            sizes, live, self._deal(sizes, hardest, left, lambda _, size: -size), gain
        )
        self._deal(sizes, range(len(sizes)), left, lambda _, size: -size)


@dataclass
class E3(_Budget):
    """In proportion to the rank of a row's difficulty."""

    def _share(self, rates: np.ndarray, sizes: list[int], spare: int) -> None:
        ranks = (rates[:, None] < rates).sum(1) + (rates[:, None] == rates).sum(1) / 2
        self._deal(
            sizes,
            range(len(sizes)),
            spare,
            lambda row, size: ranks[row] / (size - self.least + 0.5),
        )


@dataclass
class E3Temperature(Strategy):
    """Holds the entropy at a target, which is the first step's unless it is given."""

    entropy: PositiveFloat | None = None

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            assignment.brief.temperature = self.memory.get("temperature")

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        now, base = entropy_of(outcomes), self.run_context.temperature
        target, old = (
            self.entropy or self.memory.setdefault("first", now),
            self.memory.get("temperature", base),
        )
        new = old * (1 + old * math.log(target / now) / ENTROPY_SLOPE)
        self.memory["temperature"] = min(
            max(new, base / 2, MIN_TEMPERATURE), 2 * base, MAX_TEMPERATURE
        )


@dataclass
class Ar3po(Strategy):
    """A group is sampled in stages, until one has a success."""

    stages: Several = 2

    def begin(self) -> None:
        if self.run_context.group_size < (least := 2 * self.stages):
            raise UserError(
                f"{self.name} samples a group in {self.stages} stages. Raise group_size to {least}."
            )

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            assignment.stages = min(self.stages, len(assignment.brief.members) // 2)


@dataclass
class CrossPolicy(Strategy):
    """Older weights answer some model calls."""

    lag: PositiveInt = 2  # steps; workers hold as many more versions
    share: Share = 0.25  # of the model calls

    def begin(self) -> None:
        self.older_versions = self.lag

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            assignment.brief.older_share = self.share
