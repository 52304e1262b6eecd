"""Lets an update stand only if the weights still pass the held-out rows."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from treadle.lm.learner.learner import LanguageLearner
from treadle.runtime.groups import Group, Update


class GatedLearner:
    """A refused update is undone, so that its version has the weights that are served, and traffic stays fresh."""

    def __init__(
        self,
        learner: LanguageLearner,
        score: Callable[[Mapping[str, torch.Tensor]], float | None],
        *,
        earlier_best: Callable[[], float | None],
        tolerance: float,
        scratch: Path,
    ) -> None:
        """The bar is the best score so far, so that small losses cannot add up. A resumed run has an earlier one."""
        self._learner, self._score, self._scratch = learner, score, scratch
        self._earlier_best, self._tolerance = earlier_best, tolerance
        self._best: float | None = None
        self.tensors, self.save, self.restore = learner.tensors, learner.save, learner.restore
        self.exports = learner.exports
        self._early: list[Group] = []

    def accumulate(self, groups: list[Group], step: int) -> None:
        self._early += groups

    def update(self, groups: list[Group], step: int) -> Update:
        groups, self._early = [*self._early, *groups], []
        if self._best is None:
            self._best = self._earlier_best()
        if self._best is None:
            self._best = self._score(self.tensors())
        self._scratch.mkdir(exist_ok=True)
        try:
            self.save(self._scratch)
            update, score = self._learner.update(groups, step), None
            try:
                score = self._score(self.tensors())
            finally:
                passes = score is not None and (
                    self._best is None or score >= self._best - self._tolerance
                )
                if not passes:
                    self.restore(self._scratch)
        finally:
            shutil.rmtree(self._scratch)
        if passes and score is not None:
            self._best = score if self._best is None else max(self._best, score)
        verdict = {
            "promoted": int(passes),
            "candidate_reward": score,
            "best_reward": self._best,
        }
        return Update(update.metrics | verdict, update.annotations)
