"""The settings of `treadle tune`, which come beside those of the run or the environment."""

from typing import Any

from pydantic import Field

from treadle.cluster.settings import ScaleSettings
from treadle.config.recipe import OutputSettings, RepeatSettings
from treadle.control.settings import EnvSettings
from treadle.runtime.settings import Settings
from treadle.tasks.settings import Function


class SearchSettings(Settings):
    """The search"""

    search: dict[str, Any] = Field({})
    """What to try for each setting or number: `LOW:HIGH`, `LOW:HIGH:log`, or a list of choices. By
    default each algorithm has a space of its own."""
    trials: int | None = Field(None, ge=2)
    """Trials in all. Without it or `minutes`, 20 for a recipe and 200 for a controller."""
    minutes: float | None = Field(None, gt=0)
    """No trial starts once the search has taken this long. The test of the winner comes on top."""
    prune: bool = True
    """End a recipe's trial early if it is behind the median of the finished ones."""


class ControllerSettings(Settings):
    """Tuning a controller"""

    controller: Function
    """`FILE.py:NAME`, a class or function whose numeric keyword arguments are tuned."""
    episodes: int | None = Field(None, ge=1)
    """Episodes that each of a controller's trials plays: by default 8, or 32 with `cost_limit`. The
    finalists play 8 times as many, and the test 16 times."""


class ControllerRecipe(
    ControllerSettings, EnvSettings, ScaleSettings, RepeatSettings, OutputSettings
):
    """The settings for tuning a controller, other than those of the search."""

    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the search and the episodes."""
    cost_limit: float | None = Field(None, ge=0)
    """A bound on the mean over episodes of an episode's mean `info["cost"]`."""
