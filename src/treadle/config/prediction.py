"""The settings of `treadle.load`, `treadle predict` and `treadle chat`."""

from typing import Annotated, Any

from pydantic import Field

from treadle.lm.settings import MAX_TEMPERATURE, EngineSettings, ModelSettings, PromptSettings
from treadle.runtime.settings import CommaSeparated, Settings
from treadle.tasks.settings import Encoding, PathOrValue, Template


class FileSettings(Settings):
    """The files"""

    data: Annotated[str | None, PathOrValue] = None
    """The rows to answer: a CSV, TSV, Excel, JSONL, JSON or Parquet file."""
    out: Annotated[str | None, PathOrValue] = None
    """A new file for the rows with their answers, in any of those formats."""
    encoding: Encoding = "utf-8"
    """The text encoding of `data`, such as `cp1252` or `utf-16`."""


class ColumnSettings(Settings):
    """The columns"""

    task: str | None = None
    """For a model that was trained on a mix: the task whose prompt and labels to use."""
    prompt_column: str | None = None
    """The column with the text to answer; by default the one that the model was trained with."""
    prompt_template: Template | None = None
    """Builds each prompt from columns; by default the one that the model was trained with."""
    image_column: str | None = None
    """The column with the prompt's images. By default `images` or `image`, for a model that
    sees."""


class FormSettings(Settings):
    """The form of the answers"""

    labels: Annotated[list[str], CommaSeparated] = Field(default=[])
    """Every answer is one of these. By default they are the labels that the model was trained
    with, and `""` allows any reply."""
    json_schema: Annotated[dict[str, Any] | str | None, PathOrValue] = None
    """Every answer is JSON that fits this schema, which is given as a file or as its text."""


class SamplingSettings(Settings):
    """Sampling"""

    temperature: float = Field(0.0, ge=0, le=MAX_TEMPERATURE)
    """0 is greedy. A trained model samples as in its run's evaluations."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the most likely tokens that together have this probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the most likely tokens; 0 for all."""
    seed: int = Field(0, ge=0)
    """Seeds the sampling."""


class LoadRecipe(
    ColumnSettings, FormSettings, SamplingSettings, ModelSettings, PromptSettings, EngineSettings
):
    """The settings of a language model that answers in this process."""
