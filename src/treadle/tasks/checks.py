"""Whether rewards, tasks and commands fit their options and their rows."""

import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.command import COLUMN
from treadle.tasks.data.examples import Example, no_column
from treadle.tasks.processes.protocol import Entry
from treadle.tasks.rewards.calling import ANSWER_NAMES, Signature
from treadle.tasks.rewards.row_checks import check_math_answers
from treadle.tasks.sandbox.sandbox import check_isolation


def check_task(name: str, entry: Entry, signature: Signature) -> None:
    if len(signature.names) == 1:
        raise UserError(f"The task {name} must take (episode, row), not ({signature.names[0]}).")
    if signature.names[:1] == ("client",):
        raise UserError(
            f"{name} takes a client. Call it from a task (episode, row), with one for episode.base_url."
        )
    if not signature.takes_any_keyword:
        _check_options(name, entry, signature.names[2:])
    for option in set(signature.required) - {*signature.names[:2], *entry.options}:
        raise UserError(
            f"The task {name} must take (episode, row), and needs '{option}' too. Give it with "
            f"--set task_options.{option}=VALUE."
        )


def check_reward(
    name: str, entry: Entry, signature: Signature, examples: Sequence[Example]
) -> None:
    if not signature.takes_any_keyword:
        _check_options(name, entry, signature.names)
    for option in signature.options:
        if option in signature.required and option not in entry.options:
            raise UserError(
                f"The reward {name} needs '{option}'. Pass --set reward_options.{name}.{option}=VALUE."
            )
    for example in examples:
        for parameter in signature.lacking(example):
            if parameter not in entry.options:
                raise _unfilled(name, parameter, example)
    if entry.function == "regex":
        _check_patterns(entry.options, examples)
    if entry.function == "math":
        check_math_answers(entry.options, examples)
    if "isolation" in signature.options:
        check_isolation(entry.options.get("isolation", "bubblewrap"))


def check_command(line: str, examples: Sequence[Example]) -> None:
    try:
        program, *arguments = shlex.split(line)
    except ValueError as error:
        raise UserError(
            f"command: it cannot be split into words ({error}). Check its quotes."
        ) from None
    if not shutil.which(program):
        raise UserError(
            f"command: there is no program '{program}'. No shell reads it; `env A=1 ...` sets variables."
        )
    for script in arguments[:1] if Path(program).name.startswith("python") else ():
        if script.endswith(".py") and not (COLUMN.search(script) or Path(script).exists()):
            raise UserError(f"command: there is no file {script}. Check the path.")
    for column in COLUMN.findall(line):
        for example in examples:
            if column not in example.row:
                raise no_column(
                    example.place, example.row, column, f"The command has {{{column}}} in it."
                )


def _check_options(name: str, entry: Entry, known: Sequence[str]) -> None:
    for option in entry.options.keys() - set(known):
        raise UserError(
            f"The {entry.key} {name} has no option '{option}'.{did_you_mean(option, known)}"
        )


def _unfilled(reward: str, parameter: str, example: Example) -> UserError:
    if parameter in ANSWER_NAMES:
        if example.answer is not None:
            return UserError(
                f"{example.place}: the answer is empty, and the function {reward} needs it. Mend the row."
            )
        remedy = f"The function {reward} needs an answer; name its column with --answer-column."
        return no_column(example.place, example.row, "answer", remedy)
    if parameter == "row":
        return UserError(
            f"The function {reward} takes a row, as a task does. Name it with --task, not --reward."
        )
    remedy = (
        f"The function {reward} has a parameter of that name. The model's text is `completion` and the row's answer "
        f"is `answer`; for a fixed value, --set reward_options.{reward}.{parameter}=VALUE."
    )
    return no_column(example.place, example.row, parameter, remedy)


def _check_patterns(options: dict[str, Any], examples: Sequence[Example]) -> None:
    places = (
        [("reward_options.regex", options)]
        if "pattern" in options
        else [(e.place, e.row) for e in examples]
    )
    for place, values in places:
        try:
            re.compile(pattern := values["pattern"])
        except (re.error, TypeError) as error:
            raise UserError(
                f"{place}: the pattern {pattern!r} is not a regular expression: {error}."
            ) from None
