"""A recipe is all the packages' settings together, from a file, flags or keyword arguments."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError

from treadle.cluster.settings import ScaleSettings
from treadle.errors import UserError, did_you_mean
from treadle.lm.settings import EvalSettings, GroupSettings, LearnerSettings, ModelSettings, PromptSettings
from treadle.runtime.settings import RunSettings, Settings, as_list
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Data, DataSettings, PathOrValue, RewardSettings

R = TypeVar("R", bound=Settings)

# Setting one of a pair replaces the other, where an earlier layer set it.
ALTERNATIVES = {"steps": "epochs", "epochs": "steps", "reward": "task", "task": "reward"}
TRUNCATED_SAMPLING = ("top_p", "top_k", "min_p")
NAMES_IN_TRL = {
    "learning_rate": "lr",
    "num_generations": "group_size",
    "max_completion_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "reward_funcs": "reward",
    "train_dataset": "data",
    "eval_dataset": "eval_data",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "beta": "kl_coef",
    "output_dir": "out",
    "report_to": "log_to",
}


class OutputSettings(Settings):
    """Output"""

    out: Annotated[str | None, PathOrValue] = None
    """The run folder; by default a new one under `runs/`. One that is in use is never overwritten."""
    resume: bool = False
    """Go on from the checkpoint in `out` if there is one, and start otherwise."""


class HeldOutSettings(Settings):
    """Held-out data"""

    eval_data: Data = None
    """Rows to evaluate on, given like `data`. A list of files or a table of names makes several sets."""
    eval: EvalSettings = Field(default_factory=EvalSettings)


class TrainRecipe(
    ModelSettings,
    DataSettings,
    HeldOutSettings,
    RewardSettings,
    PromptSettings,
    GroupSettings,
    LearnerSettings,
    RunSettings,
    ScaleSettings,
    OutputSettings,
):
    def threads_of(self, share: int | None) -> int | None:
        """A process's share of the cores follows the number of workers, and rounding follows the threads."""
        return self.threads or (1 if self.deterministic else share)


class ScoreSettings(Settings):
    """The result"""

    seed: int = Field(0, ge=0)
    """Seeds the sampling."""
    pass_threshold: float | None = None
    """The least reward that counts as a pass; by default the sum of the positive `reward_weights`, or 1."""


class EvalRecipe(ModelSettings, DataSettings, RewardSettings, PromptSettings, EvalSettings, ScoreSettings):
    pass


def sections(kind: type[Settings]) -> Iterator[tuple[str, type[Settings]]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield name, field.annotation


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins, key by key, also inside sections."""
    replaced = {ALTERNATIVES.get(key) for key, value in above.items() if value is not None}
    kept = {key: value for key, value in below.items() if key not in replaced}
    if {"reward", "task"} & above.keys():  # weights and options go with the rewards that they no longer fit
        old, new = _reward_names(below), _reward_names(above)
        if len(old) != len(new):
            kept.pop("reward_weights", None)
        if isinstance(options := kept.get("reward_options"), dict):
            kept["reward_options"] = {name: own for name, own in options.items() if name in new or name not in old}
    return _merged(kept, above)


def _reward_names(values: Mapping[str, Any]) -> list[str]:
    return [name_of(reward) for reward in as_list(values.get("reward") or [])]


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        nested = type(value) is dict and isinstance(below.get(key), dict) and key != "eval_data"
        merged[key] = _merged(below[key], value) if nested else value
    return merged


def validate(kind: type[R], values: Mapping[str, Any], origin: Mapping[str, str] = {}) -> R:
    """`origin` names the file that a key came from."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    path = [part for part in problem["loc"] if isinstance(part, str)]
    where = f"{origin[path[0]]}: " if path[0] in origin else ""
    key = ".".join(path if path[0] in dict(sections(kind)) else path[:1])
    if problem["type"] == "extra_forbidden":
        raise UserError(where + unknown_key(kind, key))
    reason = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    shown = (
        repr(value)[:80] if isinstance(value, str | int | float | list | dict | None) else f"a {type(value).__name__}"
    )
    raise UserError(f"{where}{key} cannot be {shown}: {reason[0].lower()}{reason[1:]}.")


def unknown_key(kind: type[Settings], key: str) -> str:
    if kind is TrainRecipe and key in TRUNCATED_SAMPLING:
        return (
            f"{key} is refused for training, because a truncated distribution biases the gradient. "
            "Lower temperature instead; evaluation has eval.top_p and eval.top_k."
        )
    if name := (NAMES_IN_TRL | ({"eval_data": "data"} if kind is EvalRecipe else {})).get(key):
        return f"There is no setting '{key}' here. It is called '{name}' (--{name.replace('_', '-')})."
    if kind is not TrainRecipe and key in TrainRecipe.model_fields:
        return f"'{key}' applies to training only. Remove it."
    known = [*kind.model_fields, *(f"{name}.{own}" for name, section in sections(kind) for own in section.model_fields)]
    leaf = key.rpartition(".")[2]
    misplaced = [f" Did you mean '{name}'?" for name in known if name.rpartition(".")[2] == leaf]
    hint = misplaced[0] if misplaced else did_you_mean(key, known)
    return f"There is no setting '{key}'.{hint or ' `treadle train --help` lists them.'}"
