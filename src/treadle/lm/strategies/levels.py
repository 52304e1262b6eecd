"""Which rows, where they come in levels of difficulty: each task has a frontier that follows the model."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from treadle.errors import UserError
from treadle.lm.strategies.base import GroupOutcome, Strategy
from treadle.lm.strategies.history import Candidates
from treadle.runtime.settings import Share


@dataclass
class _Levels(Strategy):
    """A level is the rank of a row's difficulty among its task's."""

    duty = "sets the level"

    column: str = "difficulty"

    def begin(self) -> None:
        given = self.read(self.column, "each row's difficulty", needs_prompt=False)
        examples, values = self.run_context.examples, []
        for example, value in zip(examples, given, strict=True):
            try:
                values.append(float(value))
            except (TypeError, ValueError):
                values.append(math.nan)
            if not math.isfinite(values[-1]):
                raise UserError(
                    f"{example.place}: '{self.column}' is {value!r:.40}, and {self.name} needs a number."
                )
        self._levels, self._hardest, tasks = (
            np.zeros(len(examples), int),
            {},
            np.array([e.task for e in examples]),
        )
        for task in self.run_context.pass_thresholds:
            self._levels[tasks == task] = np.unique(
                np.array(values)[tasks == task], return_inverse=True
            )[1]
            self._hardest[task] = int(self._levels[tasks == task].max())

    def weigh(self, candidates: Candidates) -> np.ndarray:
        levels = self._levels[candidates.numbers]
        weights = self._chances(candidates.task, levels) / np.bincount(levels)[levels]
        return (
            weights if weights.any() else np.ones(len(levels))
        )  # its levels are too rare to be among them

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        by_task = defaultdict[str, list[tuple[int, bool]]](list)
        for assignment, episodes in outcomes:
            task, level = (
                self.run_context.examples[assignment.row].task,
                int(self._levels[assignment.row]),
            )
            for episode in episodes:
                if not episode.hinted:
                    by_task[task].append((level, assignment.passes(episode)))
        for task, results in by_task.items():
            self._move(task, results)

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _move(self, task: str, results: list[tuple[int, bool]]) -> None:
        raise NotImplementedError


@dataclass
class Rlve(_Levels):
    """Draws from the top `window` levels, and goes up when the top one is mastered."""

    window: PositiveInt = 4
    accuracy: Share = 0.9
    groups: PositiveInt = 8  # at the top level, before it is judged

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        top, _ = self.memory.get(task, (0, []))
        return (top - self.window < levels) & (levels <= top)

    def _move(self, task: str, results: list[tuple[int, bool]]) -> None:
        top, passes = self.memory.get(task, (0, []))
        passes = passes + [passed for level, passed in results if level == top]
        if len(passes) >= self.groups * self.run_context.group_size:
            top, passes = (
                min(top + (sum(passes) / len(passes) >= self.accuracy), self._hardest[task]),
                [],
            )
        self.memory[task] = [top, passes]


@dataclass
class Scaler(_Levels):
    """Moves the level up and down to hold a pass rate."""

    target: Share = 0.5
    speed: PositiveFloat = (
        1.0  # levels a step, for each unit by which the pass rate is off the target
    )

    def _chances(self, task: str, levels: np.ndarray) -> np.ndarray:
        return (1 - abs(levels - self.memory.get(task, 0))).clip(min=0)

    def _move(self, task: str, results: list[tuple[int, bool]]) -> None:
        rate = sum(passed for _, passed in results) / len(results)
        moved = self.memory.get(task, 0) + self.speed * (rate - self.target)
        self.memory[task] = min(max(0, moved), self._hardest[task])
