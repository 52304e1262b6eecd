"""Supervised steps between the others."""

from dataclasses import dataclass

from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.tasks.data.answers import answer_text


@dataclass
class Relift(Strategy):
    """Collects rows that only failed until they fill a step, which imitates their solutions."""

    column: str | None = None  # by default `solution`, or else the answer

    def prepare(self) -> None:
        """Read each row's solution."""
        examples = self.run_context.examples
        has_only_answers = all(
            "solution" not in example.row and example.prompt and example.answer is not None
            for example in examples
        )
        if has_only_answers and not self.column:
            self._solutions = [example.reference_text() for example in examples]
            return
        values = self.read_column(self.column or "solution", "a solution to imitate")
        self._solutions = ["" if value is None else answer_text(value) for value in values]

    def supply(self, places: int) -> list[Assignment]:
        """Fill all places with the latest failed rows, once there are enough of them."""
        failed_rows = self.memory.get("rows", [])
        if len(failed_rows) < places:
            return []
        self.memory["rows"] = []
        assignments = [self.run_context.assign(row) for row in failed_rows[-places:]]
        for assignment in assignments:
            assignment.spec.solution = self._solutions[assignment.row]
        return assignments

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Remember the rows that had no success, and have a solution."""
        failed_rows = self.memory.setdefault("rows", [])
        for outcome in outcomes:
            row = outcome.assignment.row
            if not outcome.successes() and self._solutions[row]:
                failed_rows.append(row)
