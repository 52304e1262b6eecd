"""All that can be known about a control run by playing its environment at random."""

from statistics import fmean
from typing import Any

from treadle.control.envs.trying import try_out
from treadle.launch.conflicts import scale_warnings
from treadle.launch.control.inputs import checked_environments
from treadle.launch.control.job import ControlJob
from treadle.launch.recipe import ControlRecipe
from treadle.runtime.machine import find_device

STEPS, SECONDS, REPEATED_STEPS = 2000, 5.0, 200


def check_control(recipe: ControlRecipe) -> dict[str, Any]:
    environments, warnings = checked_environments(recipe), list[str]()
    job, world = ControlJob(environments, {}, warnings.append), environments.world
    warnings += scale_warnings(recipe, job.groups_per_step)
    trial, again = try_out(world, STEPS, SECONDS), try_out(world, REPEATED_STEPS, SECONDS)
    if any(first != second for first, second in zip(trial.digests, again.digests, strict=False)):
        warnings.append(
            "The same seed and actions gave other observations the second time, so runs will not repeat and "
            "--deterministic cannot work. Call super().reset(seed=seed), and draw all chance from self.np_random."
        )
    steps, returns = len(trial.digests) - 1, [episode.reward for episode in trial.episodes]
    if not returns:
        warnings.append(f"No episode ended in {steps:,} steps. If there is no time limit, set max_episode_steps.")
    elif len(returns) > 1 and len(set(returns)) == 1:
        warnings.append(
            f"Every random episode returned {returns[0]:g}, so learning may not find a start. "
            "Give some reward for progress."
        )
    policies = {
        name: {
            "agents": list(team.agents),
            "observations": {key: part.text for key, part in team.observations.items()},
            "privileged": {key: part.text for key, part in team.privileged.items()},
            "actions": team.actions.text,
            "masked": team.masked,
        }
        for name, team in world.teams.items()
    }
    return {
        "plan": job.describe(str(find_device(job.recipe.device))),
        "steps": job.total_steps,
        "policies": policies,
        "random": {
            "env_steps": steps,
            "step_seconds": trial.seconds,
            "episodes": len(returns),
            "reward": fmean(returns) if returns else None,
            "episode_length": fmean(episode.length for episode in trial.episodes) if returns else None,
        },
        "warnings": warnings,
    }
