"""Turns the settings for rewards and tasks into a program, and starts the pool that runs it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.catalogues.table import (
    check_catalogue_task,
    is_catalogue_task,
    refuse_to_run_inline,
)
from treadle.tasks.chat import Listen
from treadle.tasks.checks import check_command_line, check_reward, check_task
from treadle.tasks.commands.task import RESULT_COLUMNS, check_access, command_of, run_command
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.functions import name_of
from treadle.tasks.processes.inline import InlinePool
from treadle.tasks.processes.protocol import FunctionSpec, Pool, Program, RewardSpec, TaskRequest
from treadle.tasks.processes.supervisor import Supervisor
from treadle.tasks.rewards.calling import RewardRequest
from treadle.tasks.settings import Function, RewardSettings, ScoringSettings


def local_pool(program: Program, settings: RewardSettings) -> Pool:
    """Start a pool on this machine: in child processes, unless the settings say `inline`."""
    if settings.inline or not program.functions:
        return InlinePool(program)
    return Supervisor(program, timeout=settings.timeout, processes=settings.processes)


class UserCode:
    """A run's rewards or tasks, loaded in a `pool` that is ready for jobs."""

    def __init__(
        self,
        settings: RewardSettings,
        start: Callable[[Program, RewardSettings], Pool] = local_pool,
        *,
        mix: Mapping[str, ScoringSettings] | None = None,
        listen: Listen | None = None,
        private: Sequence[Path] = (),
    ) -> None:
        """Check the settings, and `start` the pool.

        `mix` has the settings of each task by its name. Without it there is one task, named "".
        An agent's command line cannot read the `private` paths.
        """
        if mix is None:
            mix = {"": settings}
        self._task_settings = mix
        self._private_paths = tuple(private)
        self._functions: list[FunctionSpec] = []

        self.reward_specs: dict[str, RewardSpec] = {}  # by task name
        for name, task_settings in mix.items():
            if settings.inline and is_catalogue_task(task_settings.task):
                refuse_to_run_inline(task_settings.task)
            if task_settings.task is None:
                self.reward_specs[name] = self._add_rewards(task_settings)
            else:
                self.reward_specs[name] = self._add_task(task_settings.task, task_settings)
        self.is_task = any(spec.task is not None for spec in self.reward_specs.values())
        self.pool = start(Program(self._functions, listen), settings)

    def task_request(
        self, example: Example, training: bool, step: int, total_steps: int
    ) -> TaskRequest:
        """Return the request that starts an episode of a task on this example."""
        spec = self.reward_specs[example.task]
        # Every evaluation gets the schedule's last turn limit, so that their scores compare.
        schedule_step = step if training else math.inf
        turn_limit = self._task_settings[example.task].turn_limit(schedule_step)
        reward_request = None
        if spec.rewards:
            reward_request = RewardRequest(example, [], step, total_steps)
        return TaskRequest(example.row, training, turn_limit, spec, reward_request)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse now what would make every call on some row fail."""
        for name, spec in self.reward_specs.items():
            task_examples = [example for example in examples if example.task == name]
            self._check_spec(spec, self._task_settings[name], task_examples)

    def close(self) -> None:
        """Stop the pool."""
        self.pool.close()

    def _add_function(self, kind: str, function: Function, options: dict[str, Any]) -> int:
        """Add a function to the program, and return its index."""
        self._functions.append(FunctionSpec(kind, function, options))
        return len(self._functions) - 1

    def _add_task(self, task: Function, settings: ScoringSettings) -> RewardSpec:
        if settings.reward or settings.command:
            other = "reward" if settings.reward else "command"
            raise UserError(
                f"Both {other} and task are set. "
                "A task returns its own reward, so keep one of them."
            )
        if is_catalogue_task(task):
            check_catalogue_task(task, settings.task_options)
        return RewardSpec(
            task=self._add_function("task", task, settings.task_options),
            names=[name_of(task)],
            weights=[1.0],
            failure_reward=settings.failure_reward,
        )

    def _add_rewards(self, settings: ScoringSettings) -> RewardSpec:
        if not settings.reward:
            raise UserError(
                "No reward is set, and none could be picked for these rows. "
                "Pass --reward NAME (such as exact) or FILE.py:FUNCTION, or --task."
            )
        names = _unique_names(settings.reward)
        weights = _checked_weights(settings, names)
        _check_option_names(settings, names)

        indices = []
        for function, name in zip(settings.reward, names, strict=True):
            shared_options = settings.reward_options.get(name_of(function), {})
            options = shared_options | settings.reward_options.get(name, {})
            indices.append(self._add_function("reward", function, options))

        # An agent's command line runs as a built-in task, whose result these rewards score.
        task = None
        if settings.command:
            command = command_of(settings, self._private_paths)
            task = self._add_function("task", run_command, {"command": command})
        return RewardSpec(task, indices, names, weights, settings.failure_reward)

    def _check_spec(
        self, spec: RewardSpec, settings: ScoringSettings, examples: Sequence[Example]
    ) -> None:
        signatures = self.pool.signatures
        if settings.command:
            check_command_line(settings.command, examples)
            check_access(command_of(settings, self._private_paths))
            examples = [_with_result_columns(example) for example in examples]
        elif spec.task is not None:
            check_task(spec.names[0], self._functions[spec.task], signatures[spec.task])
            return
        for name, index in zip(spec.names, spec.rewards, strict=True):
            check_reward(name, self._functions[index], signatures[index], examples)


def _unique_names(rewards: Sequence[Function]) -> list[str]:
    """Return the rewards' names. Those that share one get their place added, as in `regex_2`."""
    function_names = [name_of(function) for function in rewards]
    names = []
    for place, name in enumerate(function_names, start=1):
        if function_names.count(name) == 1:
            names.append(name)
        else:
            names.append(f"{name}_{place}")
    return names


def _checked_weights(settings: ScoringSettings, names: list[str]) -> list[float]:
    if not settings.reward_weights:
        return [1.0] * len(names)
    if len(settings.reward_weights) != len(names) or not any(settings.reward_weights):
        raise UserError(
            f"reward_weights needs one weight for each of {', '.join(names)}, not all of them 0."
        )
    return settings.reward_weights


def _check_option_names(settings: ScoringSettings, names: list[str]) -> None:
    known_names = {*names, *map(name_of, settings.reward)}
    for name in settings.reward_options:
        if name not in known_names:
            raise UserError(
                f"reward_options: no reward is called '{name}'.{did_you_mean(name, names)}"
            )


def _with_result_columns(example: Example) -> Example:
    """Return the example with the columns that a command's result will add, all empty."""
    return replace(example, row=Row(example.row | dict.fromkeys([*RESULT_COLUMNS, "events"], "")))
