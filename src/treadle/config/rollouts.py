"""The settings of `treadle rollout`."""

from typing import Annotated, Any

from pydantic import Field

from treadle.lm.settings import (
    MAX_TEMPERATURE,
    EngineSettings,
    ModelSettings,
    MultiPolicySettings,
    PromptSettings,
)
from treadle.runtime.settings import Settings
from treadle.tasks.settings import DataSettings, PathOrValue, RewardSettings

MAX_SAMPLES = 256


class DestinationSettings(Settings):
    """Where the episodes go"""

    out: Annotated[str | None, PathOrValue] = None
    """The JSONL file for the episodes. A command that was stopped goes on in it."""
    serve: bool = False
    """Take rows and new weights over HTTP, and answer with episodes, in place of writing a file."""
    host: str = "127.0.0.1"
    """With `serve`, the address to listen on. Any but loopback needs a key in `TREADLE_TOKEN`."""
    port: int = Field(8000, ge=0, le=65535)
    """With `serve`. 0 takes any that is free."""


class RolloutSettings(Settings):
    """The episodes"""

    samples: int = Field(8, ge=1, le=MAX_SAMPLES)
    """Episodes for each row. A recipe or a run gives its `group_size`."""
    temperature: float = Field(1.0, ge=0, le=MAX_TEMPERATURE)
    """Up to 2, and 0 is greedy. A recipe or a run gives the one that it trains with."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the most likely tokens that together have this probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the most likely tokens; 0 for all."""
    seed: int = Field(0, ge=0)
    """Seeds the sampling."""
    pass_threshold: float | None = Field(None, allow_inf_nan=False)
    """The least reward that counts as a pass; by default the sum of the positive `reward_weights`,
    or 1."""
    tasks: dict[str, dict[str, Any]] = Field({})
    """The tasks of a mix by name, as in a recipe."""


class RolloutRecipe(
    DestinationSettings,
    RolloutSettings,
    ModelSettings,
    DataSettings,
    RewardSettings,
    MultiPolicySettings,
    PromptSettings,
    EngineSettings,
):
    """The settings for sampling and scoring episodes without a learner."""
