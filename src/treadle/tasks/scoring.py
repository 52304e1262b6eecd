"""The user's side of an episode, checked and running: a list of rewards, or a task."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.data.examples import Example, no_column
from treadle.tasks.functions import name_of
from treadle.tasks.processes.inline import Inline
from treadle.tasks.processes.protocol import Pool, Program
from treadle.tasks.processes.supervisor import Supervisor
from treadle.tasks.rewards.calling import ANSWER_NAMES
from treadle.tasks.settings import RewardSettings


def local_pool(program: Program, settings: RewardSettings) -> Pool:
    if settings.inline:
        return Inline(program)
    return Supervisor(program, timeout=settings.timeout, processes=settings.processes)


class UserCode:
    def __init__(self, settings: RewardSettings, start: Callable[[Program, RewardSettings], Pool] = local_pool) -> None:
        if bool(settings.reward) == (settings.task is not None):
            raise UserError(
                "Both reward and task are set. A task returns its own reward, so keep one of them."
                if settings.reward
                else "No reward is set. Pass --reward NAME (such as exact), --reward FILE.py:FUNCTION or --task."
            )
        self.is_task = settings.task is not None
        self._functions = settings.reward if settings.task is None else [settings.task]
        own_names = [name_of(function) for function in self._functions]
        self.names = [n if own_names.count(n) == 1 else f"{n}_{i + 1}" for i, n in enumerate(own_names)]
        self.weights = settings.reward_weights or [1.0] * len(self.names)
        if len(self.weights) != len(self.names) or not any(self.weights):
            raise UserError(f"reward_weights needs one weight for each of {', '.join(self.names)}, not all of them 0.")
        for name in settings.reward_options.keys() - {*own_names, *self.names}:
            raise UserError(f"reward_options: no reward is called '{name}'.{did_you_mean(name, self.names)}")
        self._options = [
            settings.reward_options.get(own, {}) | settings.reward_options.get(name, {})
            for own, name in zip(own_names, self.names, strict=True)
        ]
        program = Program("task" if self.is_task else "reward", self._functions, self._options, settings.failure_reward)
        self.pool = start(program, settings)

    def close(self) -> None:
        self.pool.close()

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse now what would make every call on some row fail."""
        if self.is_task:
            signature = self.pool.signatures[0]
            if len(signature.required) > 2 or len(signature.names) == 1:
                raise UserError(
                    f"The task {self.names[0]} must take (episode, row), not ({', '.join(signature.names)})."
                )
            return
        for name, signature, options in zip(self.names, self.pool.signatures, self._options, strict=True):
            for option in options.keys() - set(signature.names) if not signature.takes_any_keyword else ():
                raise UserError(f"The reward {name} has no option '{option}'.{did_you_mean(option, signature.names)}")
            for example in examples:
                for parameter in signature.lacking(example):
                    if parameter not in options:
                        raise _unfilled(name, parameter, example)
        for function, options in zip(self._functions, self._options, strict=True):
            if function == "regex":
                _check_patterns(options, examples)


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
