"""What all commands add to click: `--json`, help by topic, and refusals that name the remedy."""

import contextlib
import json
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click

from treadle.console.text import sanitise
from treadle.errors import UserError, did_you_mean
from treadle.runtime.security.redaction import redact

HELP_FLAGS = ("-h", "--help")
END_OF_FLAGS = "--"
GENERAL_TOPIC = "Options"
COMMON_TOPIC = "Common settings"
# A negative number, or a sentence that begins with a dash, is not shaped like a flag.
FLAG_SHAPE = re.compile(r"--?[A-Za-z]\S*")


class CommandOutput(NamedTuple):
    """What a command returns: `text` for a person, and `value` for `--json`."""

    text: str
    value: Any


class TopicOption(click.Option):
    """A flag that the help lists under the heading of its topic."""

    def __init__(self, names: list[str], *, topic: str, **attributes: Any) -> None:
        super().__init__(names, **attributes)
        self.topic = topic


class Subcommand(click.Command):
    """A command such as `treadle train`. Its callback returns a `CommandOutput`."""

    def __init__(self, name: str, *, prints_as_it_goes: bool = False, **attributes: Any) -> None:
        """A command that `prints_as_it_goes` has standard output to itself, and no `--json`."""
        super().__init__(
            name,
            options_metavar="[FLAGS]",
            # Extra arguments are let through so that `parse_args` can word their refusal.
            context_settings={"help_option_names": list(HELP_FLAGS), "allow_extra_args": True},
            **attributes,
        )
        self.full_name = f"treadle {name}"
        self._prints_as_it_goes = prints_as_it_goes
        if not prints_as_it_goes:
            self.params.append(
                click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
            )

    def run(self, args: list[str]) -> str:
        """Parse the arguments, run the command, and return the text for standard output."""
        if any(word in HELP_FLAGS for word in _before_end_of_flags(args)):
            context = click.Context(self, info_name=self.full_name, **self.context_settings)
            return self.get_help(context)

        with self.make_context(self.full_name, args) as context:
            if self._prints_as_it_goes:
                self.invoke(context)
                return ""
            as_json = context.params.pop("as_json")
            # Trackers and inline rewards print, and only the result belongs on standard output.
            with contextlib.redirect_stdout(sys.stderr):
                result: CommandOutput = self.invoke(context)
        if as_json:
            return json.dumps(redact(result.value), default=str)
        return sanitise(result.text)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does, but raise a `UserError` for every mistake."""
        self._check_flags(_before_end_of_flags(args))
        try:
            extra_words = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise UserError(self.explain_unknown(error.option_name)) from None
        except click.UsageError as error:
            raise UserError(self._with_pointer_to_help(error.format_message())) from None
        if extra_words:
            raise UserError(self.explain_unknown(extra_words[0].partition("=")[0]))
        return []

    def flags(self) -> dict[str, click.Option]:
        """Return the options by each of their spellings, `--no-` forms included."""
        flags = {}
        for parameter in self.get_params(click.Context(self, **self.context_settings)):
            if isinstance(parameter, click.Option):
                for spelling in [*parameter.opts, *parameter.secondary_opts]:
                    flags[spelling] = parameter
        return flags

    def explain_unknown(self, word: str) -> str:
        """Return the message for a flag or an argument that this command does not take."""
        name = setting_name(word)
        if name in ("env_args", "eval_env_args", "env_ranges", "observation_noise"):
            return f"{name} has no flag. Write: --set {name}.NAME=VALUE"
        if name == "max_action_change":
            hint = " That limit is set in training, and the policy keeps it from then on."
        elif name == "group_size" and "--samples" in self.flags():
            hint = " Here the number of episodes for each row is --samples."
        elif word.startswith("-"):
            hint = did_you_mean(word, self.flags())
        elif "--data" in self.flags() and Path(word).is_file():
            hint = " Put --data before a file of rows. For several values, repeat the flag."
        else:
            hint = " For several values, repeat the flag."
        return self._with_pointer_to_help(f"{self.full_name} does not take '{word}'.{hint}")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the common settings, then the general flags, then the others by topic."""
        rows: dict[str, list[tuple[str, str]]] = {COMMON_TOPIC: [], GENERAL_TOPIC: []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None or not isinstance(parameter, click.Option):
                continue
            topic = GENERAL_TOPIC
            if isinstance(parameter, TopicOption):
                topic = parameter.topic
            rows.setdefault(topic, []).append(row)
        for topic, topic_rows in rows.items():
            if topic_rows:
                with formatter.section(topic):
                    formatter.write_dl(topic_rows)

    def _check_flags(self, words: list[str]) -> None:
        """Refuse an unknown flag, and a flag that stands where another's value should.

        click takes any word as a value, so `--out --resume` would train into a folder `--resume`.
        """
        flags = self.flags()
        for word, next_word in pairwise([*words, END_OF_FLAGS]):
            name = word.partition("=")[0]
            if FLAG_SHAPE.fullmatch(word) and name not in flags:
                raise UserError(self.explain_unknown(name))
            if word in flags and _needs_value(flags[word]) and _is_flag(next_word, flags):
                message = f"argument {word}: expected one argument."
                raise UserError(self._with_pointer_to_help(message))

    def _with_pointer_to_help(self, message: str) -> str:
        return f"{message} See: {self.full_name} --help"


def setting_name(flag: str) -> str | None:
    """Return `group_size` for `--group-size`, and None for a word that is not a long flag."""
    if not flag.startswith("--"):
        return None
    return flag.removeprefix("--").replace("-", "_")


def _before_end_of_flags(args: list[str]) -> list[str]:
    if END_OF_FLAGS in args:
        return args[: args.index(END_OF_FLAGS)]
    return args


def _needs_value(option: click.Option) -> bool:
    """Return False for a switch, and for a flag that means True when it has no value."""
    return not option.is_flag and option.flag_value is not True


def _is_flag(word: str, flags: dict[str, click.Option]) -> bool:
    if word == END_OF_FLAGS or FLAG_SHAPE.fullmatch(word):
        return True
    # A flag with its value attached can hold spaces, as in `--system=Be brief`.
    return word.partition("=")[0] in flags
