"""The first argument of every task, through which it calls the model."""

from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.tasks.chat import Reply
from treadle.tasks.events.log import Events
from treadle.tasks.role import DEFAULT_MAX_TURNS, Role
from treadle.tasks.scratch import work_folder
from treadle.tasks.state import EpisodeState


class Episode(Role):
    """One attempt at one row.

    Its model calls, and those of its roles, are trained with the reward that the task returns.
    """

    def __init__(self, state: EpisodeState, *, training: bool) -> None:
        super().__init__(state, name="", parent=None)
        self._training = training

    @property
    def training(self) -> bool:
        """This is True in training, and False in evaluation."""
        return self._training

    @property
    def max_turns(self) -> int:
        """The recipe's limit on turns at this step."""
        return self._state.turn_limit or DEFAULT_MAX_TURNS

    @property
    def replies(self) -> list[Reply]:
        """The replies to all calls so far, including those of roles and through the gateway."""
        return list(self._state.replies)

    @property
    def events(self) -> Events:
        """What has happened so far, step by step. Its method `check` checks contracts."""
        return Events(self._state.log)

    @cached_property
    def folder(self) -> Path:
        """A work folder, which is empty at first and is removed when the episode ends."""
        return self._state.resources.enter_context(work_folder())

    def log(self, **values: Any) -> None:
        """Record diagnostics with the episode. Numbers are averaged into the metric `log/NAME`."""
        self._state.logged.update(values)
