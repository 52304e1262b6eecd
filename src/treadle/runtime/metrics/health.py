"""The base of each domain's checks on a run's health."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from treadle.errors import RunFailed

STOP_AFTER_NON_FINITE = 3  # steps in a row


class Condition(NamedTuple):
    """Something that a run warns of, and that can end."""

    holds: bool  # at the latest step that could tell
    warning: str  # the message that was shown for it, if any was


class HealthMonitor:
    """Gives each kind of warning once, and stops a run whose gradients stay non-finite.

    `say` shows a warning. `already_said` holds the kinds that were given before the run began.
    """

    def __init__(self, say: Callable[[str], None], already_said: Collection[str] = ()) -> None:
        self._show_warning = say
        self._warned_kinds = set(already_said)
        self._messages: dict[str, str] = {}  # by kind
        # Whether the condition of each kind holds now. A kind that tells of an event is not here.
        self._holds: dict[str, bool] = {}
        self._non_finite_steps = 0

    def conditions(self) -> dict[str, Condition]:
        """Return the conditions that have been judged so far, by the kind of their warning."""
        return {
            kind: Condition(holds, self._messages.get(kind, ""))
            for kind, holds in self._holds.items()
        }

    def _warn(self, kind: str, message: str) -> None:
        """Show a warning, unless one of its kind has been shown."""
        if kind not in self._warned_kinds:
            self._warned_kinds.add(kind)
            self._messages[kind] = message
            self._show_warning(message)

    def _check_gradient(self, norm: float, remedy: str) -> None:
        """Warn of a step whose gradient norm is not finite, and stop after several in a row."""
        self._holds["non_finite"] = not math.isfinite(norm)
        if math.isfinite(norm):
            self._non_finite_steps = 0
            return
        self._non_finite_steps += 1
        self._warn("non_finite", f"A gradient was not finite, so its update was skipped. {remedy}")
        if self._non_finite_steps >= STOP_AFTER_NON_FINITE:
            raise RunFailed(
                f"Stopped, because {STOP_AFTER_NON_FINITE} gradients in a row were not finite. "
                f"{remedy}"
            )
