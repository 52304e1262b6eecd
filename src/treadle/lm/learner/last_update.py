"""The optimiser's latest step, as a step-size controller sees it."""

from dataclasses import dataclass

import numpy as np

from treadle.algorithms.step_size import has_room, movement
from treadle.lm.learner.backend import TrainingBackend
from treadle.lm.learner.logprob_model import LOGPROB
from treadle.lm.learner.packing import ByToken


@dataclass
class LastUpdate:
    """Measures a step on some of the calls that it trained, and can take part of it back."""

    backend: TrainingBackend
    lr: float
    # The log-probabilities [tokens] of those calls before the step.
    logprobs_before: ByToken
    # The latest measurement, if there was one, and whether any of the step was taken back.
    moved: float | None = None
    was_shortened: bool = False

    @property
    def had_room(self) -> bool:
        """Say whether the policy was unsure enough of the calls to show a movement."""
        return has_room(self._chosen_before())

    def measure(self) -> float:
        """Return how far the calls have moved, where 1 is as far as they should."""
        scores = self.backend.forward(self.logprobs_before)
        after = [scores[call][call.chosen, LOGPROB] for call in self.logprobs_before]
        self.moved = movement(self._chosen_before(), after)
        return self.moved

    def shorten(self, share: float) -> None:
        """Make the weights what they would be after a step with that share of the rate."""
        self.backend.redo_step(self.lr, share * self.lr)
        self.lr *= share
        self.was_shortened = True

    def _chosen_before(self) -> list[np.ndarray]:
        return [logprobs[call.chosen] for call, logprobs in self.logprobs_before.items()]
