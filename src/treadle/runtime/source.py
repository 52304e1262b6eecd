"""Sources hand out work, and are told how it ended."""

import itertools
import random
from collections.abc import Mapping
from typing import Any, Protocol

from treadle.errors import UserError
from treadle.runtime.groups import TRAIN, Group, Work


class Source(Protocol):
    """Decides what is rolled out next. Its state is part of each checkpoint."""

    def next(self) -> Work | None:
        """Return the next piece of work, or None if there is no more."""

    def observe(self, group: Group) -> None:
        """Take note of how a piece of work ended, once its group is trained on or dropped."""

    def state(self) -> dict[str, Any]:
        """Return its place in the data, as JSON."""

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a place that `state` returned."""


class RowSource:
    """Hands out every row once an epoch: shuffled by the seed, or in order if there is none."""

    def __init__(
        self, rows: int, *, split: str = TRAIN, epochs: int | None = None, seed: int | None = None
    ) -> None:
        self.rows = rows
        self.split = split
        self.epochs = epochs
        self.seed = seed
        self.handed_out = 0
        # The rows of the present epoch, in the order that they are handed out.
        self._order: list[int] = []

    def next(self) -> Work | None:
        """Return the next row, or None after the last epoch."""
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
        """Do nothing, because the order of rows does not depend on their outcomes."""

    def state(self) -> dict[str, Any]:
        """Return how many rows were handed out. The order follows from the seed."""
        return {"rows": self.rows, "handed_out": self.handed_out}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a saved place, unless the number of rows has changed."""
        if state.get("rows") != self.rows:
            raise UserError(
                f"The run was started on {state.get('rows', 'other')} rows, and the data now has "
                f"{self.rows}. Put the old data back, or start a new run with this run's folder as "
                "its model."
            )
        self.handed_out = state["handed_out"]
        self._order = []


class MixSource:
    """Draws from several tasks' rows, from each as often as its weight says.

    The rows are numbered through, task after task. Each task has epochs of its own.
    """

    def __init__(
        self, rows: Mapping[str, int], weights: list[float], *, seed: int, limit: int | None = None
    ) -> None:
        """Take each task's number of rows and its weight. It hands out `limit` rows in all."""
        self._names = list(rows)
        self._sources = [
            RowSource(count, seed=seed + task) for task, count in enumerate(rows.values())
        ]
        self._first_rows = [0, *itertools.accumulate(rows.values())]
        self._weights = weights
        self._limit = limit
        # How many rows each task has given under these weights.
        self._drawn = [0] * len(rows)

    def next(self) -> Work | None:
        """Return a row of the task that is furthest behind its share."""
        handed_out = sum(source.handed_out for source in self._sources)
        if self._limit is not None and handed_out >= self._limit:
            return None
        task = min(range(len(self._sources)), key=self._progress)
        self._drawn[task] += 1
        work = self._sources[task].next()
        assert work is not None, "a task's epochs never end"
        return work._replace(row=self._first_rows[task] + work.row)

    def _progress(self, task: int) -> float:
        # The half row spreads each task's turns evenly, as in the Sainte-Laguë method.
        return (self._drawn[task] + 0.5) / self._weights[task]

    def observe(self, group: Group) -> None:
        """Do nothing, because the order of rows does not depend on their outcomes."""

    def state(self) -> dict[str, Any]:
        """Return each task's place, and how the draws were shared out so far."""
        return {
            "tasks": self._names,
            "sources": [source.state() for source in self._sources],
            "weights": self._weights,
            "drawn": list(self._drawn),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. New weights apply from here on, and make up for nothing."""
        if state.get("tasks") != self._names:
            raise UserError(
                "The run was started with other tasks, or in another order. Put them back, or "
                "start anew."
            )
        for source, source_state in zip(self._sources, state["sources"], strict=True):
            source.restore(source_state)
        if state["weights"] == self._weights:
            self._drawn = list(state["drawn"])
        else:
            self._drawn = [0] * len(self._names)
