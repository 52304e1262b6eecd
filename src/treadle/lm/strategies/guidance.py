"""How to sample: with help from a column of the row. The tokens are trained in the context that had the help."""

import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from treadle.errors import UserError
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.runtime.settings import Share
from treadle.tasks.data.answers import answer_text, structure_in

HELPS = "helps the model"
MOST_LEAD, LEAST_LEAD = 0.9, 0.01  # of a solution's words


def _items(value: Any) -> list[Any]:
    """A list, or what a spreadsheet holds in its place: one spelled out, or one item a line."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = structure_in(value)
    if isinstance(value, list | tuple):
        return list(value)
    return (
        [] if value is None else [line.strip() for line in str(value).splitlines() if line.strip()]
    )


@dataclass
class Ruscarl(Strategy):
    """The first member sees a row's whole rubric and the last none of it, until it fades for all."""

    duty = HELPS

    column: str = "rubric"
    until: Share = 0.2  # of the run, when it is half gone
    steepness: PositiveFloat = 125.0
    heading: str = "A good answer meets these criteria:"

    def begin(self) -> None:
        self._rubrics = self.read(self.column, "a list of criteria", needs_prompt=False)

    def plan(self, assignments: list[Assignment]) -> None:
        progress, random = (
            self.run_context.history.step / self.run_context.total_steps,
            self.run_context.random(self.name),
        )
        strength = 0.5 - 0.5 * math.tanh(self.steepness * (progress - self.until) / 2)
        for assignment in assignments:
            members, items = assignment.brief.members, _items(self._rubrics[assignment.row])
            criteria = [
                own.get("criterion", own) if isinstance(own, dict) else own for own in items
            ]
            for place, member in enumerate(members):
                if count := round(
                    len(criteria) * strength * (1 - place / max(1, len(members) - 1))
                ):
                    shown = sorted(random.sample(range(len(criteria)), count))
                    member.hint = "\n- ".join(
                        [self.heading, *(answer_text(criteria[index]) for index in shown)]
                    )


@dataclass
class G2rpoA(Strategy):
    """Some members go on from the beginning of a solution, which shrinks as the pass rate grows."""

    duty = HELPS

    column: str = "solution"
    share: Share = 0.25  # of a group's members
    length: Share = 0.5  # of the solution's words, at first
    window: PositiveInt = 2  # steps that the latest is compared with

    def begin(self) -> None:
        self._solutions = self.read(self.column, "a worked solution")

    def plan(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            members, solution = assignment.brief.members, self._solutions[assignment.row]
            words = re.findall(r"\s*\S+", "" if solution is None else answer_text(solution))
            for member in members[: math.ceil(self.share * len(members))]:
                member.lead = "".join(
                    words[: int(self.memory.get("length", self.length) * len(words))]
                )

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        passes = [own.passes(episode) for own, episodes in outcomes for episode in episodes]
        rate, earlier = fmean(passes), self.memory.get("rates", [])
        factor = min(max(0.5, fmean(earlier or [rate]) / rate), 2) if rate else 2
        length = min(max(LEAST_LEAD, self.memory.get("length", self.length) * factor), MOST_LEAD)
        self.memory |= {"length": length, "rates": [*earlier, rate][-self.window :]}


@dataclass
class ScopeRl(Strategy):
    """A row that mostly fails is asked as a chain of its sub-questions, for partial credit."""

    duty = HELPS

    column: str = "subquestions"
    below: Share = 0.5  # the pass rate

    def begin(self) -> None:
        self._chains = []
        for example, value in zip(
            self.run_context.examples, self.read(self.column, "sub-questions"), strict=True
        ):
            try:
                self._chains.append(
                    [(str(own["question"]), own["answer"]) for own in _items(value)]
                )
            except (TypeError, KeyError):
                raise UserError(
                    f"{example.place}: '{self.column}' must be a list such as "
                    '[{"question": "...", "answer": "..."}].'
                ) from None

    def plan(self, assignments: list[Assignment]) -> None:
        for own, rate in zip(
            assignments,
            self.run_context.history.likely([own.row for own in assignments]),
            strict=True,
        ):
            if rate < self.below:
                own.brief.chain = self._chains[own.row]
