"""Learning-rate schedules, as functions of the step alone, so that a resumed run has nothing to restore."""

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def lr_factor(schedule: str, step: int, total_steps: int, warmup_steps: int) -> float:
    """The share of the peak rate for a step, counted from 1. No step gets zero."""
    if step <= warmup_steps:
        return step / warmup_steps
    return SCHEDULES[schedule]((step - warmup_steps - 1) / (total_steps - warmup_steps))
