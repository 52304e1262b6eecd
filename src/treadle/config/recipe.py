"""A recipe is all the packages' settings together, from a file, flags or keyword arguments."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt

from treadle.cluster.settings import ScaleSettings
from treadle.control.env_variation import read_grid
from treadle.control.settings import (
    MINARI_METADATA,
    OFFLINE,
    CollectingSettings,
    EnvSettings,
    LogSettings,
    NetworkSettings,
    RateLimitSettings,
    StartSettings,
    TrialSettings,
    UpdateSettings,
)
from treadle.experimental.settings import ExperimentalLearnerSettings, SwarmSettings
from treadle.lm.settings import (
    EngineSettings,
    EvalSettings,
    GroupSettings,
    LearnerSettings,
    ModelSettings,
    MultiPolicySettings,
    PromptSettings,
    StrategySettings,
)
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime.settings import CommaSeparated, RunSettings, Settings, user_path
from treadle.tasks.data.load import data_names
from treadle.tasks.settings import Data, DataSettings, Function, PathOrValue, RewardSettings

AUTO_HOLDOUT = "auto"


def _share_or_count(value: Any) -> Any:
    """Read `holdout`, which a flag gives as text."""
    if value is None or value == AUTO_HOLDOUT:
        return AUTO_HOLDOUT
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if value is not True and number.is_integer() and number >= 0:
        return int(number)
    if 0 < number < 1:
        return number
    raise ValueError("give a share below 1, a whole number of rows, 0 for none, or auto")


Holdout = Annotated[Literal["auto"] | int | float, BeforeValidator(_share_or_count)]


class OutputSettings(Settings):
    """Output"""

    out: Annotated[str | None, PathOrValue] = None
    """The run folder; by default a new one under `runs/`. One that is in use is never
    overwritten."""
    resume: bool = False
    """Go on from the checkpoint in `out` if there is one, and start otherwise."""


class RepeatSettings(Settings):
    """Several seeds"""

    seeds: int | None = Field(None, ge=2, le=1000)
    """Train this many runs, from `seed` on, in folders within `out`, and report on them together.
    In `treadle tune`: the fresh seeds that test the winner, by default 3."""
    parallel: int | None = Field(None, ge=1)
    """How many seeds or trials run at once. By default one for each core in control, one for a
    language model, or as many as a Ray cluster has room for."""


class HeldOutSettings(Settings):
    """Held-out data"""

    eval_data: Data = None
    """Rows to evaluate on, given like `data`. A list of files or a table of names makes several
    sets."""
    holdout: Holdout = "auto"
    """How much of `data` is set aside to choose and test the model: a share, a number of rows, or 0
    for none. By default 150 rows of 1,000."""
    eval: EvalSettings = Field(default_factory=EvalSettings)


class MixSettings(Settings):
    """Mixes and stages"""

    tasks: dict[str, dict[str, Any]] = Field({})
    """Several tasks by name, each with its own `data`, `eval_data`, `weight`, and reward, task or
    command."""
    stages: list[dict[str, Any]] = Field([])
    """Runs in turn, each from the last one's model. A stage has a `name`, and settings that
    override the recipe's."""


class RunLength(NamedTuple):
    """How long a language run is."""

    steps: int
    # After so many epochs the data runs out. With None it never does.
    epochs: int | None


class AllLearnerSettings(ExperimentalLearnerSettings, LearnerSettings):
    """All that one policy's learner is given: the core's settings and the experimental ones."""


class Recipe(RunSettings, ScaleSettings, RepeatSettings, OutputSettings):
    """The settings that every training run has. Each domain's recipe adds its own."""


class LanguageRecipe(
    ModelSettings,
    DataSettings,
    HeldOutSettings,
    RewardSettings,
    MixSettings,
    MultiPolicySettings,
    PromptSettings,
    GroupSettings,
    ExperimentalLearnerSettings,
    LearnerSettings,
    StrategySettings,
    EngineSettings,
    RemoteRunSettings,
    SwarmSettings,
    Recipe,
):
    """The settings of a run that trains a language model, or several."""

    @property
    def worker_range(self) -> tuple[int, int]:
        """Return the least and the most workers on Ray. A run that listens needs none."""
        if self.listen and not (self.workers or self.max_workers):
            return 0, 0
        return super().worker_range

    def length(self, rows: int) -> RunLength:
        """Return how long the run is with that many training rows, unless it stops by itself."""
        if self.steps is not None:
            return RunLength(self.steps, epochs=None)
        epochs = self.epochs or 1
        return RunLength(math.ceil(rows * epochs / self.prompts_per_step), epochs)


class ControlRecipe(
    EnvSettings,
    CollectingSettings,
    RateLimitSettings,
    LogSettings,
    StartSettings,
    TrialSettings,
    NetworkSettings,
    UpdateSettings,
    Recipe,
):
    """The settings of a run that trains a control policy."""

    def following(self, model: str) -> dict[str, str | None]:
        """Return the settings that make this the stage after the one that leaves that model."""
        if self.algorithm == "distill" and not self.teacher:
            return {"teacher": model, "model": None}
        return {"model": model}


def is_control(values: Mapping[str, Any]) -> bool:
    """Return whether settings, as they were given or stored, are those of a control run."""
    if values.get("env") is not None or str(values.get("algorithm")).lower() in OFFLINE:
        return True
    # Only a log has these, so they tell even if the algorithm is left to its default.
    columns = values.get("columns")
    if isinstance(columns, Mapping) and columns.keys() & {"observation", "action", "terminated"}:
        return True
    if values.get("action_range"):
        return True
    folders = [user_path(name) for name in data_names(values.get("data"))]
    return any((folder / MINARI_METADATA).is_file() for folder in folders)


def imitates(recipe: Settings) -> bool:
    """Return whether a recipe trains a language model on transcripts, and so samples nothing."""
    return isinstance(recipe, LanguageRecipe) and recipe.algorithm == "sft"


class ScoreSettings(Settings):
    """The result"""

    seed: int = Field(0, ge=0)
    """Seeds the sampling."""
    test_rows_of: Annotated[str | None, PathOrValue] = None
    """A run that set test rows aside from `data`. Only those are scored, so that another model can
    be compared with the run's."""
    pass_threshold: float | None = None
    """The least reward that counts as a pass; by default the sum of the positive `reward_weights`,
    or 1."""


class AnalysisSettings(Settings):
    """The errors"""

    show: int = Field(5, ge=0)
    """How many wrong rows to show, or in a comparison how many that were fixed and that broke."""
    by: Annotated[list[str], CommaSeparated] = Field(default=[])
    """Columns to break the score down by."""
    out: Annotated[str | None, PathOrValue] = None
    """A new file for all rows with their replies and scores: CSV, TSV, Excel, JSONL, JSON or
    Parquet."""
    against: Annotated[str | None, PathOrValue] = None
    """An earlier model to compare with, on the same rows."""


class ProviderSettings(Settings):
    """Another provider's model"""

    base_url: str | None = None
    """A Chat Completions endpoint, usually ending in `/v1`, that serves the model. Its key is
    `OPENAI_API_KEY`."""
    provider_model: str | None = None
    """The provider's name for its model, when a run is named to supply the task and the rows."""


class EvalRecipe(
    ModelSettings,
    DataSettings,
    RewardSettings,
    MultiPolicySettings,
    PromptSettings,
    EvalSettings,
    ScoreSettings,
    AnalysisSettings,
    EngineSettings,
    ProviderSettings,
):
    """The settings for evaluating a language model."""


class ServeSettings(Settings):
    """Serving"""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in `TREADLE_TOKEN`."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any that is free."""
    learn: bool = False
    """Learn from the rewards that clients post. It needs `out`, and goes on from what is there."""
    log_traffic: bool = True
    """Keep replies and their prompts in `out`, so that they can be rewarded and learned from after
    a restart."""
    tolerance: float = Field(0.02, ge=0)
    """How far a version's reward on `eval_data` may be below the best so far, for it to be
    served."""


class ServeRecipe(ServeSettings, ModelSettings, PromptSettings, EngineSettings):
    """The settings for serving a language model without learning."""


class PlaySettings(Settings):
    """The episodes"""

    episodes: int = Field(20, ge=1)
    """How many episodes to play."""
    seed: int = Field(0, ge=0)
    """Seeds the environments."""
    episode_seeds: Annotated[list[NonNegativeInt], CommaSeparated] = Field(default=[])
    """Play the episodes with these seeds, such as a worst case's, in place of `episodes`."""
    grid: Annotated[dict[str, list[Any]], BeforeValidator(read_grid)] = Field(default={})
    """Play every combination of these values, of the environment's arguments or of
    `observation_noise`."""
    plot: bool | Annotated[str, PathOrValue] = False
    """Draw a typical episode and the worst ones: a PNG, SVG or PDF file of this name, or else
    `trajectories.png` in the run folder."""
    out: Annotated[str | None, PathOrValue] = None
    """A new file with a row for each episode: CSV, TSV, Excel, JSONL, JSON or Parquet."""
    video: bool | Annotated[str, PathOrValue] = False
    """Write a clip of the first episode: a GIF or MP4 file of this name, or else `clip.gif` in the
    run folder."""
    record: Annotated[str | None, PathOrValue] = None
    """Write the episodes into this new folder, as a Minari dataset."""
    noise: float = Field(0.0, ge=0)
    """The deviation of noise on actions from -1 to 1, or the share of random choices. It makes for
    a varied log."""
    control_rate: float | None = Field(None, gt=0)
    """Actions a second, for a real machine; by default the run's."""
    encoder: Function | None = None
    """The run's own, if it has moved or was given in Python."""


class PlayRecipe(PlaySettings, EnvSettings):
    """The settings for evaluating a control policy."""


class EstimateSettings(Settings):
    """Estimates from a log"""

    logging_controller: Annotated[Function | None, PathOrValue] = None
    """The controller (`FILE.py:FUNCTION`) or the run that made the log. By default a clone of it is
    fitted."""
    horizon: int | None = Field(None, ge=1, le=10_000)
    """The steps over which a return is estimated; by default the longest episode's, or 200."""


class EstimateRecipe(EstimateSettings, LogSettings):
    """The settings for evaluating control policies from a log alone."""

    seed: int = Field(0, ge=0)
    """Seeds the environments, or the fits to a log."""
    encoder: Function | None = None
    """The run's own, if it has moved or was given in Python."""


def sections(kind: type[Settings]) -> Iterator[tuple[str, type[Settings]]]:
    """Yield the name and the class of each field that is a section, such as `[lora]`."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield name, field.annotation
