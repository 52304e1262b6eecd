"""All that can be known about a control run by reading its data, and playing its environment at random."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from treadle.config.recipe import ControlRecipe
from treadle.control.defaults import is_set
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.trying import try_out
from treadle.control.logs.columns import NEXT
from treadle.domains.control.domain import ControlDomain
from treadle.domains.control.inputs import Inputs, checked_control, checked_stages
from treadle.errors import UserError
from treadle.launch.conflicts import check_run_settings, scale_warnings
from treadle.runtime.machine import find_device

STEPS, SECONDS, REPEATED_STEPS = 2000, 5.0, 200


def check_control(stages: Mapping[str, ControlRecipe]) -> dict[str, dict[str, Any]]:
    return {name: _report(inputs) for name, inputs in checked_stages(stages)}


def _report(inputs: Inputs) -> dict[str, Any]:
    warnings, log = list[str](), inputs.log
    domain = ControlDomain(inputs, {}, warnings.append)
    warnings += scale_warnings(inputs.recipe, domain.plan.groups_per_step)
    policies = {
        name: {
            "agents": list(team.agents),
            "observations": {key: part.text for key, part in team.observations.items()},
            "privileged": {key: part.text for key, part in team.privileged.items()},
            "actions": team.actions.text,
            "masked": team.masked,
        }
        for name, team in inputs.teams.items()
    }
    report = {
        "plan": domain.describe(str(find_device(domain.recipe.device))),
        "steps": domain.plan.total_steps,
        "policies": policies,
    }
    if log:
        episodes = {"episodes": len(log.returns), "reward": log.mean_return}
        report["data"] = {"transitions": len(log), **episodes, "columns": log.columns}
    if inputs.world and inputs.trial:
        has_help = any(
            is_set(getattr(inputs.recipe, key)) for key in ("data", "model", "guide", "teacher")
        )
        report["random"] = _at_random(inputs.world, warnings, has_help=has_help)
    return report | {"warnings": warnings}


def _at_random(world: EnvFactory, warnings: list[str], *, has_help: bool) -> dict[str, Any]:
    trial, again = try_out(world, STEPS, SECONDS), try_out(world, REPEATED_STEPS, SECONDS)
    if any(first != second for first, second in zip(trial.digests, again.digests, strict=False)):
        warnings.append(
            "The same seed and actions gave other observations the second time, so runs will not repeat and "
            "--deterministic cannot work. Call super().reset(seed=seed), and draw all chance from self.np_random."
        )
    steps, returns = len(trial.digests) - 1, [episode.reward for episode in trial.episodes]
    if not returns:
        warnings.append(
            f"No episode ended in {steps:,} steps. If there is no time limit, set max_episode_steps."
        )
    elif len(returns) > 1 and len(set(returns)) == 1 and not has_help:
        warnings.append(
            f"Every random episode returned {returns[0]:g}, so learning may not find a start. "
            "Give some reward for progress, a head start, or curiosity."
        )
    return {
        "env_steps": steps,
        "step_seconds": trial.seconds,
        "episodes": len(returns),
        "reward": fmean(returns) if returns else None,
        "episode_length": fmean(episode.length for episode in trial.episodes) if returns else None,
    }


def read_transitions(recipe: ControlRecipe) -> list[dict[str, Any]]:
    """The data as it is learned from, with actions in the environment's units."""
    check_run_settings(recipe)
    if not (log := checked_control(recipe, {}).log):
        raise UserError("--rows shows the data's rows, and this run has no data. Leave it out.")
    own = log.fragment.map(torch.as_tensor)
    columns = {key: values[:-1, 0] for key, values in own.observations.items()}
    columns |= {
        "action": log.team.actions.for_env(log.fragment.actions[:, 0]),
        "reward": own.rewards[:, 0],
    }
    columns |= {
        "terminated": own.terminated[:, 0],
        "truncated": (~own.goes_on & ~own.terminated)[:, 0],
    }
    columns |= {NEXT + key: values[:, 0] for key, values in own.reached().items()}
    return [
        dict(zip(columns, row, strict=True))
        for row in zip(*(x.tolist() for x in columns.values()), strict=True)
    ]
