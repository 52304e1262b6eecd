"""The user's side of an episode, checked and running: a list of rewards, or a task."""

import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.chat import Listen
from treadle.tasks.command import COLUMN, LEFT_COLUMNS, run_command
from treadle.tasks.data.examples import Example, no_column
from treadle.tasks.functions import name_of
from treadle.tasks.processes.inline import Inline
from treadle.tasks.processes.protocol import Entry, Pool, Program, Scorer, TaskRequest
from treadle.tasks.processes.supervisor import Supervisor
from treadle.tasks.rewards.calling import ANSWER_NAMES, RewardRequest
from treadle.tasks.sandbox.sandbox import check_isolation
from treadle.tasks.settings import RewardSettings, ScoringSettings


def local_pool(program: Program, settings: RewardSettings) -> Pool:
    if settings.inline or not program.entries:
        return Inline(program)
    return Supervisor(program, timeout=settings.timeout, processes=settings.processes)


class UserCode:
    def __init__(
        self,
        settings: RewardSettings,
        start: Callable[[Program, RewardSettings], Pool] = local_pool,
        *,
        mix: Mapping[str, ScoringSettings] | None = None,
        listen: Listen | None = None,
    ) -> None:
        """Without a `mix` there is one task, which has no name."""
        self._settings, self._entries = {"": settings} if mix is None else mix, list[Entry]()
        self.scorers = {name: self._scorer(own) for name, own in self._settings.items()}
        self.is_task = any(scorer.task is not None for scorer in self.scorers.values())
        self.pool = start(Program(self._entries, listen), settings)

    def _add(self, *entry: Any) -> int:
        self._entries.append(Entry(*entry))
        return len(self._entries) - 1

    def _scorer(self, settings: ScoringSettings) -> Scorer:
        if settings.task is not None:
            if settings.reward or settings.command:
                other = "reward" if settings.reward else "command"
                raise UserError(f"Both {other} and task are set. A task returns its own reward, so keep one of them.")
            task = self._add("task", settings.task, settings.task_options)
            return Scorer(task, names=[name_of(settings.task)], weights=[1.0], failure_reward=settings.failure_reward)
        if not settings.reward:
            raise UserError(
                "No reward is set. Pass --reward NAME (such as exact), --reward FILE.py:FUNCTION or --task."
            )
        own_names = [name_of(function) for function in settings.reward]
        names = [n if own_names.count(n) == 1 else f"{n}_{i + 1}" for i, n in enumerate(own_names)]
        weights, options = settings.reward_weights or [1.0] * len(names), settings.reward_options
        if len(weights) != len(names) or not any(weights):
            raise UserError(f"reward_weights needs one weight for each of {', '.join(names)}, not all of them 0.")
        for name in options.keys() - {*own_names, *names}:
            raise UserError(f"reward_options: no reward is called '{name}'.{did_you_mean(name, names)}")
        rewards = [
            self._add("reward", function, options.get(own, {}) | options.get(name, {}))
            for function, own, name in zip(settings.reward, own_names, names, strict=True)
        ]
        command = self._add("task", run_command, {"line": settings.command}) if settings.command else None
        return Scorer(command, rewards, names, weights, settings.failure_reward)

    def close(self) -> None:
        self.pool.close()

    def task_request(self, example: Example, training: bool, step: int, total_steps: int) -> TaskRequest:
        """Every evaluation gets the last turn limit, so that their scores compare."""
        scorer = self.scorers[example.task]
        limit = self._settings[example.task].turn_limit(step if training else float("inf"))
        judging = RewardRequest(example, [], step, total_steps) if scorer.rewards else None
        return TaskRequest(example.row, training, limit, scorer, judging)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse now what would make every call on some row fail."""
        for task, scorer in self.scorers.items():
            own = [example for example in examples if example.task == task]
            if line := self._settings[task].command:
                _check_command(line, own)
                own = [replace(e, row=type(e.row)(e.row | dict.fromkeys(LEFT_COLUMNS, ""))) for e in own]
            elif scorer.task is not None:
                self._check_task(scorer.names[0], scorer.task)
            for name, index in zip(scorer.names, scorer.rewards, strict=False):
                self._check_reward(name, index, own)

    def _check_task(self, name: str, index: int) -> None:
        signature, options = self.pool.signatures[index], self._entries[index].options
        if len(signature.names) == 1:
            raise UserError(f"The task {name} must take (episode, row), not ({', '.join(signature.names)}).")
        for option in options.keys() - set(signature.names[2:]) if not signature.takes_any_keyword else ():
            raise UserError(f"The task {name} has no option '{option}'.{did_you_mean(option, signature.names)}")
        for option in set(signature.required) - {*signature.names[:2], *options}:
            raise UserError(
                f"The task {name} must take (episode, row), and needs '{option}' too. Give it with "
                f"--set task_options.{option}=VALUE."
            )

    def _check_reward(self, name: str, index: int, examples: Sequence[Example]) -> None:
        signature, (_, function, options) = self.pool.signatures[index], self._entries[index]
        for option in options.keys() - set(signature.names) if not signature.takes_any_keyword else ():
            raise UserError(f"The reward {name} has no option '{option}'.{did_you_mean(option, signature.names)}")
        for example in examples:
            for parameter in signature.lacking(example):
                if parameter not in options:
                    raise _unfilled(name, parameter, example)
        if function == "regex":
            _check_patterns(options, examples)
        if function in ("tests", "reasoning_gym"):
            check_isolation(options.get("isolation", "bubblewrap"))


def _check_command(line: str, examples: Sequence[Example]) -> None:
    try:
        program, *_ = shlex.split(line)
    except ValueError as error:
        raise UserError(f"command: it cannot be split into words ({error}). Check its quotes.") from None
    if not shutil.which(program):
        raise UserError(
            f"command: there is no program '{program}' to run. No shell reads it; `env A=1 ...` sets variables."
        )
    for column in COLUMN.findall(line):
        for example in examples:
            if column not in example.row:
                raise no_column(example.place, example.row, column, f"The command has {{{column}}} in it.")


def _unfilled(reward: str, parameter: str, example: Example) -> UserError:
    if parameter in ANSWER_NAMES:
        if example.answer is not None:
            return UserError(f"{example.place}: the answer is empty, and the function {reward} needs it. Mend the row.")
        remedy = f"The function {reward} needs an answer; name its column with --answer-column."
        return no_column(example.place, example.row, "answer", remedy)
    if parameter == "row":
        return UserError(f"The function {reward} takes a row, as a task does. Name it with --task, not --reward.")
    remedy = (
        f"The function {reward} has a parameter of that name. The model's text is `completion` and the row's answer "
        f"is `answer`; for a fixed value, --set reward_options.{reward}.{parameter}=VALUE."
    )
    return no_column(example.place, example.row, parameter, remedy)


def _check_patterns(options: dict[str, Any], examples: Sequence[Example]) -> None:
    places = [("reward_options.regex", options)] if "pattern" in options else [(e.place, e.row) for e in examples]
    for place, values in places:
        try:
            re.compile(values["pattern"])
        except (re.error, TypeError) as error:
            raise UserError(
                f"{place}: the pattern {values['pattern']!r} is not a regular expression: {error}."
            ) from None
