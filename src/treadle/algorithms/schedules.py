"""What decides the learning rate of each step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

# Each maps the progress after the warm-up, from 0 to 1, to a share of the peak rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def lr_factor(schedule: str, step: int, total_steps: int, warmup_steps: int) -> float:
    """Return the share of the peak rate for a step, counted from 1. No step gets zero."""
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps - 1) / (total_steps - warmup_steps)
    return SCHEDULES[schedule](progress)


class TakenUpdate(Protocol):
    """An optimiser step that has just changed the weights."""

    # The share of its batch's groups that were solved, and so had no gradient.
    solved_share: float

    @property
    def imitates(self) -> bool:
        """Say whether it has imitated a reply."""

    @property
    def had_room(self) -> bool:
        """Say whether the policy was unsure enough of the trained replies to show a movement."""

    def measure(self) -> float:
        """Return how far it moved the policy, where about 1 is usual."""

    def shorten(self, share: float) -> None:
        """Take back all but that share of it."""


class StepSizeController(Protocol):
    """Chooses the learning rate. What it remembers is kept in checkpoints."""

    # False if `review` does nothing, so that the learner need not prepare for it.
    reviews: bool

    def lr(self, step: int) -> float:
        """Return the rate for a step, counted from 1."""

    def review(self, update: TakenUpdate, step: int) -> None:
        """Look at the update that was just taken. Measuring it costs a forward pass."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to choose the same rates, as JSON values."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. `state` is empty if the checkpoint has none."""


@dataclass(frozen=True)
class ScheduledStepSize:
    """A warm-up and then a schedule. The step alone decides the rate, so it has no state."""

    peak_lr: float
    schedule: str
    total_steps: int
    warmup_steps: int

    reviews = False

    def lr(self, step: int) -> float:
        """Return the rate for a step, counted from 1."""
        return self.peak_lr * lr_factor(self.schedule, step, self.total_steps, self.warmup_steps)

    def review(self, update: TakenUpdate, step: int) -> None:
        """Leave the update as it is."""

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ignore the state."""
