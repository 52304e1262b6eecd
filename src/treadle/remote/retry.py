"""Lets a worker wait out a run that cannot be reached, as during a restart or a network fault."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from treadle.errors import RunFailed
from treadle.remote.connection import Unreachable

# The pause between tries grows from the first of these to the second, by that factor each time.
MIN_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 10
BACKOFF_FACTOR = 1.5

T = TypeVar("T")


class WorkerStopping(Exception):
    """The worker is stopping, so what this thread was waiting for is no longer needed."""


def retry_while_unreachable(
    action: Callable[[], T],
    *,
    patience: float,
    progress: Callable[[], int],
    stopping: threading.Event,
    say: Callable[[str], None],
    clock: Callable[[], float] = time.monotonic,
) -> T:
    """Call `action` until it succeeds, and return its result.

    It gives up after failing for `patience` seconds in which the count from `progress` has not
    changed. So a long download may be cut off any number of times, as long as it advances.
    """
    pause = 0.0
    deadline = 0.0
    last_progress = None
    while True:
        # The pause is partly random, so that a crowd of workers does not come back all at once.
        if stopping.wait(random.uniform(pause / 2, pause)):
            raise WorkerStopping
        try:
            return action()
        except Unreachable as error:
            reason = str(error)

        current_progress = progress()
        if current_progress != last_progress:
            last_progress = current_progress
            deadline = clock() + patience
        elif clock() > deadline:
            raise RunFailed(
                f"The run could not be reached for {patience:g} s (patience): {reason}."
            )

        if pause == 0:
            say(
                f"The run cannot be reached just now: {reason}. "
                f"Trying again for up to {patience:g} s."
            )
        pause = min(max(MIN_PAUSE_SECONDS, BACKOFF_FACTOR * pause), MAX_PAUSE_SECONDS)
