"""The `treadle` command. Results go to standard output, and everything else to standard error."""

import importlib.metadata
import io
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from treadle.cli.subcommand import HELP_FLAGS, Subcommand
from treadle.console.text import sanitise
from treadle.errors import Interrupted, RunFailed, UserError, did_you_mean

FAILURE_STATUS = 1
USER_ERROR_STATUS = 2
# By the shells' convention, a process that a signal ended exits with this plus the signal's number.
SIGNAL_STATUS = 128


class CommandEntry(NamedTuple):
    """Where in this package a command is defined, and its line in `treadle --help`."""

    location: str
    summary: str


# A command's module is imported only when it is used, because the settings are slow to import.
COMMANDS = {
    "init": CommandEntry(
        "training:init", "write a working recipe to start from, with its data or environment"
    ),
    "check": CommandEntry(
        "training:check", "try the data, the reward and the prompt, or the environment"
    ),
    "train": CommandEntry("training:train", "train a language model or a control policy"),
    "tune": CommandEntry(
        "tuning:tune", "search for better settings, or for a controller's numbers"
    ),
    "resume": CommandEntry("training:resume", "go on from a run's last checkpoint"),
    "eval": CommandEntry("models:evaluate", "score a model and see its errors, or compare two"),
    "rollout": CommandEntry(
        "rollouts:rollout", "write scored episodes with their tokens, or serve them to a trainer"
    ),
    "predict": CommandEntry("predicting:predict", "answer each row of a file"),
    "chat": CommandEntry("predicting:chat", "talk with a language model in the terminal"),
    "ui": CommandEntry(
        "dashboard:ui", "show a run, or a folder of runs, in a browser; or write a report"
    ),
    "serve": CommandEntry(
        "models:serve",
        "serve a model through OpenAI's and Anthropic's APIs, and learn from rewards if asked",
    ),
    "export": CommandEntry(
        "exporting:export", "write a model for other programs, or a policy as ONNX or C"
    ),
    "merge": CommandEntry("models:merge", "join models that were trained from one base"),
    "worker": CommandEntry(
        "remote:worker", "sample for a run elsewhere, which was started with --listen"
    ),
    "token": CommandEntry("remote:token", "make or revoke a worker's own token"),
    "plan": CommandEntry(
        "remote:plan", "work out the workers that a learner needs, and what a step will cost"
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape a character that the locale lacks, as standard error does.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.excepthook = _show_traceback

    try:
        text = _run(list(argv))
        if text:
            print(text, flush=True)
    except BrokenPipeError:
        # The reader has gone, as under `| head`. The flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UserError as error:
        _show_error(error)
        return USER_ERROR_STATUS
    except (RunFailed, OSError) as error:
        _show_error(error)
        return FAILURE_STATUS
    except Interrupted as interruption:
        return SIGNAL_STATUS + interruption.signal_number
    except KeyboardInterrupt:
        return SIGNAL_STATUS + signal.SIGINT
    return 0


def load_command(name: str) -> Subcommand:
    """Import the command of this name and return it."""
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS)
        raise UserError(f"There is no command '{name}'.{hint} See: treadle --help")
    return pkgutil.resolve_name(f"treadle.cli.{COMMANDS[name].location}")


def _run(argv: list[str]) -> str:
    """Do what the command line says, and return the text for standard output."""
    if not argv or argv[0] in HELP_FLAGS:
        return _help()
    if argv[0] == "--version":
        return f"treadle {importlib.metadata.version('treadle')}"
    return load_command(argv[0]).run(argv[1:])


def _help() -> str:
    listing = "\n".join(f"  {name:<9}{entry.summary}" for name, entry in COMMANDS.items())
    return (
        f"usage: treadle COMMAND [...]\n\n{listing}\n\n"
        "`treadle COMMAND --help` lists a command's flags."
    )


def _show_error(error: Exception) -> None:
    print(sanitise(f"Error: {error}"), file=sys.stderr)


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """Print a traceback with secrets masked, since an error in a user's code can quote them."""
    text = "".join(traceback.format_exception(error))
    print(sanitise(text), end="", file=sys.stderr)
