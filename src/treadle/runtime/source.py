"""Sources hand out work and hear how it ended."""

import itertools
import random
from collections.abc import Mapping
from typing import Any, Protocol

from treadle.errors import UserError
from treadle.runtime.groups import TRAIN, Group, Work


class Source(Protocol):
    def next(self) -> Work | None:
        """The next piece of work, or None when there is no more."""

    def observe(self, group: Group) -> None:
        """Called once for each piece of work, when its group is used or dropped."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class RowSource:
    """Every row once an epoch: shuffled by the seed and the epoch, or in order without a seed."""

    def __init__(
        self, rows: int, *, split: str = TRAIN, epochs: int | None = None, seed: int | None = None
    ) -> None:
        self.rows, self.split, self.epochs, self.seed = rows, split, epochs, seed
        self.handed_out = 0
        self._order: list[int] = []

    def next(self) -> Work | None:
        epoch, position = divmod(self.handed_out, self.rows)
        if self.epochs is not None and epoch >= self.epochs:
            return None
        if position == 0 or not self._order:
            self._order = list(range(self.rows))
            if self.seed is not None:
                random.Random(f"{self.seed}/{epoch}").shuffle(self._order)
        self.handed_out += 1
        return Work(self.split, self._order[position], epoch)

    def observe(self, group: Group) -> None:
        """The order of rows does not depend on their outcomes."""

    def state(self) -> dict[str, Any]:
        return {"rows": self.rows, "handed_out": self.handed_out}

    def restore(self, state: dict[str, Any]) -> None:
        if state.get("rows") != self.rows:
            raise UserError(
                f"The run was started on {state.get('rows', 'other')} rows, and the data now has {self.rows}. "
                "Put the old data back, or start a new run with this run's folder as its model."
            )
        self.handed_out, self._order = state["handed_out"], []


class MixSource:
    """Several sets of rows, numbered in a row, each as often as its weight says and each with epochs of its own."""

    def __init__(
        self, rows: Mapping[str, int], weights: list[float], *, seed: int, limit: int | None = None
    ) -> None:
        """It hands out `limit` rows in all."""
        self._sources = [
            RowSource(count, seed=seed + index) for index, count in enumerate(rows.values())
        ]
        self._names, self._firsts = list(rows), [0, *itertools.accumulate(rows.values())]
        self._weights, self._limit, self._drawn = (
            weights,
            limit,
            [0] * len(rows),
        )  # under these weights

    def next(self) -> Work | None:
        if (
            self._limit is not None
            and sum(source.handed_out for source in self._sources) >= self._limit
        ):
            return None
        index = min(
            range(len(self._drawn)), key=lambda own: (self._drawn[own] + 0.5) / self._weights[own]
        )
        self._drawn[index] += 1
        work = self._sources[index].next()
        return work and work._replace(row=self._firsts[index] + work.row)

    def observe(self, group: Group) -> None:
        """The order of rows does not depend on their outcomes."""

    def state(self) -> dict[str, Any]:
        sources = [source.state() for source in self._sources]
        return {
            "tasks": self._names,
            "sources": sources,
            "weights": self._weights,
            "drawn": list(self._drawn),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state.get("tasks") != self._names:
            raise UserError(
                "The run was started with other tasks, or in another order. Put them back, or start anew."
            )
        for source, own in zip(self._sources, state["sources"], strict=True):
            source.restore(own)
        self._drawn = (
            list(state["drawn"]) if state["weights"] == self._weights else [0] * len(self._names)
        )
