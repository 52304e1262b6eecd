"""Settings of data, rewards and tasks."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from treadle.runtime.settings import CommaSeparated, Settings
from treadle.tasks.prompt_templates import checked_template

# A built-in name, FILE.py:FUNCTION, or the function itself.
Function = str | Callable[..., Any]


def _path_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _as_schedule(value: Any) -> Any:
    """Read a single number as a schedule that holds from step 0 on."""
    if value is None or isinstance(value, dict):
        return value
    return {0: value}


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such encoding; try utf-8, cp1252 or utf-16") from None
    return name


def _variable_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("give only a variable's name, and export its value")
    return name


PathOrValue = BeforeValidator(_path_as_text)
Data = Annotated[Any, PathOrValue]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Template = Annotated[str, AfterValidator(checked_template)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
# A limit on turns, by the step from which it holds.
TurnSchedule = Annotated[dict[NonNegativeInt, PositiveInt] | None, BeforeValidator(_as_schedule)]


class DataSettings(Settings):
    """Data"""

    data: Data = None
    """The rows: a JSONL, JSON, CSV, TSV, Excel or Parquet file, a folder or a Hub id; in Python
    also any iterable."""
    prompt_column: str | None = None
    """The column with the prompt, as text or messages. By default `prompt`, `messages`, `question`
    or the like, or else the one with the texts."""
    prompt_template: Template | None = None
    """Builds each prompt from columns, such as `'Subject: {subject}\\n{body}'`. It takes the place
    of `prompt_column`."""
    answer_column: str | None = None
    """The column that rewards get as `answer`. By default `answer`, `label` or the like, or else
    the only one that can be."""
    labels: Annotated[list[str], CommaSeparated] = []
    """How the labels are spelt. An answer that differs from one only in case or spacing is read as
    that label."""
    skip_incomplete: bool | None = None
    """Leave out rows whose prompt or answer is empty, and do not refuse them. It is on for a plain
    table."""
    image_column: str | None = None
    """The column with the prompt's images. By default `images` or `image`, for a model that
    sees."""
    encoding: Encoding = "utf-8"
    """The text encoding of data files, such as `cp1252` or `utf-16`."""


class ScoringSettings(Settings):
    """How episodes are played and scored. Each task of a mix has these settings for itself."""

    reward: Annotated[list[Function], CommaSeparated] = []
    """Any of `exact`, `f1`, `math`, `regex`, `json`, `tests`, `judge`, `svg`, `reasoning_gym` or
    `FILE.py:FUNCTION`. By default one that suits the answers."""
    reward_weights: Annotated[list[float], CommaSeparated] = []
    """A weight for each reward; 1 each by default. A reward with weight 0 is only logged."""
    reward_options: dict[str, dict[str, Any]] = {}
    """Fixed arguments by reward name, such as `--set reward_options.regex.pattern='^\\d+$'`."""
    task: Function | None = None
    """`FILE.py:FUNCTION` that plays a whole episode and returns its reward; a catalogue's task, as
    `textarena:Nim-v0`; or `gymnasium`."""
    task_options: dict[str, Any] = {}
    """Keyword arguments for the task, such as `--set task_options.url=http://127.0.0.1:8000`."""
    command: str | None = None
    """An agent's command line, which plays an episode through the gateway. `reward` judges what it
    left."""
    command_env: Annotated[list[VariableName], CommaSeparated] = []
    """The names of your environment variables that the command gets. It has no others of yours."""
    command_paths: Annotated[list[Annotated[str, PathOrValue]], CommaSeparated] = []
    """Files and folders that the command may read, beside its programs and its code."""
    command_network: bool = False
    """Let the command use this machine's network. Otherwise it reaches only the gateway."""
    command_isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """With `none`, the command runs outside the sandbox: with your files, your rights and your
    network."""
    failure_reward: float = 0.0
    """The reward of a task whose exception is explained by the policy's mistake, such as a limit or
    a bad tool call."""
    max_turns: TurnSchedule = None
    """The most turns of `episode.run` or an environment: a number, or by step, as
    `{0 = 2, 20 = 6}`. By default 8."""

    def turn_limit(self, step: float) -> int | None:
        """Return `max_turns` at a step. The schedule's first limit also holds before its step."""
        if not self.max_turns:
            return None
        steps_reached = [first_step for first_step in self.max_turns if first_step <= step]
        return self.max_turns[max(steps_reached, default=min(self.max_turns))]


class MixedTask(ScoringSettings, DataSettings):
    """One task of a mix: its data, its scoring, and its weight among the others."""

    eval_data: Data = None
    weight: float = Field(1.0, gt=0)


class RewardSettings(ScoringSettings):
    """Rewards and tasks"""

    timeout: float = Field(120.0, gt=0)
    """Seconds that a reward may take, or a task between two model calls."""
    processes: int = Field(8, ge=1)
    """The most processes that run rewards or tasks. They start as the work needs them."""
    inline: bool = False
    """Run rewards and tasks in this process, with no `timeout`: for debuggers and functions that
    cannot be pickled."""
