"""Advice that comes with a command, written so that it can be pasted into a shell."""

import shlex
from pathlib import Path
from typing import NamedTuple

from treadle.dashboard.runs import StoredRun


class NextStep(NamedTuple):
    """Something to do, and the command that does it if there is one."""

    text: str
    command: str = ""


def shell_word(path: Path) -> str:
    """Return a path as it would be typed where the dashboard was started."""
    if path.is_relative_to(Path.cwd()):
        relative = path.relative_to(Path.cwd())
        # A command would take a name that begins with a dash for a flag.
        if not str(relative).startswith("-"):
            return shlex.quote(str(relative))
    return shlex.quote(str(path))


def has_traceback(text: str | None) -> bool:
    """Say whether a warning or an error holds a traceback."""
    return 'File "' in (text or "")


def traceback_advice(run: StoredRun) -> NextStep:
    """Say what to do about an exception in a task or a reward."""
    return NextStep(
        "The traceback's last lines say where the code raised. If a wrong reply can cause that, "
        "return a low reward for it instead. This tries your code without training:",
        f"treadle check {shell_word(run.folder.recipe)}",
    )


def advice_on(run: StoredRun, text: str | None) -> dict[str, str] | None:
    """Return that advice as JSON if a text holds a traceback, and otherwise None."""
    if not has_traceback(text):
        return None
    return traceback_advice(run)._asdict()
