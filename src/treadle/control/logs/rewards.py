"""The setting `reward`: works out each step's reward by calling the user's function.

A step leads from one row to the next. `reward(row)` sees the row in which the action was taken,
and `reward(row, next_row)` also the row that it led to.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from treadle.control.logs.columns import named_column
from treadle.control.logs.numbers import ColumnReader
from treadle.control.logs.row_errors import Place
from treadle.errors import UserError
from treadle.tasks.functions import load_function, name_of, user_traceback
from treadle.tasks.settings import Function


class _BadCell(BaseException):
    """Leaves a reward function at a cell that has no value. Its `except Exception` lets it pass."""


class TableRows:
    """Gives a reward function the rows of one table. A column is parsed when it is first used."""

    def __init__(self, reader: ColumnReader) -> None:
        self.table = reader.table
        self._reader = reader
        self._columns: dict[str, str] = {}  # by the function's spelling

    def row(self, number: int) -> "Row":
        """Return the row with that number."""
        return Row(self, number)

    def value(self, name: str, row: int) -> Any:
        """Return a cell as a float, as an array if it is a list, or else as text."""
        if name not in self._columns:
            present = list(self.table.columns)
            self._columns[name] = named_column(present, name, "reward", self.table.name)
        column = self._columns[name]
        texts = self._reader.texts(column)
        if texts is not None:
            return texts[row]
        numbers = self._reader.numbers(column)[row]
        if math.isnan(numbers[0]):
            raise _BadCell(self._reader.describe_cell(column, row))
        if len(numbers) == 1:
            return float(numbers[0])
        return numbers.copy()


class Row(Mapping[str, Any]):
    """One row's cells, by the names of their columns as the setting `columns` takes them."""

    def __init__(self, rows: TableRows, number: int) -> None:
        self._rows = rows
        self._number = number

    def __getitem__(self, name: str) -> Any:
        return self._rows.value(name, self._number)

    def __iter__(self) -> Iterator[str]:
        return map(self._rows.table.heading, self._rows.table.columns)

    def __len__(self) -> int:
        return len(self._rows.table.columns)


class RewardFunction(NamedTuple):
    """A function of the user's, ready to be called."""

    name: str
    function: Callable[..., Any]
    sees_next_row: bool

    @classmethod
    def load(cls, given: Function) -> "RewardFunction":
        """Find the function, and refuse one that takes neither one row nor two."""
        if isinstance(given, str) and ":" not in given:
            raise UserError(
                f"reward: '{given}' does not name a function. Write FILE.py:FUNCTION. "
                f"If it is a column: --set columns.reward={given}"
            )
        function = load_function(given, "reward")
        name = name_of(given)
        if _takes(function, 1):
            return cls(name, function, sees_next_row=False)
        if _takes(function, 2):
            return cls(name, function, sees_next_row=True)
        raise UserError(f"reward: {name} must take (row) or (row, next_row).")

    def __call__(self, row: Row, next_row: Row) -> float:
        """Return the reward of the step between two rows."""
        arguments = [row, next_row] if self.sees_next_row else [row]
        try:
            reward = self.function(*arguments)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            traceback = user_traceback(error)
            raise UserError(f"the reward {self.name} raised an exception:\n{traceback}") from None
        if isinstance(reward, np.ndarray | np.generic) and reward.size == 1:
            reward = reward.item()
        if not (isinstance(reward, Real) and math.isfinite(reward)):
            raise UserError(
                f"the reward {self.name} returned {reward!r:.60}. It must return a finite number."
            )
        return float(reward)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def compute_rewards(
    functions: Sequence[RewardFunction],
    row_at: Callable[[int], Row],
    next_rows: np.ndarray,
    is_wanted: np.ndarray,
    place: Place,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the functions' sum for each row that `is_wanted`, and the reasons for failures.

    `next_rows` has the number of the row that each led to. A step that needs a bad cell gets a
    reason and the reward 0, and all others the reason "".
    """
    rewards = np.zeros(len(next_rows))
    reasons = np.full(len(next_rows), "", object)
    for number in np.flatnonzero(is_wanted).tolist():
        row = row_at(number)
        next_row = row_at(next_rows[number])
        try:
            rewards[number] = sum(function(row, next_row) for function in functions)
        except _BadCell as cell:
            reasons[number] = f"the reward needs a cell, and {cell}"
        except UserError as error:
            raise UserError(f"{place(number)}: {error}") from None
    return rewards, reasons
