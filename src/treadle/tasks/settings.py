"""Settings of data, rewards and tasks."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from treadle.runtime.settings import CommaSeparated, Settings

Function = str | Callable[..., Any]  # a built-in name, FILE.py:FUNCTION or the function itself
PathOrValue = BeforeValidator(
    lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value
)
Data = Annotated[Any, PathOrValue]


def _schedule(value: Any) -> Any:
    return value if value is None or isinstance(value, dict) else {0: value}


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


Encoding = Annotated[str, AfterValidator(_known_encoding)]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class DataSettings(Settings):
    """Data"""

    data: Data = None
    """The rows: a JSONL, JSON, CSV, TSV, Excel or Parquet file, a folder or a Hub id; in Python also any iterable."""
    prompt_column: str | None = None
    """The column with the prompt, as text or messages. By default `prompt`, `messages`, `question` or the like."""
    answer_column: str | None = None
    """The column that rewards get as `answer`. By default `answer`, `ground_truth` or the like."""
    image_column: str | None = None
    """The column with the prompt's images. By default `images` or `image`, for a model that sees."""
    encoding: Encoding = "utf-8"
    """The text encoding of data files, such as `cp1252` or `utf-16`."""


class ScoringSettings(Settings):
    """What each task of a mix has for itself."""

    reward: Annotated[list[Function], CommaSeparated] = []
    """Any of `exact`, `f1`, `math`, `regex`, `json`, `tests`, `judge`, `svg`, `reasoning_gym` or `FILE.py:FUNCTION`."""
    reward_weights: Annotated[list[float], CommaSeparated] = []
    """A weight for each reward; 1 each by default. A reward with weight 0 is only logged."""
    reward_options: dict[str, dict[str, Any]] = {}
    """Fixed arguments by reward name, such as `--set reward_options.regex.pattern='^\\d+$'`."""
    task: Function | None = None
    """`FILE.py:FUNCTION` that plays a whole episode and returns its reward; or `gymnasium` or `openenv`."""
    task_options: dict[str, Any] = {}
    """Keyword arguments for the task, such as `--set task_options.url=http://127.0.0.1:8000`."""
    command: str | None = None
    """An agent's command line, which plays an episode through the gateway. `reward` judges what it left."""
    command_env: Annotated[list[VariableName], CommaSeparated] = []
    """The names of your environment variables that the command gets. It has no others of yours."""
    command_paths: Annotated[list[Annotated[str, PathOrValue]], CommaSeparated] = []
    """Files and folders that the command may read, beside its programs and its code."""
    command_network: bool = False
    """Let the command use this machine's network. Otherwise it reaches only the gateway."""
    command_isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """With `none`, the command runs outside the sandbox: with your files, your rights and your network."""
    failure_reward: float = 0.0
    """The reward of a task whose exception is explained by the policy's mistake, such as a limit or a bad tool call."""
    max_turns: Annotated[dict[NonNegativeInt, PositiveInt] | None, BeforeValidator(_schedule)] = (
        None
    )
    """The most turns of `episode.run` or an environment: a number, or by step, as `{0 = 2, 20 = 6}`. By default 8."""

    def turn_limit(self, step: float) -> int | None:
        schedule = sorted((self.max_turns or {}).items())
        return next(
            (turns for first, turns in reversed(schedule) if first <= max(step, schedule[0][0])),
            None,
        )


class MixedTask(ScoringSettings, DataSettings):
    eval_data: Data = None
    weight: float = Field(1.0, gt=0)


class RewardSettings(ScoringSettings):
    """Rewards and tasks"""

    timeout: float = Field(120.0, gt=0)
    """Seconds that a reward may take, or a task between two model calls."""
    processes: int = Field(8, ge=1)
    """The most processes that run rewards or tasks. They start as the work needs them."""
    inline: bool = False
    """Run rewards and tasks in this process, with no `timeout`: for debuggers and functions that cannot be pickled."""
