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
from treadle.runtime.redaction import redact, remember, with_secrets
from treadle.runtime.settings import Settings
from treadle.tasks.settings import MixedTask

R = TypeVar("R", bound=Settings)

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
    "lr_scheduler_type": "lr_schedule",
    "eval_steps": "eval_every",
    "save_steps": "checkpoint_every",
    "scale_rewards": "advantage",
    "use_vllm": "engine",
    "peft_config": "lora_rank",
    "lora.r": "lora_rank",
    "lora.lora_alpha": "lora.alpha",
}
UNLIKE_TRL = {  # by a part of the name
    "dropout": "Dropout is always off, since it would make sampler and learner disagree.",
    "batch_size": "A step has prompts_per_step rows, each with group_size completions.",
    "epsilon": "The clip's bounds are the loss's options low and high, as in --set method_options.clip.high=0.28.",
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
    """`origin` names the file that a key came from. None stands for an empty list or table too.

    All settings pass through here before they are used, so this is where references to secrets are filled in.
    """
    values = with_secrets(values)
    remember(values)
    empty = {
        name: field.get_default()
        for name, field in kind.model_fields.items()
        if field.default in ([], {})
    }
    try:
        return kind.model_validate(
            {key: empty.get(key) if own is None else own for key, own in values.items()}
        )
    except ValidationError as error:
        problem = error.errors()[0]
    path = [part for part in problem["loc"] if isinstance(part, str)]
    where = f"{origin[path[0]]}: " if path[0] in origin else ""
    key = ".".join(path if path[0] in dict(sections(kind)) else path[:1])
    if problem["type"] == "extra_forbidden":
        raise UserError(where + unknown_key(kind, key))
    if (
        key == "algorithm"
        and kind is LanguageRecipe
        and problem["input"] in get_args(AlgorithmName)
    ):
        raise UserError(
            f"{where}{problem['input']} trains control policies. Name an environment with --env."
        )
    if (
        key == "algorithm"
        and kind is LanguageRecipe
        and (hint := did_you_mean(str(problem["input"]), PRESETS))
    ):
        raise UserError(f"{where}There is no algorithm '{problem['input']}'.{hint}")
    reason = problem["msg"].removeprefix("Value error, ")
    is_plain = isinstance(value := problem["input"], str | int | float | list | dict | None)
    shown = repr(redact(value))[:80] if is_plain else f"a {type(value).__name__}"
    raise UserError(f"{where}{key} cannot be {shown}: {reason[0].lower()}{reason[1:]}.")


def unknown_key(kind: type[Settings], key: str) -> str:
    if kind is LanguageRecipe and key in TRUNCATED_SAMPLING:
        return (
            f"{key} is refused for training, because a truncated distribution biases the gradient. "
            "Lower temperature instead; evaluation has eval.top_p and eval.top_k."
        )
    is_control = issubclass(kind, EnvSettings)
    renamed = (
        NAMES_IN_SB3
        if is_control
        else NAMES_IN_TRL | ({"eval_data": "data"} if kind is EvalRecipe else {})
    )
    if name := renamed.get(key):
        path = "env_args.NAME" if name == "env_args" else name
        flag = f"--set {path}=VALUE" if "." in path else f"--{name.replace('_', '-')}"
        return f"There is no setting '{key}' here. It is called '{name}' ({flag})."
    for part, advice in () if is_control else UNLIKE_TRL.items():
        if part in key:
            return f"There is no setting '{key}'. {advice}"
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
    known = [
        *kind.model_fields,
        *(f"{name}.{own}" for name, section in sections(kind) for own in section.model_fields),
    ]
    leaf = key.rpartition(".")[2]
    misplaced = [f" Did you mean '{name}'?" for name in known if name.rpartition(".")[2] == leaf]
    hint = misplaced[0] if misplaced else did_you_mean(key, known)
    return f"There is no setting '{key}'.{hint or ' `treadle train --help` lists them.'}"
