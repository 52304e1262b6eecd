"""Supervised steps between the others."""

from dataclasses import dataclass, replace

from pydantic import PositiveInt

from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy, entropy_of
from treadle.lm.strategies.reuse import recalled, remember, stored
from treadle.lm.trajectory import Origin, Trajectory
from treadle.runtime.settings import Share
from treadle.tasks.data.answers import answer_text


@dataclass
class Relift(Strategy):
    """Rows that only failed wait until they fill a step, which imitates their solutions."""

    column: str | None = None  # by default `solution`, or else the answer

    def begin(self) -> None:
        examples = self.run_context.examples
        if self.column or any(
            "solution" in own.row or not own.prompt or own.answer is None for own in examples
        ):
            solutions = self.read(self.column or "solution", "a solution to imitate")
            self._solutions = [
                "" if solution is None else answer_text(solution) for solution in solutions
            ]
        else:
            self._solutions = [example.right_text() for example in examples]

    def supply(self, places: int) -> list[Assignment]:
        if len(waiting := self.memory.get("rows", [])) < places:
            return []
        assignments, self.memory["rows"] = (
            [self.run_context.assign(row) for row in waiting[-places:]],
            [],
        )
        for assignment in assignments:
            assignment.brief.solution = self._solutions[assignment.row]
        return assignments

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        failed = [own.row for own, episodes in outcomes if not any(map(own.passes, episodes))]
        self.memory["rows"] = self.memory.get("rows", []) + [
            row for row in failed if self._solutions[row]
        ]


@dataclass
class Entropulse(Strategy):
    """When the entropy has collapsed, a step imitates the successes of earlier, more varied policies."""

    below: Share = 0.25  # of the entropy in the step of the first success
    rest: PositiveInt = 4  # steps between two pulses
    each: PositiveInt = 4  # distinct successes of a row
    rows: PositiveInt = 512

    def supply(self, places: int) -> list[Assignment]:
        successes, step = self.memory.get("successes", {}), self.run_context.history.step
        is_due = self.memory.get("has_collapsed") and step > self.memory.get("rests_until", -1)
        if not is_due or len(successes) < places:
            return []
        self.memory["rests_until"] = step + self.rest
        rows = self.run_context.random(self.name).sample(list(successes), places)
        return [
            self.run_context.assign(int(row), recalled(successes[row], Origin.SUPERVISED))
            for row in rows
        ]

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        successes, entropy = self.memory.setdefault("successes", {}), entropy_of(outcomes)
        for assignment, episodes in outcomes:
            known = successes.get(str(assignment.row), [])
            for episode in episodes:
                is_new = all(own["messages"] != episode.messages for own in known)
                if (
                    assignment.passes(episode)
                    and not episode.hinted
                    and is_new
                    and len(known) < self.each
                ):
                    remember(
                        successes,
                        assignment.row,
                        known := [*known, stored(_as_example(episode))],
                        self.rows,
                    )
        if successes:
            self.memory["has_collapsed"] = entropy < self.below * self.memory.setdefault(
                "entropy", entropy
            )


def _as_example(episode: Trajectory) -> Trajectory:
    calls = [replace(call, temperature=1.0) for call in episode.calls]
    return Trajectory(calls, episode.messages, given_advantage=1.0, task=episode.task)
