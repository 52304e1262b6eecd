"""Lets an update stand only if the new weights still pass the held-out rows."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from treadle.lm.learner.learner import LanguageLearner
from treadle.runtime.groups import Group, Update


class GatedLearner:
    """A learner that undoes an update if it lowers the held-out score.

    The version's number still advances, with the weights that are being served. An update is
    compared with the best score so far, so that small losses cannot add up.
    """

    def __init__(
        self,
        learner: LanguageLearner,
        score: Callable[[Mapping[str, torch.Tensor]], float | None],
        *,
        earlier_best: Callable[[], float | None],
        tolerance: float,
        scratch: Path,
    ) -> None:
        """`score` returns None for weights that cannot be scored.

        `earlier_best` gives a resumed run's bar. `scratch` is a folder for the state to go back to.
        """
        self._learner = learner
        self._score = score
        self._earlier_best = earlier_best
        self._tolerance = tolerance
        self._scratch = scratch
        self._best: float | None = None
        self._early_groups: list[Group] = []

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Keep the groups for `update`, which saves the learner before it changes."""
        self._early_groups += groups

    def update(self, groups: list[Group], step: int) -> Update:
        """Take a step, score the new weights, and go back to the old ones unless they pass."""
        groups = [*self._early_groups, *groups]
        self._early_groups = []
        if self._best is None:
            self._best = self._earlier_best()
        if self._best is None:
            self._best = self._score(self.tensors())

        self._scratch.mkdir(exist_ok=True)
        try:
            self.save(self._scratch)
            update = self._learner.update(groups, step)
            score = self._score_or_undo()
        finally:
            shutil.rmtree(self._scratch)

        is_promoted = self._passes(score)
        if score is not None and (self._best is None or score > self._best):
            self._best = score
        verdict = {
            "promoted": int(is_promoted),
            "candidate_reward": score,
            "best_reward": self._best,
        }
        return Update(update.metrics | verdict, update.annotations)

    def _score_or_undo(self) -> float | None:
        """Return the new weights' score. They are undone if it is too low, or if scoring raises."""
        score = None
        try:
            score = self._score(self.tensors())
        finally:
            if not self._passes(score):
                self.restore(self._scratch)
        return score

    def _passes(self, score: float | None) -> bool:
        if score is None:
            return False
        return self._best is None or score >= self._best - self._tolerance

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Return the trainable tensors by name."""
        return self._learner.tensors()

    def save(self, checkpoint: Path) -> None:
        """Write the weights and the optimiser's state into a folder."""
        self._learner.save(checkpoint)

    def restore(self, checkpoint: Path | None) -> None:
        """Go back to a checkpoint, or to the start if there is none."""
        self._learner.restore(checkpoint)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return what writes each of the run's result folders."""
        return self._learner.exports()
