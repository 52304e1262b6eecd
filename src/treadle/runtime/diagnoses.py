"""What every domain's diagnoses have in common."""

import math
from collections.abc import Callable, Collection

from treadle.errors import RunFailed

STOP_AFTER_NON_FINITE = 3


class Watch:
    def __init__(self, say: Callable[[str], None], already_said: Collection[str] = ()) -> None:
        self._say, self._said, self._non_finite_steps = say, set(already_said), 0

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._say(message)

    def _hear_gradient(self, norm: float, remedy: str) -> None:
        self._non_finite_steps = 0 if math.isfinite(norm) else self._non_finite_steps + 1
        if self._non_finite_steps:
            self._warn(
                "non_finite", f"A gradient was not finite, so its update was skipped. {remedy}"
            )
        if self._non_finite_steps >= STOP_AFTER_NON_FINITE:
            raise RunFailed(
                f"Stopped, because {STOP_AFTER_NON_FINITE} gradients in a row were not finite. {remedy}"
            )
