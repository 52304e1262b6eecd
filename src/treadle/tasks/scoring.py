"""The user's side of an episode, checked and running: a list of rewards, or a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.chat import Listen
from treadle.tasks.checks import check_command, check_reward, check_task
from treadle.tasks.command import LEFT_COLUMNS, check_access, command_of, run_command
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.functions import name_of
from treadle.tasks.processes.inline import Inline
from treadle.tasks.processes.protocol import Entry, Pool, Program, RewardSpec, TaskRequest
from treadle.tasks.processes.supervisor import Supervisor
from treadle.tasks.rewards.calling import RewardRequest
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
        private: Sequence[Path] = (),
    ) -> None:
        """Without a `mix` there is one task, which has no name. Commands are kept from the `private` paths."""
        self._private = tuple(private)
        self._settings, self._entries = {"": settings} if mix is None else mix, list[Entry]()
        self.scorers = {name: self._scorer(own) for name, own in self._settings.items()}
        self.is_task = any(scorer.task is not None for scorer in self.scorers.values())
        self.pool = start(Program(self._entries, listen), settings)

    def _add(self, *entry: Any) -> int:
        self._entries.append(Entry(*entry))
        return len(self._entries) - 1

    def _scorer(self, settings: ScoringSettings) -> RewardSpec:
        if settings.task is not None:
            if settings.reward or settings.command:
                other = "reward" if settings.reward else "command"
                raise UserError(
                    f"Both {other} and task are set. A task returns its own reward, so keep one of them."
                )
            task = self._add("task", settings.task, settings.task_options)
            return RewardSpec(
                task,
                names=[name_of(settings.task)],
                weights=[1.0],
                failure_reward=settings.failure_reward,
            )
        if not settings.reward:
            raise UserError(
                "No reward is set. Pass --reward NAME (such as exact) or FILE.py:FUNCTION, or --task."
            )
        own_names = [name_of(function) for function in settings.reward]
        names = [n if own_names.count(n) == 1 else f"{n}_{i + 1}" for i, n in enumerate(own_names)]
        weights, options = settings.reward_weights or [1.0] * len(names), settings.reward_options
        if len(weights) != len(names) or not any(weights):
            raise UserError(
                f"reward_weights needs one weight for each of {', '.join(names)}, not all of them 0."
            )
        for name in options.keys() - {*own_names, *names}:
            raise UserError(
                f"reward_options: no reward is called '{name}'.{did_you_mean(name, names)}"
            )
        rewards = [
            self._add("reward", function, options.get(own, {}) | options.get(name, {}))
            for function, own, name in zip(settings.reward, own_names, names, strict=True)
        ]
        command = None
        if settings.command:
            command = self._add(
                "task", run_command, {"command": command_of(settings, self._private)}
            )
        return RewardSpec(command, rewards, names, weights, settings.failure_reward)

    def close(self) -> None:
        self.pool.close()

    def task_request(
        self, example: Example, training: bool, step: int, total_steps: int
    ) -> TaskRequest:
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
                check_command(line, own)
                check_access(command_of(self._settings[task], self._private))
                own = [replace(e, row=Row(e.row | dict.fromkeys(LEFT_COLUMNS, ""))) for e in own]
            elif scorer.task is not None:
                check_task(
                    scorer.names[0], self._entries[scorer.task], self.pool.signatures[scorer.task]
                )
            for name, index in zip(scorer.names, scorer.rewards, strict=False):
                check_reward(name, self._entries[index], self.pool.signatures[index], own)
