"""A recipe is all the packages' settings together, from a file, flags or keyword arguments."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import Field, ValidationError

from treadle.cluster.settings import ScaleSettings
from treadle.cluster.wide.settings import WideSettings
from treadle.control.settings import (
    MINARI_METADATA,
    OFFLINE,
    AlgorithmName,
    CollectingSettings,
    EnvSettings,
    LogSettings,
    NetworkSettings,
    StartSettings,
    TrialSettings,
    UpdateSettings,
)
from treadle.errors import UserError, did_you_mean
from treadle.lm.presets import PARTS, PRESETS, SEAMS
from treadle.lm.settings import (
    EngineSettings,
    EvalSettings,
    GroupSettings,
    LearnerSettings,
    ModelSettings,
    PromptSettings,
    StrategySettings,
    TeamSettings,
)
from treadle.runtime.settings import RunSettings, Settings, as_list, user_path
from treadle.tasks.data.load import data_names
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Data, DataSettings, Function, MixedTask, PathOrValue, RewardSettings

R = TypeVar("R", bound=Settings)

# Setting one of a kind replaces the others, where an earlier layer set them.
ALTERNATIVES = ({"steps", "epochs"}, {"steps", "env_steps"}, {"reward", "task"}, {"command", "task"})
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
    "loss_type": "algorithm",
    "num_iterations": "update_epochs",
    "output_dir": "out",
    "report_to": "log_to",
}
NAMES_IN_SB3 = {
    "total_timesteps": "env_steps",
    "learning_rate": "lr",
    "n_envs": "num_envs",
    "n_steps": "rollout_steps",
    "batch_size": "minibatch_size",
    "n_epochs": "update_epochs",
    "epochs": "update_epochs",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    "buffer_size": "replay_size",
    "env_kwargs": "env_args",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
    "tensorboard_log": "log_to",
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


class PlanSettings(Settings):
    """Mixes and stages"""

    tasks: dict[str, dict[str, Any]] = Field({})
    """Several tasks by name, each with its own `data`, `eval_data`, `weight`, and reward, task or command."""
    stages: list[dict[str, Any]] = Field([])
    """Runs in turn, each from the last one's model. A stage has a `name`, and settings that override the recipe's."""


class LanguageRecipe(
    ModelSettings,
    DataSettings,
    HeldOutSettings,
    RewardSettings,
    PlanSettings,
    TeamSettings,
    PromptSettings,
    GroupSettings,
    LearnerSettings,
    StrategySettings,
    EngineSettings,
    WideSettings,
    RunSettings,
    ScaleSettings,
    OutputSettings,
):
    @property
    def worker_range(self) -> tuple[int, int]:
        return (0, 0) if self.listen and not (self.workers or self.max_workers) else super().worker_range

    def length(self, rows: int) -> tuple[int, int | None]:
        """The planned steps, and the epochs after which the data runs out (None: never)."""
        if self.steps is not None:
            return self.steps, None
        epochs = self.epochs or 1
        return -(-rows * epochs // self.prompts_per_step), epochs


class ControlRecipe(
    EnvSettings,
    CollectingSettings,
    LogSettings,
    StartSettings,
    TrialSettings,
    NetworkSettings,
    UpdateSettings,
    RunSettings,
    ScaleSettings,
    OutputSettings,
):
    def following(self, model: str) -> dict[str, str | None]:
        """What makes it the stage after the one that leaves this model."""
        is_student = self.algorithm == "distil" and not self.teacher
        return {"teacher": model, "model": None} if is_student else {"model": model}


Recipe = LanguageRecipe | ControlRecipe


def is_control(values: Mapping[str, Any]) -> bool:
    """Of settings as they were given, or as a run stored them."""
    has_episodes = any((user_path(name) / MINARI_METADATA).is_file() for name in data_names(values.get("data")))
    return values.get("env") is not None or str(values.get("algorithm")).lower() in OFFLINE or has_episodes


class ScoreSettings(Settings):
    """The result"""

    seed: int = Field(0, ge=0)
    """Seeds the sampling."""
    pass_threshold: float | None = None
    """The least reward that counts as a pass; by default the sum of the positive `reward_weights`, or 1."""


class ProviderSettings(Settings):
    """Another provider's model"""

    base_url: str | None = None
    """A Chat Completions endpoint, usually ending in `/v1`, that serves the model. Its key is `OPENAI_API_KEY`."""
    remote_model: str | None = None
    """The provider's name for its model, when a run is named to supply the task and the rows."""


class EvalRecipe(
    ModelSettings,
    DataSettings,
    RewardSettings,
    TeamSettings,
    PromptSettings,
    EvalSettings,
    ScoreSettings,
    EngineSettings,
    ProviderSettings,
):
    pass


class ServeSettings(Settings):
    """Serving"""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in `TREADLE_TOKEN`."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any that is free."""
    learn: bool = False
    """Learn from the rewards that clients post. It needs `out`, and goes on from what is there."""
    log_traffic: bool = True
    """Keep replies and their prompts in `out`, so that they can be rewarded and learned from after a restart."""
    tolerance: float = Field(0.02, ge=0)
    """How far a version's reward on `eval_data` may be below the best so far, for it to be served."""


class ServeRecipe(ServeSettings, ModelSettings, PromptSettings, EngineSettings):
    pass


class PlaySettings(Settings):
    """The episodes"""

    episodes: int = Field(20, ge=1)
    """How many episodes to play."""
    seed: int = Field(0, ge=0)
    """Seeds the environments."""
    video: bool | Annotated[str, PathOrValue] = False
    """Write a clip of the first episode: a GIF or MP4 file of this name, or else `clip.gif` in the run folder."""
    record: Annotated[str | None, PathOrValue] = None
    """Write the episodes into this new folder, as a Minari dataset."""
    noise: float = Field(0.0, ge=0)
    """The deviation of noise on actions from -1 to 1, or the share of random choices. It makes for a varied log."""
    control_rate: float | None = Field(None, gt=0)
    """Actions a second, for a real machine; by default the run's."""
    encoder: Function | None = None
    """The run's own, if it has moved or was given in Python."""


class PlayRecipe(PlaySettings, EnvSettings):
    pass


def sections(kind: type[Settings]) -> Iterator[tuple[str, type[Settings]]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield name, field.annotation


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins, key by key, also inside sections."""
    given = {key for key, value in above.items() if value is not None}
    replaced = {key for kind in ALTERNATIVES if kind & given for key in kind - given}
    kept = {key: value for key, value in below.items() if key not in replaced}
    if {"reward", "task"} & above.keys():  # weights and options go with the rewards that they no longer fit
        old, new = _reward_names(below), _reward_names(above)
        if len(old) != len(new):
            kept.pop("reward_weights", None)
        if isinstance(options := kept.get("reward_options"), dict):
            kept["reward_options"] = {name: own for name, own in options.items() if name in new or name not in old}
    if "task" in given and above["task"] != below.get("task") and isinstance(above["task"], str):
        kept.pop("task_options", None)
    if isinstance(options := kept.get("method_options"), dict):
        replaced = _method_names(below) - _method_names({**below, **above})
        kept["method_options"] = {name: own for name, own in options.items() if name not in replaced}
    return _merged(kept, above)


def _in_effect(values: Mapping[str, Any], key: str) -> Any:
    preset = PRESETS.get(str(values.get("algorithm")), {})
    return values.get(key, preset.get(key, LanguageRecipe.model_fields[key].default))


def _method_names(values: Mapping[str, Any]) -> set[str]:
    return {name_of(method) for key in (*PARTS, *SEAMS) for method in as_list(_in_effect(values, key) or [])}


def without_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own recipe spells its algorithm out, and those values must not outlast it."""
    keys, bare = {key for preset in PRESETS.values() for key in preset}, {"algorithm": values.get("algorithm")}
    return {key: value for key, value in values.items() if key not in keys or value != _in_effect(bare, key)}


def _reward_names(values: Mapping[str, Any]) -> list[str]:
    return [name_of(reward) for reward in as_list(values.get("reward") or [])]


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        nested = type(value) is dict and isinstance(below.get(key), dict) and key not in ("eval_data", "max_turns")
        merged[key] = _merged(below[key], value) if nested else value
    return merged


def validate(kind: type[R], values: Mapping[str, Any], origin: Mapping[str, str] = {}) -> R:
    """`origin` names the file that a key came from. None stands for an empty list or table too."""
    empty = [name for name, field in kind.model_fields.items() if field.default in ([], {})]
    try:
        return kind.model_validate({key: own for key, own in values.items() if own is not None or key not in empty})
    except ValidationError as error:
        problem = error.errors()[0]
    path = [part for part in problem["loc"] if isinstance(part, str)]
    where = f"{origin[path[0]]}: " if path[0] in origin else ""
    key = ".".join(path if path[0] in dict(sections(kind)) else path[:1])
    if problem["type"] == "extra_forbidden":
        raise UserError(where + unknown_key(kind, key))
    if key == "algorithm" and kind is LanguageRecipe and problem["input"] in get_args(AlgorithmName):
        raise UserError(f"{where}{problem['input']} trains control policies. Name an environment with --env.")
    if key == "algorithm" and kind is LanguageRecipe and (hint := did_you_mean(str(problem["input"]), PRESETS)):
        raise UserError(f"{where}There is no algorithm '{problem['input']}'.{hint}")
    reason = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    shown = (
        repr(value)[:80] if isinstance(value, str | int | float | list | dict | None) else f"a {type(value).__name__}"
    )
    raise UserError(f"{where}{key} cannot be {shown}: {reason[0].lower()}{reason[1:]}.")


def unknown_key(kind: type[Settings], key: str) -> str:
    if kind is LanguageRecipe and key in TRUNCATED_SAMPLING:
        return (
            f"{key} is refused for training, because a truncated distribution biases the gradient. "
            "Lower temperature instead; evaluation has eval.top_p and eval.top_k."
        )
    is_control = issubclass(kind, EnvSettings)
    renamed = NAMES_IN_SB3 if is_control else NAMES_IN_TRL | ({"eval_data": "data"} if kind is EvalRecipe else {})
    if name := renamed.get(key):
        flag = "--set env_args.NAME=VALUE" if name == "env_args" else f"--{name.replace('_', '-')}"
        return f"There is no setting '{key}' here. It is called '{name}' ({flag})."
    if is_control and key == "task":
        return "--env trains a control policy. For a language model, write --set task_options.env=... in its place."
    if is_control and key == "policy":
        return "There is no setting 'policy'. The network follows from the observations; see recurrent and encoder."
    if kind is ServeRecipe and key in LanguageRecipe.model_fields:
        return f"'{key}' applies only with --learn. Remove it."
    if kind is MixedTask and key in LanguageRecipe.model_fields:
        return f"'{key}' is shared by all tasks. Move it to the top of the recipe."
    if key in (ControlRecipe if is_control else LanguageRecipe).model_fields:
        return f"'{key}' applies to training only. Remove it."
    if is_control and key in LanguageRecipe.model_fields | EvalRecipe.model_fields:
        return f"'{key}' applies to language models, and this is a control run. Remove it."
    if not is_control and key in ControlRecipe.model_fields | PlayRecipe.model_fields:
        return f"'{key}' applies to control runs, which have an --env. Remove it, or set one."
    known = [*kind.model_fields, *(f"{name}.{own}" for name, section in sections(kind) for own in section.model_fields)]
    leaf = key.rpartition(".")[2]
    misplaced = [f" Did you mean '{name}'?" for name in known if name.rpartition(".")[2] == leaf]
    hint = misplaced[0] if misplaced else did_you_mean(key, known)
    return f"There is no setting '{key}'.{hint or ' `treadle train --help` lists them.'}"
