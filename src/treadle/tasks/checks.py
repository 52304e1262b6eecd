"""Checks, before a run starts, that rewards, tasks and commands fit their options and rows."""

import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.commands.task import COLUMN_PLACEHOLDER
from treadle.tasks.data.examples import Example, missing_column_error
from treadle.tasks.processes.protocol import FunctionSpec
from treadle.tasks.rewards.calling import ANSWER_NAMES, Signature
from treadle.tasks.rewards.row_checks import check_math_answers
from treadle.tasks.sandbox.sandbox import check_isolation


def check_task(name: str, spec: FunctionSpec, signature: Signature) -> None:
    """Refuse a task that cannot be called as `task(episode, row, **options)`."""
    if len(signature.names) == 1:
        raise UserError(f"The task {name} must take (episode, row), not ({signature.names[0]}).")
    if signature.names[:1] == ("client",):
        raise UserError(
            f"{name} takes a client. "
            "Call it from a task (episode, row), with one for episode.base_url."
        )
    if not signature.takes_any_keyword:
        _check_options(name, spec, known=signature.names[2:])

    filled = {*signature.names[:2], *spec.options}
    for option in signature.required:
        if option not in filled:
            raise UserError(
                f"The task {name} must take (episode, row), and needs '{option}' too. "
                f"Give it with --set task_options.{option}=VALUE."
            )


def check_reward(
    name: str, spec: FunctionSpec, signature: Signature, examples: Sequence[Example]
) -> None:
    """Refuse a reward that has a parameter which neither its options nor some row can fill."""
    if not signature.takes_any_keyword:
        _check_options(name, spec, known=signature.names)
    for option in signature.options:
        if option in signature.required and option not in spec.options:
            raise UserError(
                f"The reward {name} needs '{option}'. "
                f"Pass --set reward_options.{name}.{option}=VALUE."
            )
    for example in examples:
        for parameter in signature.missing_parameters(example):
            if parameter not in spec.options:
                raise _unfilled_parameter(name, parameter, example)

    if spec.function == "regex":
        _check_patterns(spec.options, examples)
    if spec.function == "math":
        check_math_answers(spec.options, examples)
    if "isolation" in signature.options:
        check_isolation(spec.options.get("isolation", "bubblewrap"))


def check_command_line(line: str, examples: Sequence[Example]) -> None:
    """Refuse a command line that names a program, a script or a column which does not exist."""
    try:
        program, *arguments = shlex.split(line)
    except ValueError as error:
        raise UserError(
            f"command: it cannot be split into words ({error}). Check its quotes."
        ) from None
    if not shutil.which(program):
        raise UserError(
            f"command: there is no program '{program}'. "
            "No shell reads it; `env A=1 ...` sets variables."
        )
    if arguments and Path(program).name.startswith("python"):
        _check_script(arguments[0])

    for column in COLUMN_PLACEHOLDER.findall(line):
        for example in examples:
            if column not in example.row:
                remedy = f"The command has {{{column}}} in it."
                raise missing_column_error(example.place, example.row, column, remedy)


def _check_script(argument: str) -> None:
    names_one_script = argument.endswith(".py") and not COLUMN_PLACEHOLDER.search(argument)
    if names_one_script and not Path(argument).exists():
        raise UserError(f"command: there is no file {argument}. Check the path.")


def _check_options(name: str, spec: FunctionSpec, known: Sequence[str]) -> None:
    for option in spec.options:
        if option not in known:
            raise UserError(
                f"The {spec.kind} {name} has no option '{option}'.{did_you_mean(option, known)}"
            )


def _unfilled_parameter(reward: str, parameter: str, example: Example) -> UserError:
    if parameter in ANSWER_NAMES:
        if example.answer is not None:
            return UserError(
                f"{example.place}: the answer is empty, and the function {reward} needs it. "
                "Mend the row."
            )
        remedy = f"The function {reward} needs an answer; name its column with --answer-column."
        return missing_column_error(example.place, example.row, "answer", remedy)
    if parameter == "row":
        return UserError(
            f"The function {reward} takes a row, as a task does. Name it with --task, not --reward."
        )
    remedy = (
        f"The function {reward} has a parameter of that name. "
        "The model's text is `completion` and the row's answer is `answer`; "
        f"for a fixed value, --set reward_options.{reward}.{parameter}=VALUE."
    )
    return missing_column_error(example.place, example.row, parameter, remedy)


def _check_patterns(options: dict[str, Any], examples: Sequence[Example]) -> None:
    if "pattern" in options:
        _check_pattern("reward_options.regex", options["pattern"])
        return
    for example in examples:
        _check_pattern(example.place, example.row["pattern"])


def _check_pattern(place: str, pattern: Any) -> None:
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise UserError(
            f"{place}: the pattern {pattern!r} is not a regular expression: {error}."
        ) from None
