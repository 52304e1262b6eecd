"""Turns given values into typed settings, or says which is wrong and what was probably meant."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from treadle.config.recipe import (
    ControlRecipe,
    EvalRecipe,
    LanguageRecipe,
    PlayRecipe,
    ServeRecipe,
    sections,
)
from treadle.control.settings import AlgorithmName, EnvSettings
from treadle.errors import UserError, did_you_mean
from treadle.lm.presets import PRESETS
from treadle.runtime.security.redaction import redact, remember, with_secrets
from treadle.runtime.settings import Settings
from treadle.tasks.settings import MixedTask

R = TypeVar("R", bound=Settings)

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
    "lr_scheduler_type": "lr_schedule",
    "eval_steps": "eval_every",
    "save_steps": "checkpoint_every",
    "scale_rewards": "advantage",
    "use_vllm": "engine",
    "peft_config": "lora_rank",
    "lora.r": "lora_rank",
    "lora.lora_alpha": "lora.alpha",
}
# Advice for TRL's settings that have no counterpart, by a part of their names.
UNLIKE_TRL = {
    "dropout": "Dropout is always off, since it would make sampler and learner disagree.",
    "batch_size": "A step has prompts_per_step rows, each with group_size completions.",
    "epsilon": (
        "The clip's bounds are the loss's options low and high, "
        "as in --set method_options.clip.high=0.28."
    ),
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


def validate(kind: type[R], values: Mapping[str, Any], origin: Mapping[str, str] = {}) -> R:
    """Return the values as settings of that kind. `origin` names the place that a key came from.

    All settings pass through here before they are used, so this is where references to secrets
    are filled in.
    """
    values = dict(with_secrets(values))
    remember(values)
    # None stands for an empty list or table too.
    for key, field in kind.model_fields.items():
        if key in values and values[key] is None and field.default in ([], {}):
            values[key] = field.get_default()
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]

    path = [part for part in problem["loc"] if isinstance(part, str)]
    key = path[0]
    prefix = f"{origin[key]}: " if key in origin else ""
    if key in dict(sections(kind)):
        key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        raise UserError(prefix + unknown_key(kind, key))
    raise UserError(prefix + _wrong_value(kind, key, problem["input"], problem["msg"]))


def _wrong_value(kind: type[Settings], key: str, value: Any, reason: str) -> str:
    """Return the message for a value that pydantic has refused for that reason."""
    if key == "algorithm" and kind is LanguageRecipe:
        if value in get_args(AlgorithmName):
            return f"{value} trains control policies. Name an environment with --env."
        hint = did_you_mean(str(value), PRESETS)
        if hint:
            return f"There is no algorithm '{value}'.{hint}"

    if isinstance(value, str | int | float | list | dict | None):
        shown = repr(redact(value))[:80]
    else:
        shown = f"a {type(value).__name__}"
    reason = reason.removeprefix("Value error, ")
    return f"{key} cannot be {shown}: {reason[0].lower()}{reason[1:]}."


def unknown_key(kind: type[Settings], key: str) -> str:
    """Return the message for a key that settings of that kind do not have."""
    if issubclass(kind, EnvSettings):
        advice = _advice_for_control(key)
    else:
        advice = _advice_for_language(kind, key)
    if advice:
        return advice
    return f"There is no setting '{key}'.{_nearest_key(kind, key)}"


def _advice_for_control(key: str) -> str | None:
    """Return what to say of a key that belongs to another library, command or domain."""
    if key in NAMES_IN_SB3:
        return _is_called(key, NAMES_IN_SB3[key])
    if key == "task":
        return (
            "--env trains a control policy. "
            "For a language model, write --set task_options.env=... in its place."
        )
    if key == "policy":
        return (
            "There is no setting 'policy'. "
            "The network follows from the observations; see recurrent and encoder."
        )
    if key in ControlRecipe.model_fields:
        return f"'{key}' applies to training only. Remove it."
    if key in LanguageRecipe.model_fields | EvalRecipe.model_fields:
        return f"'{key}' applies to language models, and this is a control run. Remove it."
    return None


def _advice_for_language(kind: type[Settings], key: str) -> str | None:
    """Return what to say of a key that belongs to another library, command or domain."""
    if kind is LanguageRecipe and key == "min_p":
        return "min_p is refused for training. Use top_p or top_k."
    if kind is EvalRecipe and key == "eval_data":
        return _is_called(key, "data")
    if key in NAMES_IN_TRL:
        return _is_called(key, NAMES_IN_TRL[key])
    for part, advice in UNLIKE_TRL.items():
        if part in key:
            return f"There is no setting '{key}'. {advice}"

    if key in LanguageRecipe.model_fields:
        if kind is ServeRecipe:
            return f"'{key}' applies only with --learn. Remove it."
        if kind is MixedTask:
            return f"'{key}' is shared by all tasks. Move it to the top of the recipe."
        return f"'{key}' applies to training only. Remove it."
    if key in ControlRecipe.model_fields | PlayRecipe.model_fields:
        return f"'{key}' applies to control runs, which have an --env. Remove it, or set one."
    return None


def _is_called(key: str, name: str) -> str:
    if name == "env_args":
        flag = "--set env_args.NAME=VALUE"
    elif "." in name:
        flag = f"--set {name}=VALUE"
    else:
        flag = f"--{name.replace('_', '-')}"
    return f"There is no setting '{key}' here. It is called '{name}' ({flag})."


def _nearest_key(kind: type[Settings], key: str) -> str:
    """Return a sentence that names the same key in another section, or a key of like spelling."""
    known = list(kind.model_fields)
    for section, section_class in sections(kind):
        known += [f"{section}.{name}" for name in section_class.model_fields]

    last_part = key.split(".")[-1]
    for name in known:
        if name.split(".")[-1] == last_part:
            return f" Did you mean '{name}'?"
    hint = did_you_mean(key, known)
    if hint:
        return hint
    return " `treadle train --help` lists them."
