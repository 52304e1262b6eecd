"""The `treadle` command. Results go to standard output, and everything else to standard error."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from treadle.console.text import harmless
from treadle.errors import Interrupted, RunFailed, UserError, did_you_mean
from treadle.runtime.redaction import redact

SUMMARIES = {
    "init": "write a working recipe to start from, with its data or environment",
    "check": "try the data, the reward and the prompt, or the environment",
    "train": "train a language model or a control policy",
    "resume": "go on from a run's last checkpoint",
    "eval": "score a model or a run, with confidence intervals",
    "ui": "show a run, or a folder of runs, in a browser; or write a report",
    "serve": "serve a model through OpenAI's and Anthropic's APIs, and learn from rewards if asked",
    "export": "write merged or adapter weights, or a control policy as ONNX",
    "merge": "join models that were trained from one base",
    "worker": "sample for a run elsewhere, which was started with --listen",
    "token": "make or revoke a worker's own token",
    "plan": "work out the workers that a learner needs, and what a step will cost",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # as standard error does, in a locale that lacks a character
    sys.excepthook = _show_traceback
    try:
        print(_run(list(sys.argv[1:] if argv is None else argv)), flush=True)
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, RunFailed, OSError) as error:
        print(harmless(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    return 0


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """An error of the user's own code can quote the secrets that it was given."""
    print(harmless("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _run(argv: list[str]) -> str:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<8}{summary}" for command, summary in SUMMARIES.items())
        return f"usage: treadle COMMAND [...]\n\n{listing}\n\n`treadle COMMAND --help` lists a command's flags."
    if name == "--version":
        from importlib.metadata import version

        return f"treadle {version('treadle')}"
    if name not in SUMMARIES:
        raise UserError(
            f"There is no command '{name}'.{did_you_mean(name, SUMMARIES)} See: treadle --help"
        )

    arguments = _parse(parser_of(name), argv[1:], name)
    with contextlib.redirect_stdout(sys.stderr):  # trackers and inline rewards print
        result = arguments.carry_out(arguments)
    return (
        json.dumps(redact(result.value), default=str) if arguments.json else harmless(result.text)
    )


def parser_of(command: str) -> Parser:
    from treadle.cli.commands import COMMANDS  # the settings take a moment to import

    add_arguments, carry_out = COMMANDS[command]
    parser = Parser(f"treadle {command}", description=SUMMARIES[command], allow_abbrev=False)
    add_arguments(parser)
    parser.usage = " ".join(
        ["%(prog)s", *(_positional(a) for a in parser._get_positional_actions()), "[flags]"]
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(carry_out=carry_out)
    return parser


def _parse(parser: Parser, argv: list[str], command: str) -> argparse.Namespace:
    from treadle.config.recipe import ControlRecipe, LanguageRecipe
    from treadle.config.validation import (
        NAMES_IN_SB3,
        NAMES_IN_TRL,
        TRUNCATED_SAMPLING,
        unknown_key,
    )

    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        key = word[2:].replace("-", "_")
        if command in ("train", "check", "resume") and key in (
            *TRUNCATED_SAMPLING,
            *NAMES_IN_TRL,
            *NAMES_IN_SB3,
        ):
            raise UserError(
                unknown_key(ControlRecipe if key in NAMES_IN_SB3 else LanguageRecipe, key)
            )
        if key in ("env_args", "eval_env_args"):
            raise UserError(f"{key} has no flag. Write: --set {key}.NAME=VALUE")
        flags = did_you_mean(word, parser._option_string_actions)
        hint = flags if word.startswith("-") else " For several values, repeat the flag."
        raise UserError(f"{parser.prog} does not take '{word}'.{hint} See: {parser.prog} --help")
    return arguments


def _positional(action: argparse.Action) -> str:
    name = str(action.metavar or action.dest)
    return f"[{name}]" if action.nargs == "?" else name
