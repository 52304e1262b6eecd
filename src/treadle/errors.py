"""The errors that Treadle raises on purpose, and helpers that word them."""

import difflib
import importlib.util
import signal
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the settings or the input. The message names the place and the remedy."""


class RunFailed(Exception):
    """A run that started and cannot usefully go on."""


class EnvFailed(RunFailed):
    """An environment broke its contract."""

    @property
    def problem(self) -> str:
        """Return what went wrong, as a sentence that calls the environment "it"."""
        return self.args[0]

    def __str__(self) -> str:
        return f"The environment failed. {self.problem}"


class EpisodeFailed(Exception):
    """An environment spoilt one episode, which is excluded and counted under `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ProcessLost(Exception):
    """A process died, fell silent or hit a fault of its own. A replacement may do better."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        # It is shown only if the replacements fail too.
        self.traceback = traceback


class LearnerLost(ProcessLost, RunFailed):
    """A learner's process was lost, and with it all that was learned since the last checkpoint."""


class LimitReached(Exception):
    """`episode.chat` raises it when the context is full or all model calls have been used."""


class ContextFull(LimitReached):
    """The conversation leaves no room for a reply."""


class BadRequest(ValueError):
    """A model call that cannot be served as it was asked for."""


class ProviderFailed(BadRequest):
    """Somebody else's endpoint refused a model call, or could not be reached."""


class ToolError(Exception):
    """Raise it in a tool when the call was wrong.

    The model reads the message, and the episode goes on.
    """


class StaleRead(ToolError):
    """A write to the shared notes was refused, because notes that the role read have changed."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        return (
            "nothing was written, because these notes have changed since you read them: "
            f"{', '.join(self.names)}. Read them again"
        )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or a closed terminal, raised at a point where the run could be saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing if no known word is close."""
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), list(spellings), n=1, cutoff=0.75)
    if not matches:
        return ""
    return f" Did you mean '{spellings[matches[0]]}'?"


def require(package: str, purpose: str, module: str | None = None) -> None:
    """Refuse to go on without an optional package, and say how to install it.

    `module` is the name to import, where that differs from the name to install.
    """
    if module is None:
        module = package.replace("-", "_")
    if importlib.util.find_spec(module) is None:
        raise UserError(
            f"{purpose} needs a package that is not installed. Run: pip install {package}"
        )
