"""What `treadle check` finds out about a control run, from its data and from random play."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch

from treadle.config.recipe import ControlRecipe
from treadle.control.defaults import is_set
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.trial import run_random_trial
from treadle.control.logs.columns import NEXT
from treadle.control.logs.log import Log
from treadle.control.spaces import Team
from treadle.domains.control.domain import ControlDomain
from treadle.domains.control.inputs import ControlInputs, checked_inputs, checked_stages
from treadle.domains.domain_type import Report
from treadle.domains.run_settings import setting_warnings
from treadle.errors import UserError
from treadle.runtime.system.machine import find_device

# Random play ends after this many steps, or after this long.
RANDOM_STEPS = 2000
RANDOM_SECONDS = 5.0
# So many of its steps are played again, to see whether they repeat.
REPEATED_STEPS = 200


def check_control(stages: Mapping[str, ControlRecipe]) -> dict[str, Report]:
    """Return a report on each stage."""
    return {name: _report(inputs) for name, inputs in checked_stages(stages).items()}


def _report(inputs: ControlInputs) -> Report:
    warnings: list[str] = []
    domain = ControlDomain(inputs, {}, warnings.append)
    warnings += setting_warnings(inputs.recipe, domain.plan.groups_per_step, sticky=True)
    report = {
        "plan": domain.describe(str(find_device(domain.recipe.device))),
        "steps": domain.plan.total_steps,
        "policies": {name: _describe_policy(team) for name, team in inputs.teams.items()},
    }
    log = inputs.log
    if log:
        report["data"] = {
            "transitions": len(log),
            "episodes": len(log.returns),
            "reward": log.mean_return,
            "columns": log.columns,
            "headings": log.headings,
            "ranges": _ranges_of(log),
            "stretches": len(log.stretches),
            "usual_step": log.usual_step,
            "left_out": dict(log.left_out.most_common()),
            "notes": list(_notes_on(log)),
        }
    if inputs.env_factory and inputs.trial:
        head_starts = ("data", "model", "guide", "teacher")
        has_head_start = any(is_set(getattr(inputs.recipe, key)) for key in head_starts)
        report["random"] = _play_at_random(
            inputs.env_factory, inputs.teams, warnings, has_head_start
        )
    report["warnings"] = warnings
    return report


def _ranges_of(log: Log) -> dict[str, list[float]]:
    """Return the lowest and the highest value in use of each column, as the table spells it."""
    if not log.columns:
        return {}
    plain = log.without_lags
    fragment = plain.fragment
    values_by_role = {
        key: np.concatenate([fragment.observations[key][:-1, 0], fragment.finals[key]])
        for key in plain.team.parts
    }
    values_by_role["action"] = plain.team.actions.for_env(fragment.actions[:, 0])
    values_by_role["reward"] = fragment.rewards

    ranges = {}
    for role, values in values_by_role.items():
        # A function's rewards have no column.
        names = log.spelled_columns.get(role, [role])
        columns = list(values.reshape(len(values), -1).T)
        if len(names) != len(columns):
            # Cells hold lists, so their numbers are taken together.
            names = [", ".join(names)]
            columns = [values]
        for name, column in zip(names, columns, strict=True):
            ranges[name] = [float(column.min()), float(column.max())]
    return ranges


def _notes_on(log: Log) -> Iterator[str]:
    """Yield lines that say what became of the data's rows, and how long its steps are."""
    if log.left_out:
        rows = len(log) + log.left_out.total()
        yield f"Unbroken stretches: {len(log.stretches):,}"
        yield f"Rows left out: {log.left_out.total():,} of {rows:,}"
    for reason, number in log.left_out.most_common():
        yield f"  {number:,} where {reason}"
    if log.usual_step:
        yield f"The usual step: {log.usual_step:.6g} s"
    if (log.durations != 1).any():
        yield (
            f"Steps last from {log.durations.min():.3g} to {log.durations.max():.3g} usual steps, "
            "and are discounted by that."
        )


def _describe_policy(team: Team) -> dict[str, Any]:
    return {
        "agents": list(team.agents),
        "observations": {key: part.text for key, part in team.observations.items()},
        "privileged": {key: part.text for key, part in team.privileged.items()},
        "actions": team.actions.text,
        "masked": team.masked,
    }


def _play_at_random(
    env_factory: EnvFactory, teams: Mapping[str, Team], warnings: list[str], has_head_start: bool
) -> dict[str, Any]:
    """Return what random actions achieve, and add to `warnings` what they show to be wrong."""
    trial = run_random_trial(env_factory, teams, RANDOM_STEPS, RANDOM_SECONDS)
    repeat = run_random_trial(env_factory, teams, REPEATED_STEPS, RANDOM_SECONDS)
    digests = zip(trial.digests, repeat.digests, strict=False)
    if any(first != second for first, second in digests):
        warnings.append(
            "The same seed and actions gave other observations the second time, so runs will not "
            "repeat and --deterministic cannot work. Call super().reset(seed=seed), and draw all "
            "chance from self.np_random."
        )

    # The first digest is that of the reset.
    steps = len(trial.digests) - 1
    returns = [episode.reward for episode in trial.episodes]
    result = {"env_steps": steps, "step_seconds": trial.seconds, "episodes": len(returns)}
    if not returns:
        warnings.append(
            f"No episode ended in {steps:,} steps. "
            "If there is no time limit, set max_episode_steps."
        )
        return {**result, "reward": None, "episode_length": None}

    if len(returns) > 1 and len(set(returns)) == 1 and not has_head_start:
        warnings.append(
            f"Every random episode returned {returns[0]:g}, so learning may not find a start. "
            "Give some reward for progress, a head start, or curiosity."
        )
    mean_length = fmean(episode.length for episode in trial.episodes)
    return {**result, "reward": fmean(returns), "episode_length": mean_length}


def read_transitions(recipe: ControlRecipe) -> list[dict[str, Any]]:
    """Return the data as it is learned from, with actions in the environment's units."""
    log = checked_inputs(recipe, {}).log
    if not log:
        raise UserError("--rows shows the data's rows, and this run has no data. Leave it out.")

    # A log is one fragment, whose tensors are [transitions, 1, ...].
    fragment = log.fragment.map(torch.as_tensor)
    columns = {key: values[:-1, 0] for key, values in fragment.observations.items()}
    columns["action"] = log.team.actions.for_env(log.fragment.actions[:, 0])
    columns["reward"] = fragment.rewards[:, 0]
    columns["terminated"] = fragment.terminated[:, 0]
    columns["truncated"] = (~fragment.goes_on & ~fragment.terminated)[:, 0]
    for key, values in fragment.next_observations().items():
        columns[NEXT + key] = values[:, 0]

    lists = [column.tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
