"""Each algorithm's defaults. A setting that an algorithm has none for does not apply to it."""

from collections.abc import Mapping
from typing import Any

from treadle.control.spaces import Team
from treadle.errors import UserError

_ON_POLICY = {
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
}
_PPO = _ON_POLICY | {"rollout_steps": 128, "minibatch_size": 512, "update_epochs": 4, "clip_range": 0.2}
_REPLAY = {
    "env_steps": 20_000,
    "num_envs": 1,
    "rollout_steps": 50,
    "hidden": [256, 256],
    "normalise_observations": False,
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
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "mappo": _PPO | {"central_critic": True, "gamma": 0.9, "gae_lambda": 0.8, "update_epochs": 10},
    "impala": _ON_POLICY | {"rollout_steps": 32, "gae_lambda": 1.0, "entropy_coef": 0.003},
    "sac": _REPLAY | {"central_critic": False},
    "td3": _REPLAY | {"central_critic": False, "exploration": 0.1},
    "dqn": _REPLAY
    | {"env_steps": 100_000, "num_envs": 4, "rollout_steps": 64, "hidden": [128, 128], "minibatch_size": 128}
    | {"lr": 5e-4, "max_grad_norm": 10.0, "update_ratio": 0.25, "n_step": 5, "tau": 0.01}
    | {"exploration": 0.05, "exploration_steps": 20_000},
}
FOR_CONTINUOUS_PPO: dict[str, Any] = {"update_epochs": 10, "minibatch_size": 128, "lr": 5e-4}
FOR_IMAGES: dict[str, Any] = {"lr": 3e-4, "entropy_coef": 0.01, "replay_size": 50_000}  # those that apply

_BY_ALGORITHM = {key for defaults in DEFAULTS.values() for key in defaults}


def refuse_idle_settings(algorithm: str, given: Mapping[str, Any]) -> None:
    for key in sorted(_BY_ALGORITHM - DEFAULTS[algorithm].keys()):
        if given[key] is not None:
            fitting = ", ".join(name for name, defaults in DEFAULTS.items() if key in defaults)
            raise UserError(f"{key} does not apply to {algorithm}. Remove it, or choose from {fitting}.")
    if algorithm == "dqn" and given["privileged"]:
        raise UserError("privileged does not apply to dqn, which has no critic. Remove it, or use ppo.")


def defaults_for(algorithm: str, teams: Mapping[str, Team]) -> dict[str, Any]:
    for team in teams.values():
        _refuse_unless_fitting(algorithm, team)
    defaults = DEFAULTS[algorithm]
    is_continuous = any(team.actions.kind != "choice" for team in teams.values())
    changes = FOR_CONTINUOUS_PPO if is_continuous and algorithm in ("ppo", "mappo") else {}
    changes = changes | (FOR_IMAGES if any(team.has_images for team in teams.values()) else {})
    return {key: changes.get(key, value) for key, value in defaults.items()}


def _refuse_unless_fitting(algorithm: str, team: Team) -> None:
    actions = team.actions
    fitting = ["ppo", "impala"]
    if actions.kind == "choice" and not actions.shape:
        fitting += ["dqn"]
    elif actions.kind != "choice" and all(actions.bounded):
        fitting += ["sac", "td3"]
    if algorithm not in (*fitting, "mappo"):
        needs = "Discrete actions" if algorithm == "dqn" else "Box actions with finite bounds"
        raise UserError(
            f"{algorithm} needs {needs}, and this environment's are {actions.text}. Choose from {', '.join(fitting)}."
        )
