"""The base of all settings, and those of the run itself."""

import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

S = TypeVar("S", bound="Settings")

LOOPBACK = ("127.0.0.1", "localhost", "::1")
TOKEN_VARIABLE = "TREADLE_TOKEN"


class Settings(BaseModel):
    """Typed settings. A field's docstring is its help text, and its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def part(self, kind: type[S]) -> S:
        """Return the fields that one package owns, so that it sees no others."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


def pick(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return those of the values whose key is among `keys`."""
    return {key: value for key, value in values.items() if key in keys}


def omit(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return those of the values whose key is not among `keys`."""
    return {key: value for key, value in values.items() if key not in keys}


def as_list(value: Any) -> Any:
    """Return a setting that takes a list as one. Text is split at its commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, list | tuple):
        return value
    return [value]


def toml_or_text(text: str) -> Any:
    """Return the value that the text spells in TOML, or else the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


CommaSeparated = BeforeValidator(as_list)
Share = Annotated[float, Field(ge=0, le=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return a path that a user gave, with `~` expanded as a shell does it."""
    # pathlib's own method raises for a name such as `~$rows.csv`.
    return Path(os.path.expanduser(name))  # noqa: PTH111


class RunSettings(Settings):
    """The run"""

    steps: int | None = Field(None, ge=1)
    """Training steps in all. Without it or `epochs`, a language run stops when its score no longer
    rises. For a control run, see `env_steps`."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of rows, environments, sampling and new weights."""
    eval_every: int = Field(0, ge=0)
    """Steps between evaluations, of `eval_data` or else of the validation rows. A run that
    evaluates always does so at step 0 and at the end."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints; by default one every ten minutes. The last step always gets
    one."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints stay on disk."""
    keep_episodes: int = Field(20_000, ge=0)
    """How many of the newest episodes stay in `episodes.db`. Unless it is 0, those of the first,
    the latest and the best evaluation stay too."""
    keep_best: str | None = None
    """The held-out metric whose best step `model/` holds: by default `eval_reward`; `KEY:min`; or
    `last` for none."""
    log_to: Annotated[
        list[Literal["tensorboard", "wandb", "trackio", "mlflow"]], CommaSeparated
    ] = []
    """Trackers that get the metrics too."""
    group_timeout: float = Field(3600.0, gt=0)
    """Seconds after which a row's unfinished episodes are dropped and counted, whatever they wait
    for."""
    staleness: int = Field(0, ge=0)
    """How many steps old the weights behind trained experience may be. Above 0, sampling runs ahead
    of learning."""
    deterministic: bool = False
    """Give bit-identical weights whatever the number of workers, their speed and any crashes. It is
    slower."""

    @property
    def versions_in_use(self) -> int:
        """Return how many versions are sampled with. Only a deterministic run uses older ones."""
        if self.deterministic:
            return self.staleness + 1
        return 1
