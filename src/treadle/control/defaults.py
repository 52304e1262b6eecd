"""Each algorithm's defaults. A setting that an algorithm has no entry for does not apply to it."""

import math
from collections.abc import Mapping
from typing import Any

from treadle.control.action_kinds import refuse_unless_fitting
from treadle.control.settings import OFFLINE, TABLE_SETTINGS
from treadle.control.spaces import Team
from treadle.errors import UserError


def _without(defaults: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in keys}


# An entry of None is a setting that applies, and has no default.
_COLLECTING: dict[str, Any] = {"cohorts": None, "control_rate": None}
_LOGGED: dict[str, Any] = dict.fromkeys(("data", "action_range", *TABLE_SETTINGS))
_ON_POLICY = {
    **_COLLECTING,
    "env_steps": 300_000,
    "num_envs": 16,
    "hidden": [64, 64],
    "recurrent": False,
    "central_critic": False,
    "normalise_observations": True,
    "normalise_rewards": True,
    "lr": 1e-3,
    "lr_schedule": "constant",
    "max_grad_norm": 0.5,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.0,
    "value_coef": 0.5,
    "curiosity": 0.0,
    "cost_limit": None,
}
_PPO = {
    **_ON_POLICY,
    "rollout_steps": 128,
    "gamma": 0.995,
    "minibatch_size": 256,
    "update_epochs": 10,
    "clip_range": 0.2,
    "exploration_steps": 100_000,
    "smoothness": 0.0,
}
_OFF_POLICY = {
    **_COLLECTING,
    **_LOGGED,
    "guide": None,
    "cost_limit": None,
    "env_steps": 20_000,
    "num_envs": 1,
    "rollout_steps": 50,
    "hidden": [256, 256],
    "normalise_observations": True,
    "normalise_rewards": True,
    "lr": 1e-3,
    "lr_schedule": "constant",
    "max_grad_norm": 1000.0,
    "gamma": 0.99,
    "minibatch_size": 256,
    "replay_size": 1_000_000,
    "learning_starts": 1000,
    "update_ratio": 1.0,
    "n_step": 1,
    "tau": 0.005,
}
_ACTOR_CRITIC = {**_OFF_POLICY, "central_critic": False, "normalise_critics": False}
_OFFLINE = {
    **_LOGGED,
    "holdout": None,
    "control_rate": None,
    "updates_per_step": 50,
    "hidden": [128, 128],
    "normalise_observations": True,
    "lr": 1e-3,
    "lr_schedule": "cosine",
    "max_grad_norm": 1000.0,
    "minibatch_size": 256,
}
_OFFLINE_ACTOR_CRITIC = {**_OFFLINE, "normalise_critics": True, "gamma": 0.99}
_PLANNING = {
    "hidden": [128, 128],
    "minibatch_size": 128,
    "max_grad_norm": 10.0,
    "tau": 0.02,
    "plan_horizon": 8,
    "plan_samples": 64,
    "plan_tolerance": 0.2,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "mappo": {**_PPO, "central_critic": True, "gamma": 0.9, "gae_lambda": 0.8},
    "impala": {**_ON_POLICY, "rollout_steps": 32, "gae_lambda": 1.0, "entropy_coef": 0.003},
    "distill": {
        **_without(
            _PPO, "clip_range", "curiosity", "cost_limit", "exploration_steps", "smoothness"
        ),
        "teacher": None,
        "env_steps": 100_000,
        "rollout_steps": 32,
        "gamma": 0.99,
        "minibatch_size": 128,
        "update_epochs": 4,
    },
    "sac": {**_ACTOR_CRITIC, "initial_temperature": 0.2, "worst_share": None, "smoothness": 0.0},
    "td3": {**_ACTOR_CRITIC, "exploration": 0.1},
    "dqn": {
        **_OFF_POLICY,
        "env_steps": 100_000,
        "num_envs": 4,
        "rollout_steps": 64,
        "hidden": [128, 128],
        "minibatch_size": 128,
        "lr": 5e-4,
        "max_grad_norm": 10.0,
        "update_ratio": 0.25,
        "n_step": 5,
        "tau": 0.01,
        "exploration": 0.05,
        "exploration_steps": 20_000,
    },
    "mpc": {
        **_without(_OFF_POLICY, "n_step", "cost_limit"),
        **_PLANNING,
        "env_steps": 5000,
        "learning_starts": 200,
        "update_ratio": 4.0,
        "exploration": 0.2,
    },
    "world_model": {**_OFFLINE, **_PLANNING, "normalise_rewards": True, "gamma": 0.99},
    "mrq": {
        **_without(_OFF_POLICY, "tau", "control_rate", "cost_limit"),
        "hidden": [128, 128],
        "minibatch_size": 128,
        "lr": 3e-4,
        "max_grad_norm": 20.0,
        "n_step": 3,
        "exploration": 0.2,
    },
    "bc": _OFFLINE,
    "rebrac": {
        **_OFFLINE_ACTOR_CRITIC,
        "tau": 0.05,
        "imitation_coef": 0.007,
        "critic_imitation_coef": 0.001,
    },
    "iql": {**_OFFLINE_ACTOR_CRITIC, "tau": 0.01, "expectile": 0.7, "advantage_coef": 2.0},
}

# These replace an algorithm's defaults in some kinds of run, as far as they apply to it.
FOR_CONTINUOUS_PPO: dict[str, Any] = {"lr": 5e-4}
FOR_IMAGES: dict[str, Any] = {"lr": 3e-4, "entropy_coef": 0.01, "replay_size": 50_000}
FOR_PPO_ON_IMAGES: dict[str, Any] = {"gamma": 0.99, "update_epochs": 4, "minibatch_size": 512}
# A machine that has limits also has actuators that wear. And a policy learns where a limit lies
# only while it explores enough to cross it.
FOR_LIMITED_MACHINES: dict[str, Any] = {"smoothness": 0.15, "entropy_coef": 0.01}
# A choice changes only once its weight outdoes that of the log's most common one.
FOR_IQL_WITH_CHOICES: dict[str, Any] = {"advantage_coef": 5.0, "tau": 0.05}
# A warm start is sac or td3 with data, a model or a guide.
FOR_WARM_STARTS: dict[str, Any] = {
    "normalise_critics": True,
    "update_ratio": 4.0,
    "learning_starts": 250,
    "initial_temperature": 0.01,
    "env_steps": 10_000,
}
# Without an environment, a table's whole numbers are choices if they span no more values than this.
# A critic learns more from a quantity, such as a valve's opening in per cent.
MOST_CHOICES = {"bc": 100, "iql": 10, "world_model": 10}
# Environment steps are cheap for these, so without a given length they go on while they gain.
SELF_STOPPING = ("ppo", "mappo", "impala")
# In environment steps: the least between such a run's validations, the least before it may be taken
# to have stalled, and the most in all.
VALIDATION_ENV_STEPS = 50_000
LEAST_ENV_STEPS = 500_000
MOST_ENV_STEPS = 2_000_000
FOR_SELF_STOPPING: dict[str, Any] = {"eval_episodes": 50, "validation_episodes": 30}
# So many episodes without a cost show that fewer than one in a hundred has one.
FOR_COST_LIMITS: dict[str, Any] = {"eval_episodes": 400, "validation_episodes": 400}
OFFLINE_STEPS = 400
WORLD_MODEL_STEPS = 100
# Without its last actions, a model of a plant with a dead time would find that actions do nothing.
PLANNING_LAGS = 8
OFFLINE_EVALUATIONS = 10
PACED_STALENESS = 4  # rollouts that the actor can go on for, should the learner stall


def is_set(value: Any) -> bool:
    """Return whether a setting was given. Data may be an array, which has no truth value."""
    if isinstance(value, list | dict):
        return len(value) > 0
    return value is not None


def unused_settings(algorithm: str) -> set[str]:
    """Return the settings that other control algorithms use, and this one does not."""
    if algorithm not in DEFAULTS:
        return set()
    used_by_any = set[str]().union(*DEFAULTS.values())
    return used_by_any - DEFAULTS[algorithm].keys()


def _may_choose_its_length(given: Mapping[str, Any]) -> bool:
    has_length = given["steps"] or given["env_steps"]
    # A falling learning rate has to know when the run ends.
    has_schedule = given["lr_schedule"] not in (None, "constant")
    # An Atari episode may take minutes, which is too long to validate on many.
    if has_length or has_schedule or given["atari"]:
        return False
    return given["algorithm"] in SELF_STOPPING


def stops_by_itself(given: Mapping[str, Any]) -> bool:
    """Return whether validation episodes decide how long the run lasts."""
    validates = given["eval_episodes"] and given["validation_episodes"]
    return bool(validates) and _may_choose_its_length(given)


def implied_by(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that the kind of run implies for the settings that every run has."""
    if given["algorithm"] not in OFFLINE:
        if given["control_rate"]:
            return {"staleness": PACED_STALENESS, "eval_episodes": 0}
        if not given["eval_episodes"]:
            return {}
        if given["cost_limit"] is not None:
            return FOR_COST_LIMITS
        if _may_choose_its_length(given):
            return FOR_SELF_STOPPING
        return {}
    if given["algorithm"] == "world_model":
        # Evaluations would choose the best policy, and the next stage wants the best model.
        return {"steps": WORLD_MODEL_STEPS, "eval_every": 0, "eval_episodes": 0}
    steps = given["steps"] or OFFLINE_STEPS
    if given["control_rate"]:
        return {"steps": steps, "eval_episodes": 0}
    if given["env"] and given["eval_episodes"]:
        return {"steps": steps, "eval_every": math.ceil(steps / OFFLINE_EVALUATIONS)}
    return {"steps": steps, "eval_every": 0}


def defaults_for(given: Mapping[str, Any], teams: Mapping[str, Team]) -> dict[str, Any]:
    """Return a run's defaults, or raise `UserError` if its algorithm does not fit the actions."""
    algorithm = given["algorithm"]
    for team in teams.values():
        refuse_unless_fitting(algorithm, team.actions)
        if given["smoothness"] and team.actions.kind == "choice":
            raise UserError(
                f"smoothness is for Box actions, and these are {team.actions.text}. Remove it."
            )
    adjustments = _adjustments(given, teams)
    defaults = {
        key: adjustments.get(key, value)
        for key, value in DEFAULTS[algorithm].items()
        if value is not None
    }
    if stops_by_itself(given):
        del defaults["env_steps"]
    if any(team.has_unscaled_images for team in teams.values()):
        defaults["normalise_images"] = given["normalise_observations"] is not False
    return defaults


def _adjustments(given: Mapping[str, Any], teams: Mapping[str, Team]) -> dict[str, Any]:
    """Return the defaults that follow from the kind of run. Later ones win."""
    algorithm = given["algorithm"]
    is_continuous = any(team.actions.kind != "choice" for team in teams.values())
    has_only_boxes = all(team.actions.kind != "choice" for team in teams.values())
    is_warm_start = any(is_set(given[key]) for key in ("data", "model", "guide"))
    adjustments: dict[str, Any] = {}
    if algorithm in ("ppo", "mappo") and is_continuous:
        adjustments |= FOR_CONTINUOUS_PPO
    if algorithm == "iql" and not is_continuous:
        adjustments |= FOR_IQL_WITH_CHOICES
    if given["cost_limit"] is not None and has_only_boxes and not given["recurrent"]:
        adjustments |= FOR_LIMITED_MACHINES
    if algorithm in ("sac", "td3") and is_warm_start:
        adjustments |= FOR_WARM_STARTS
    if algorithm == "mpc" and is_warm_start:
        adjustments["learning_starts"] = 0
    if given["control_rate"]:
        adjustments["num_envs"] = 1
    if given["model"]:
        adjustments["exploration_steps"] = 1
    if any(team.has_images for team in teams.values()):
        adjustments |= FOR_IMAGES
        if algorithm == "ppo":
            adjustments |= FOR_PPO_ON_IMAGES
    return adjustments
