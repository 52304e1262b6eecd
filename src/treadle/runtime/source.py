"""Sources hand out work and hear how it ended."""

import random
from typing import Any, Protocol

from treadle.errors import UserError
from treadle.runtime.groups import TRAIN, Group, Work


class Source(Protocol):
    def next(self) -> Work | None:
        """The next piece of work, or None when there is no more."""

    def hear(self, group: Group) -> None:
        """Called once for each piece of work, when its group is used or dropped."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class RowSource:
    """Every row once an epoch: shuffled by the seed and the epoch, or in order without a seed."""

    def __init__(self, rows: int, *, split: str = TRAIN, epochs: int | None = None, seed: int | None = None) -> None:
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

    def hear(self, group: Group) -> None:
        """The order of rows does not depend on their outcomes."""

    def state(self) -> dict[str, Any]:
        return {"rows": self.rows, "handed_out": self.handed_out}

    def restore(self, state: dict[str, Any]) -> None:
        if state["rows"] != self.rows:
            raise UserError(
                f"The run was started on {state['rows']} rows, and the data now has {self.rows}. "
                "Put the old data back, or start a new run with this run's folder as its model."
            )
        self.handed_out, self._order = state["handed_out"], []
