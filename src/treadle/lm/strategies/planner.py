"""The source of a run with strategies.

It plans in rounds, each of a step's worth of groups, and tells the strategies how they ended.
"""

import copy
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from treadle.errors import RunFailed
from treadle.lm.strategies.base import Assignment, GroupOutcome, RunContext, Strategy
from treadle.lm.strategies.history import Candidates
from treadle.lm.trajectory import scored
from treadle.runtime.groups import TRAIN, Group, Work
from treadle.runtime.source import Source

# Selectors weigh about this many rows of a larger task: half the latest measured, half at random.
MAX_CANDIDATES = 2048

_ASSIGNMENTS = TypeAdapter(list[Assignment])


class Planner:
    """Hands out the rows that the strategies choose, and keeps the plan for each."""

    def __init__(
        self,
        rows: Source,
        strategies: list[Strategy],
        run_context: RunContext,
        warn: Callable[[str], None],
    ) -> None:
        """`rows` gives each place its task, and also its row unless a selector draws that."""
        self.strategies = strategies
        self._rows = rows
        self._run_context = run_context
        self._history = run_context.history
        self._warn = warn
        self._selectors = [strategy for strategy in strategies if strategy.key == "select"]
        self._rows_by_task: dict[str, list[int]] = defaultdict(list)
        for row, example in enumerate(run_context.examples):
            self._rows_by_task[example.task].append(row)
        self._clear()

    def _clear(self) -> None:
        # The rest of the present round, and the plans that are handed out and have not ended.
        self._planned: list[Assignment] = []
        self._handed_out: dict[Work, Assignment] = {}
        # The groups that have ended, and that the strategies have not been told of.
        self._ended: list[Group] = []
        # True if no row can be selected until more groups have ended.
        self._is_stuck = False

    def next(self) -> Work | None:
        """Return the round's next piece of work, and plan a new round first if it has none."""
        self._report_outcomes()
        if not self._planned and not self._is_stuck:
            self._planned = self._plan_round()
        if not self._planned:
            return None
        assignment = self._planned.pop(0)
        work = _work_of(assignment)
        self._handed_out[work] = assignment
        return work

    def assignment(self, work: Work) -> Assignment:
        """Return the plan for a piece of work. Work from before the run had strategies has none."""
        if work in self._handed_out:
            return self._handed_out[work]
        return self._run_context.assign(work.row)

    def _plan_round(self) -> list[Assignment]:
        """Let the strategies fill some places themselves, and plan new rows for the others."""
        supplied = self._supplied_assignments()
        free_places = self._run_context.rows_per_step - len(supplied)
        works = self._next_works(free_places)
        if self._selectors:
            rows = self._select(works)
        else:
            rows = [work.row for work in works]
        if free_places > 0 and not rows:
            return []

        fresh = [self._run_context.assign(row) for row in rows]
        self._count_visits(fresh + supplied, works)
        if fresh:
            for strategy in self.strategies:
                strategy.plan(fresh)
        self._history.rounds += 1
        return fresh + supplied

    def _supplied_assignments(self) -> list[Assignment]:
        supplied: list[Assignment] = []
        for strategy in self.strategies:
            free_places = self._run_context.rows_per_step - len(supplied)
            if free_places:
                supplied += strategy.supply(free_places)
        return supplied

    def _next_works(self, count: int) -> list[Work]:
        works = [self._rows.next() for _ in range(count)]
        return [work for work in works if work is not None]

    def _count_visits(self, assignments: list[Assignment], works: list[Work]) -> None:
        """Give each plan an epoch that its row has not had, so that its seeds are new."""
        visits = self._history.visits
        # The history lacks the visits from before the run had strategies. The source knows those.
        # A round that spans two epochs can hold a row twice, and then the earlier epoch counts.
        source_epochs = {work.row: work.epoch for work in reversed(works)}
        for assignment in assignments:
            assignment.epoch = max(visits[assignment.row], source_epochs.get(assignment.row, 0))
            visits[assignment.row] = assignment.epoch + 1

    def _select(self, works: list[Work]) -> list[int]:
        """Draw a row for each piece of work, from the same task."""
        rng = self._run_context.random("select")
        places_by_task = Counter(self._run_context.examples[work.row].task for work in works)
        rows: list[int] = []
        for task, places in places_by_task.items():
            rows += self._draw(task, places, rng)
        # A task that has no row left gives its places to the others.
        tasks = list(self._rows_by_task)
        for task in rng.sample(tasks, len(tasks)):
            if len(rows) < len(works):
                rows += self._draw(task, len(works) - len(rows), rng)
        if works and not rows:
            self._get_stuck()
        return rows

    def _get_stuck(self) -> None:
        self._is_stuck = True
        names = " and ".join(selector.name for selector in self._selectors)
        reason = f"because select ({names}) gives every row a weight of 0."
        if self._history.step == 0:
            raise RunFailed(f"Nothing is left to train on, {reason}")
        self._warn(f"The run ends early, {reason} Are all solved?")

    def _draw(self, task: str, count: int, rng: random.Random) -> list[int]:
        """Draw a task's rows by the selectors' weights. A row repeats only if too few are left."""
        candidates = self._candidates(task, rng)
        weights = np.prod([selector.weigh(candidates) for selector in self._selectors], axis=0)
        is_possible = weights > 0
        rows = np.array(candidates.numbers)[is_possible]

        # Sorting by log-weight plus Gumbel noise is the same as drawing without replacement.
        noise = np.random.default_rng(rng.getrandbits(64)).gumbel(size=len(rows))
        scores = np.log(weights[is_possible]) + noise
        # Rows that are being sampled come last.
        is_handed_out = np.isin(rows, [work.row for work in self._handed_out])
        order = np.lexsort((-scores, is_handed_out))
        if len(rows) == 0:
            return []
        return np.resize(rows[order], count).tolist()

    def _candidates(self, task: str, rng: random.Random) -> Candidates:
        rows = self._rows_by_task[task]
        if len(rows) > MAX_CANDIDATES:
            latest = self._history.latest(MAX_CANDIDATES // 2)
            measured = [row for row in latest if self._run_context.examples[row].task == task]
            rows = sorted({*measured, *rng.sample(rows, MAX_CANDIDATES // 2)})
        return Candidates(self._history, rows)

    def observe(self, group: Group) -> None:
        """Keep a group that has ended, until the rest of its step has too."""
        self._ended.append(group)

    def _report_outcomes(self) -> None:
        """Tell the strategies of a step's groups together, in the order of the run."""
        if not self._ended:
            return
        outcomes = []
        for group in sorted(self._ended, key=lambda group: group.lease.order):
            assignment = self.assignment(group.lease.work)
            self._handed_out.pop(group.lease.work, None)
            rollouts = [episode for episode in scored(group) if episode.traits.is_rollout]
            if rollouts:
                outcome = GroupOutcome(assignment, rollouts)
                self._measure_pass_rate(outcome)
                rewards = [episode.reward or 0.0 for episode in rollouts]
                self._history.note_rewards(assignment.row, rewards)
                outcomes.append(outcome)

        newest_version = max(group.lease.version for group in self._ended)
        self._history.step = 1 + max(self._history.step, newest_version)
        if outcomes:
            for strategy in self.strategies:
                strategy.observe(outcomes)
        self._ended = []
        self._is_stuck = False

    def _measure_pass_rate(self, outcome: GroupOutcome) -> None:
        """Record a row's pass rate, unless too few of its episodes did without help."""
        least_episodes = min(2, len(outcome.episodes))
        # All episodes of a chain have help, and to pass it they still answer the row's question.
        if not outcome.assignment.spec.chain:
            outcome = outcome.unhinted()
        if len(outcome.episodes) >= least_episodes:
            self._history.measure(outcome.assignment.row, outcome.pass_rate())

    def state(self) -> dict[str, Any]:
        """Return the place in the rows, the open plans and the strategies' memories, as JSON."""
        self._report_outcomes()
        memories = {strategy.name: strategy.memory for strategy in self.strategies}
        saved = {
            "history": self._history.state(),
            "planned": _ASSIGNMENTS.dump_python(self._planned, mode="json"),
            "out": _ASSIGNMENTS.dump_python(list(self._handed_out.values()), mode="json"),
            "memories": copy.deepcopy(memories),
        }
        return self._rows.state() | {"strategies": saved}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to what `state` returned, or to the state of a run that had no strategies."""
        self._rows.restore(state)
        self._clear()
        saved = copy.deepcopy(state.get("strategies", {}))
        self._history.restore(saved.get("history", {}))
        self._planned = _ASSIGNMENTS.validate_python(saved.get("planned", []))
        for assignment in _ASSIGNMENTS.validate_python(saved.get("out", [])):
            self._handed_out[_work_of(assignment)] = assignment
        memories = saved.get("memories", {})
        for strategy in self.strategies:
            strategy.memory = memories.get(strategy.name, {})


def _work_of(assignment: Assignment) -> Work:
    return Work(TRAIN, assignment.row, assignment.epoch)
