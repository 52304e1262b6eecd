"""The source of a run with strategies. It plans a step's worth of groups at a time, and hears how they ended."""

import copy
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from treadle.errors import RunFailed
from treadle.lm.strategies.base import Assignment, GroupOutcome, RunContext, Strategy
from treadle.lm.strategies.history import Candidates
from treadle.lm.trajectory import scored
from treadle.runtime.groups import TRAIN, Group, Work
from treadle.runtime.source import Source

CANDIDATES = 2048  # of a larger task, half are the latest measured and half are drawn
_ASSIGNMENTS = TypeAdapter(list[Assignment])


class Planner:
    def __init__(
        self,
        rows: Source,
        strategies: list[Strategy],
        run_context: RunContext,
        warn: Callable[[str], None],
    ) -> None:
        """`rows` gives each place its task, and its row unless that is selected."""
        self._rows, self.strategies, self._run_context, self._warn = (
            rows,
            strategies,
            run_context,
            warn,
        )
        self._selectors = [strategy for strategy in strategies if strategy.key == "select"]
        self._by_task = defaultdict[str, list[int]](list)
        for row, example in enumerate(run_context.examples):
            self._by_task[example.task].append(row)
        self._forget()

    def _forget(self) -> None:
        self._planned: list[Assignment] = []
        self._out: dict[Work, Assignment] = {}
        self._heard: list[Group] = []
        self._is_stuck = False  # no row can be selected, until more is heard

    def next(self) -> Work | None:
        self._digest()
        if not (self._planned or self._is_stuck):
            self._planned = self._plan_round()
        if not self._planned:
            return None
        assignment = self._planned.pop(0)
        self._out[work := _work(assignment)] = assignment
        return work

    def assignment(self, work: Work) -> Assignment:
        """Work from before the run had strategies gets the plain one."""
        return self._out.get(work) or self._run_context.assign(work.row)

    def _plan_round(self) -> list[Assignment]:
        run_context, supplied = self._run_context, list[Assignment]()
        for strategy in self.strategies:
            if places := run_context.rows_per_step - len(supplied):
                supplied += strategy.supply(places)
        works = [
            work
            for _ in range(run_context.rows_per_step - len(supplied))
            if (work := self._rows.next())
        ]
        fresh = [
            run_context.assign(row)
            for row in (self._select(works) if self._selectors else [w.row for w in works])
        ]
        if not fresh and len(supplied) < run_context.rows_per_step:
            return []
        visits, epochs = run_context.history.visits, {work.row: work.epoch for work in works}
        for assignment in (
            fresh + supplied
        ):  # visits are not known from before the run had strategies
            assignment.epoch = max(visits[assignment.row], epochs.get(assignment.row, 0))
            visits[assignment.row] = assignment.epoch + 1
        for strategy in self.strategies if fresh else ():
            strategy.plan(fresh)
        run_context.history.rounds += 1
        return fresh + supplied

    def _select(self, works: list[Work]) -> list[int]:
        """A task that has no row left gives its places to the others."""
        rows, stream = list[int](), self._run_context.random("select")
        places = Counter(self._run_context.examples[work.row].task for work in works)
        for task, count in places.items():
            rows += self._draw(self._candidates(task, stream), count, stream)
        for task in stream.sample(list(self._by_task), len(self._by_task)):
            if len(rows) < len(works):
                rows += self._draw(self._candidates(task, stream), len(works) - len(rows), stream)
        if works and not rows:
            self._is_stuck, names = (
                True,
                " and ".join(selector.name for selector in self._selectors),
            )
            if not self._run_context.history.step:
                raise RunFailed(
                    f"Nothing is left to train on, because select ({names}) gives every row a weight of 0."
                )
            self._warn(
                f"The run ends early, because select ({names}) gives every row a weight of 0. Are all solved?"
            )
        return rows

    def _candidates(self, task: str, stream: random.Random) -> Candidates:
        history, rows = self._run_context.history, self._by_task[task]
        if len(rows) > CANDIDATES:
            measured = [
                row for row in history.latest(CANDIDATES // 2) if history.examples[row].task == task
            ]
            rows = sorted({*measured, *stream.sample(rows, CANDIDATES // 2)})
        return Candidates(history, rows)

    def _draw(self, candidates: Candidates, count: int, stream: random.Random) -> list[int]:
        """Without replacement while there are enough, and rows that are being sampled come last."""
        weights = np.prod([selector.weigh(candidates) for selector in self._selectors], 0)
        rows, weights = np.array(candidates.numbers)[weights > 0], weights[weights > 0]
        keys = np.log(weights) + np.random.default_rng(stream.getrandbits(64)).gumbel(
            size=len(rows)
        )
        order = np.lexsort((-keys, np.isin(rows, [work.row for work in self._out])))
        return np.resize(rows[order], count).tolist() if len(rows) else []

    def observe(self, group: Group) -> None:
        self._heard.append(group)

    def _digest(self) -> None:
        """A step's groups together, in the order of the run."""
        if not self._heard:
            return
        history, outcomes = self._run_context.history, []
        for group in sorted(self._heard, key=lambda group: group.lease.order):
            assignment = self.assignment(group.lease.work)
            self._out.pop(group.lease.work, None)
            if episodes := [episode for episode in scored(group) if episode.is_rollout]:
                outcomes.append(GroupOutcome(assignment, episodes))
                telling = [
                    episode for episode in episodes if assignment.brief.chain or not episode.hinted
                ]
                if len(telling) >= min(2, len(episodes)):
                    history.measure(assignment.row, fmean(map(assignment.passes, telling)))
        history.step = 1 + max(history.step, *(group.lease.version for group in self._heard))
        for strategy in self.strategies if outcomes else ():
            strategy.observe(outcomes)
        self._heard, self._is_stuck = [], False

    def state(self) -> dict[str, Any]:
        self._digest()
        own = {
            "history": self._run_context.history.state(),
            "planned": _ASSIGNMENTS.dump_python(self._planned, mode="json"),
            "out": _ASSIGNMENTS.dump_python(list(self._out.values()), mode="json"),
            "memories": {
                strategy.name: copy.deepcopy(strategy.memory) for strategy in self.strategies
            },
        }
        return self._rows.state() | {"strategies": own}

    def restore(self, state: dict[str, Any]) -> None:
        self._rows.restore(state)
        self._forget()
        own = copy.deepcopy(state.get("strategies", {}))
        self._run_context.history.restore(own.get("history", {}))
        self._planned = _ASSIGNMENTS.validate_python(own.get("planned", []))
        self._out = {
            _work(assignment): assignment
            for assignment in _ASSIGNMENTS.validate_python(own.get("out", []))
        }
        for strategy in self.strategies:
            strategy.memory = own.get("memories", {}).get(strategy.name, {})


def _work(assignment: Assignment) -> Work:
    return Work(TRAIN, assignment.row, assignment.epoch)
