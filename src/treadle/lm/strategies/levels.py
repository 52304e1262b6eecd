"""Curricula for rows that come in levels of difficulty. Each task's level follows the model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from treadle.errors import UserError
from treadle.lm.strategies.base import GroupOutcome, Strategy
from treadle.lm.strategies.history import Candidates
from treadle.runtime.settings import Share
from treadle.tasks.data.examples import Example


class _Attempt(NamedTuple):
    """How one episode without help went."""

    level: int
    passed: bool


@dataclass
class _Curriculum(Strategy):
    """Draws rows by their level, which is the rank of a row's difficulty within its task."""

    exclusive_job = "sets the level"

    column: str = "difficulty"

    def prepare(self) -> None:
        """Work out each row's level, and each task's highest."""
        examples = self.run_context.examples
        values = self.read_column(self.column, "each row's difficulty", needs_prompt=False)
        pairs = zip(examples, values, strict=True)
        difficulties = np.array([self._as_number(example, value) for example, value in pairs])

        tasks = np.array([example.task for example in examples])
        self._levels = np.zeros(len(examples), int)
        self._highest_level: dict[str, int] = {}
        for task in self.run_context.pass_thresholds:
            _, ranks = np.unique(difficulties[tasks == task], return_inverse=True)
            self._levels[tasks == task] = ranks
            self._highest_level[task] = int(ranks.max())

    def _as_number(self, example: Example, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(
                f"{example.place}: '{self.column}' is {value!r:.40}, and {self.name} needs a "
                "number."
            )
        return number

    def weigh(self, candidates: Candidates) -> np.ndarray:
        """Share each level's chance equally among its candidates."""
        levels = self._levels[candidates.numbers]
        rows_of_level = np.bincount(levels)[levels]
        weights = self._chances(candidates.task, levels) / rows_of_level
        if not weights.any():
            # The wanted levels are too rare to be among the candidates.
            return np.ones(len(levels))
        return weights

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Move each task's level by how its episodes without help went."""
        attempts_by_task: dict[str, list[_Attempt]] = defaultdict(list)
        for outcome in outcomes:
            row = outcome.assignment.row
            task = self.run_context.examples[row].task
            for passed in outcome.unhinted().passes():
                attempts_by_task[task].append(_Attempt(int(self._levels[row]), passed))
        for task, attempts in attempts_by_task.items():
            self._move(task, attempts)

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        """Return the weight of each of these levels, for a task."""
        raise NotImplementedError

    def _move(self, task: str, attempts: list[_Attempt]) -> None:
        """Change a task's level, after a step."""
        raise NotImplementedError


@dataclass
class Rlve(_Curriculum):
    """Draws from the top `window` levels, and goes up when the top one is mastered."""

    window: PositiveInt = 4
    accuracy: Share = 0.9
    groups: PositiveInt = 8  # at the top level, before it is judged

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        top, _ = self.memory.get(task, (0, []))
        return (top - self.window < levels) & (levels <= top)

    def _move(self, task: str, attempts: list[_Attempt]) -> None:
        top, passes = self.memory.get(task, (0, []))
        passes = passes + [attempt.passed for attempt in attempts if attempt.level == top]
        if len(passes) >= self.groups * self.run_context.group_size:
            if passes.count(True) / len(passes) >= self.accuracy:
                top += 1
            top = min(top, self._highest_level[task])
            passes = []
        self.memory[task] = [top, passes]


@dataclass
class Scaler(_Curriculum):
    """Moves the level up and down to hold a pass rate."""

    target: Share = 0.5
    # In levels a step, for each unit by which the pass rate is off the target.
    speed: PositiveFloat = 1.0

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        # The level is a real number, and the two whole levels around it share the draws.
        distances = abs(levels - self.memory.get(task, 0))
        return (1 - distances).clip(min=0)

    def _move(self, task: str, attempts: list[_Attempt]) -> None:
        passes = [attempt.passed for attempt in attempts]
        rate = passes.count(True) / len(passes)
        level = self.memory.get(task, 0) + self.speed * (rate - self.target)
        self.memory[task] = min(max(0, level), self._highest_level[task])
