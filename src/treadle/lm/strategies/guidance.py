"""Sampling with help from a column of the row. Tokens are trained in the context that had it."""

from dataclasses import dataclass
from typing import Any

from treadle.errors import UserError
from treadle.lm.strategies.base import Assignment, Strategy
from treadle.runtime.settings import Share
from treadle.tasks.data.answers import structure_in

HELPS_THE_MODEL = "helps the model"


def list_items(value: Any) -> list[Any]:
    """Return the items of a list. A spreadsheet may spell it out, or give one item a line."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = structure_in(value)
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [line.strip() for line in str(value).splitlines() if line.strip()]


@dataclass
class ScopeRl(Strategy):
    """Asks a row that mostly fails as a chain of its sub-questions, for partial credit."""

    exclusive_job = HELPS_THE_MODEL

    column: str = "subquestions"
    below: Share = 0.5  # the pass rate under which a row is asked as a chain

    def prepare(self) -> None:
        """Read each row's sub-questions, with their answers."""
        self._chains = []
        values = self.read_column(self.column, "sub-questions")
        for example, value in zip(self.run_context.examples, values, strict=True):
            try:
                chain = [(str(item["question"]), item["answer"]) for item in list_items(value)]
            except (TypeError, KeyError):
                raise UserError(
                    f"{example.place}: '{self.column}' must be a list such as "
                    '[{"question": "...", "answer": "..."}].'
                ) from None
            self._chains.append(chain)

    def plan(self, assignments: list[Assignment]) -> None:
        """Give a chain to each row that is likely to fail."""
        rates = self.run_context.history.likely([assignment.row for assignment in assignments])
        for assignment, rate in zip(assignments, rates, strict=True):
            if rate < self.below:
                assignment.spec.chain = self._chains[assignment.row]
