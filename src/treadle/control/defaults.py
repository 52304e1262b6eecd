"""Each algorithm's defaults. A setting that an algorithm has no entry for does not apply to it."""

from collections.abc import Mapping
from typing import Any

from treadle.control.settings import OFFLINE
from treadle.control.spaces import Team
from treadle.errors import UserError


def _without(defaults: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in keys}


_COLLECTING = dict.fromkeys(("cohorts", "control_rate"))
_LOGGED = dict.fromkeys(("data", "columns", "action_range"))
_ON_POLICY = _COLLECTING | {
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
}
_PPO = _ON_POLICY | {
    "rollout_steps": 128,
    "minibatch_size": 512,
    "update_epochs": 4,
    "clip_range": 0.2,
}
_REPLAY = (
    _COLLECTING
    | _LOGGED
    | {
        "guide": None,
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
)
_ACTOR_CRITIC = _REPLAY | {"central_critic": False, "normalise_critics": False}
_OFFLINE = _LOGGED | {
    "control_rate": None,
    "updates_per_step": 50,
    "hidden": [128, 128],
    "normalise_observations": True,
    "lr": 1e-3,
    "lr_schedule": "cosine",
    "max_grad_norm": 1000.0,
    "minibatch_size": 256,
}
_VALUING = _OFFLINE | {"normalise_critics": True, "gamma": 0.99}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "mappo": _PPO | {"central_critic": True, "gamma": 0.9, "gae_lambda": 0.8, "update_epochs": 10},
    "impala": _ON_POLICY | {"rollout_steps": 32, "gae_lambda": 1.0, "entropy_coef": 0.003},
    "distill": _without(_PPO, "clip_range", "curiosity")
    | {"teacher": None, "env_steps": 100_000, "rollout_steps": 32, "minibatch_size": 128},
    "sac": _ACTOR_CRITIC | {"initial_temperature": 0.2},
    "td3": _ACTOR_CRITIC | {"exploration": 0.1},
    "dqn": _REPLAY
    | {
        "env_steps": 100_000,
        "num_envs": 4,
        "rollout_steps": 64,
        "hidden": [128, 128],
        "minibatch_size": 128,
    }
    | {"lr": 5e-4, "max_grad_norm": 10.0, "update_ratio": 0.25, "n_step": 5, "tau": 0.01}
    | {"exploration": 0.05, "exploration_steps": 20_000},
    "mrq": _without(_REPLAY, "tau", "control_rate")
    | {
        "hidden": [128, 128],
        "minibatch_size": 128,
        "lr": 3e-4,
        "max_grad_norm": 20.0,
        "n_step": 3,
        "exploration": 0.2,
    },
    "bc": _OFFLINE,
    "rebrac": _VALUING | {"tau": 0.05, "imitation_coef": 0.007, "critic_imitation_coef": 0.001},
    "iql": _VALUING | {"tau": 0.01, "expectile": 0.7, "advantage_coef": 2.0},
}
FOR_CONTINUOUS_PPO: dict[str, Any] = {"update_epochs": 10, "minibatch_size": 128, "lr": 5e-4}
FOR_IMAGES: dict[str, Any] = {
    "lr": 3e-4,
    "entropy_coef": 0.01,
    "replay_size": 50_000,
}  # those that apply
FOR_HEAD_STARTS: dict[str, Any] = {  # of sac and td3, with data, a model or a guide
    "normalise_critics": True,
    "update_ratio": 4.0,
    "learning_starts": 250,
    "initial_temperature": 0.01,
    "env_steps": 10_000,
}
OFFLINE_STEPS, OFFLINE_EVALUATIONS = 400, 10
PACED_STALENESS = 4  # rollouts that the actor has in hand, should the learner stall

_BOX = "Box actions with finite bounds"
_BY_ALGORITHM = {key for defaults in DEFAULTS.values() for key in defaults}


def idle_settings(algorithm: str) -> set[str]:
    return _BY_ALGORITHM - DEFAULTS[algorithm].keys() if algorithm in DEFAULTS else set()


def refuse_idle_settings(algorithm: str, given: Mapping[str, Any]) -> None:
    for key in sorted(idle_settings(algorithm)):
        if is_set(given[key]):
            fitting = ", ".join(name for name, defaults in DEFAULTS.items() if key in defaults)
            raise UserError(
                f"{key} does not apply to {algorithm}. Remove it, or choose from {fitting}."
            )
    if algorithm in ("dqn", "mrq") and given["privileged"]:
        raise UserError(
            f"privileged does not apply to {algorithm}, whose actor sees all. Remove it, or use ppo."
        )


def is_set(value: Any) -> bool:
    """Data may be an array or a data frame, which have no truth."""
    return value is not None and not (isinstance(value, list | dict) and not value)


def implied_by(given: Mapping[str, Any]) -> dict[str, Any]:
    """Other defaults for the settings of every run."""
    if given["algorithm"] not in OFFLINE:
        return {"staleness": PACED_STALENESS, "eval_episodes": 0} if given["control_rate"] else {}
    steps = given["steps"] or OFFLINE_STEPS
    if given["control_rate"]:
        return {"steps": steps, "eval_episodes": 0}
    evaluates = given["env"] and given["eval_episodes"]
    return {"steps": steps, "eval_every": -(-steps // OFFLINE_EVALUATIONS) if evaluates else 0}


def defaults_for(given: Mapping[str, Any], teams: Mapping[str, Team]) -> dict[str, Any]:
    algorithm, changes = given["algorithm"], dict[str, Any]()
    for team in teams.values():
        _refuse_unless_fitting(algorithm, team)
    if algorithm in ("ppo", "mappo") and any(
        team.actions.kind != "choice" for team in teams.values()
    ):
        changes |= FOR_CONTINUOUS_PPO
    if algorithm in ("sac", "td3") and any(
        is_set(given[key]) for key in ("data", "model", "guide")
    ):
        changes |= FOR_HEAD_STARTS
    if given["control_rate"]:
        changes["num_envs"] = 1
    if given["model"]:
        changes["exploration_steps"] = 1
    if any(team.has_images for team in teams.values()):
        changes |= FOR_IMAGES
    defaults = {
        key: changes.get(key, value)
        for key, value in DEFAULTS[algorithm].items()
        if value is not None
    }
    if any(team.has_unscaled_images for team in teams.values()):
        defaults["normalise_images"] = given["normalise_observations"] is not False
    return defaults


def _refuse_unless_fitting(algorithm: str, team: Team) -> None:
    actions, online, offline = team.actions, ["ppo", "impala"], []
    if actions.kind == "choice":
        online, offline = online + ([] if actions.shape else ["dqn", "mrq"]), ["bc"]
    elif all(actions.bounded):
        online, offline = [*online, "sac", "td3", "mrq"], list(OFFLINE)
    if algorithm not in (*online, *offline, "mappo", "distill"):
        needs = {
            "dqn": "Discrete actions",
            "mrq": f"Discrete actions or {_BOX}",
            "bc": f"choices or {_BOX}",
        }
        others = (offline if algorithm in OFFLINE else online) or online
        raise UserError(
            f"{algorithm} needs {needs.get(algorithm, _BOX)}, and these are {actions.text}. "
            f"Choose from {', '.join(others)}."
        )
