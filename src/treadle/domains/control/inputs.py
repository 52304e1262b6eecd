"""Makes and tries a run's environments, reads its logs, and fills in the defaults that follow."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.config.files import read_recipe
from treadle.config.recipe import ControlRecipe
from treadle.control.clip import check_format
from treadle.control.defaults import DEFAULTS, defaults_for, is_set
from treadle.control.description import Description, refuse_misfit
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.subprocesses import even_shares
from treadle.control.envs.trying import Trial, survey, try_out
from treadle.control.logs.log import Log
from treadle.control.logs.reading import read_log
from treadle.control.settings import (
    OFFLINE,
    EnvSettings,
    LogSettings,
    NetworkSettings,
    TrialSettings,
)
from treadle.control.spaces import SOLO, Team
from treadle.domains.control import starts
from treadle.domains.control.finding import SavedPolicy
from treadle.errors import UserError
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import user_path

TRIAL_STEPS, TRIAL_SECONDS = 10, 1.0
DETERMINISTIC_COHORTS = 4


@dataclass(frozen=True)
class Inputs:
    recipe: ControlRecipe  # with nothing left open that applies
    teams: Mapping[str, Team]
    log: Log | None
    model: SavedPolicy | None
    eval_world: EnvFactory | None
    world: EnvFactory | None = None  # to collect in
    trial: Trial | None = None
    cohort_sizes: tuple[int, ...] = (0,)

    @property
    def env_steps_per_step(self) -> int:
        return sum(self.cohort_sizes) * (self.recipe.rollout_steps or 0)

    def total_steps(self, steps_done: int = 0, env_steps_done: int = 0) -> int:
        remaining = max(0, (self.recipe.env_steps or 0) - env_steps_done)
        return self.recipe.steps or steps_done - (-remaining // self.env_steps_per_step)


def checked_stages(stages: Mapping[str, ControlRecipe]) -> Iterator[tuple[str, Inputs]]:
    """Before any has run, so each stage's model is only planned."""
    planned: dict[str, starts.Start] = {}
    for name, recipe in stages.items():
        recipe = (
            recipe.model_copy(update=recipe.following(next(reversed(planned))))
            if planned
            else recipe
        )
        try:
            yield name, (inputs := checked_control(recipe, planned))
        except UserError as error:
            raise UserError(f"The stage {name}: {error}" if name else str(error)) from None
        description = Description(inputs.teams, inputs.recipe.part(NetworkSettings))
        planned[f"the stage {name}"] = starts.Start(description, inputs.recipe.columns)


def checked_control(
    recipe: ControlRecipe, planned: starts.Planned, *, has_weights: bool = False
) -> Inputs:
    """A run that `has_weights` of its own can do without its `model`."""
    if recipe.video:
        check_format(".gif")
    start = (
        starts.find_start(recipe.model, "model", planned, may_be_gone=has_weights)
        if recipe.model
        else None
    )
    recipe = _filled(recipe, {"central_critic": DEFAULTS[recipe.algorithm].get("central_critic")})
    world = survey(recipe.part(EnvSettings)) if recipe.env else None
    teams, log = world.teams if world else start.description.teams if start else {}, None
    if any(team.agents for team in teams.values()):
        for key in filter(lambda key: is_set(getattr(recipe, key)), ("data", "guide", "teacher")):
            raise UserError(
                f"{key} is for environments with one agent, and this is one of PettingZoo's. Remove it."
            )
    if recipe.data is not None:
        log = read_log(
            recipe.part(LogSettings),
            teams.get(SOLO),
            recipe.privileged,
            imitates=recipe.algorithm == "bc",
        )
        teams, recipe = {SOLO: log.team}, _as_read(recipe, log)
    defaults = defaults_for(dict(recipe), teams)
    if start:
        starts.refuse_another_order(start, recipe.columns)
        defaults |= starts.inherited_settings(recipe, start, teams)
    if has_weights:
        defaults |= _normalisers_so_far(recipe, defaults)
    if recipe.steps:
        defaults["env_steps"] = None
    if world and world.fixed_size:
        defaults["num_envs"] = None
    recipe = _filled(recipe, defaults)
    starts.check_advisers(recipe, teams, planned)
    eval_world = _eval_world(recipe, world) if world and recipe.eval_episodes else None
    inputs = Inputs(recipe, teams, log, start.saved if start else None, eval_world)
    if recipe.algorithm in OFFLINE:
        return inputs
    assert world
    if recipe.env_processes and recipe.env_processes > 1 and not world.can_split:
        raise UserError(
            "A vector environment cannot be split over processes. Set env_processes to 1, or use workers."
        )
    trial = (
        None if recipe.control_rate else try_out(world, TRIAL_STEPS, TRIAL_SECONDS)
    )  # not at random on a machine
    cohort_sizes = tuple(_cohort_sizes(recipe, world))
    if recipe.replay_size and not recipe.joins:
        _refuse_a_huge_replay(recipe.ranks * recipe.replay_size, teams)
    return replace(inputs, world=world, trial=trial, cohort_sizes=cohort_sizes)


def normalisers_of(recipe: ControlRecipe) -> list[str]:
    """Name the settings that decide which running statistics a run's checkpoints hold."""
    has_replay = "replay_size" in DEFAULTS[recipe.algorithm]
    return ["normalise_observations", "normalise_images", *["normalise_rewards"] * has_replay]


def _normalisers_so_far(recipe: ControlRecipe, defaults: Mapping[str, Any]) -> dict[str, bool]:
    """A run that goes on keeps those that it began with, whatever their defaults are now."""
    assert recipe.out
    stored = read_recipe(RunFolder(user_path(recipe.out)).recipe)
    return {key: stored.get(key, False) for key in normalisers_of(recipe) if key in defaults}


def _refuse_a_huge_replay(transitions: int, teams: Mapping[str, Team]) -> None:
    """The only check that needs torch, so it comes last."""
    from treadle.control.learners.replay import bytes_of_a_transition
    from treadle.runtime.machine import main_memory

    if (needed := transitions * sum(map(bytes_of_a_transition, teams.values()))) > (
        total := main_memory()[1]
    ):
        raise UserError(
            f"The replay buffer can grow to {needed / 1e9:.1f} GB, and this machine has {total / 1e9:.1f} GB. "
            "Lower replay_size."
        )


def _as_read(recipe: ControlRecipe, log: Log) -> ControlRecipe:
    """With what a table decided, so that the policy's inputs and actions mean the same when the run goes on."""
    if not log.columns:
        return recipe
    columns, space = (
        {role: log.columns[role] for role in (*log.team.parts, "action")},
        log.team.actions,
    )
    pairs = [] if recipe.env or space.kind == "choice" else zip(space.low, space.high, strict=True)
    action_range = recipe.action_range or [bound for pair in pairs for bound in pair]
    return recipe.model_copy(
        update={"columns": recipe.columns | columns, "action_range": action_range}
    )


def _filled(recipe: ControlRecipe, defaults: Mapping[str, Any]) -> ControlRecipe:
    return recipe.model_copy(
        update={key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    )


def _cohort_sizes(recipe: ControlRecipe, world: EnvFactory) -> list[int]:
    """A deterministic run's must not follow the number of workers."""
    if size := world.fixed_size:
        by_workers = 1 if recipe.deterministic else max(1, recipe.worker_range[1])
        cohorts = recipe.cohorts or (recipe.num_envs or 0) // size or by_workers
        if recipe.num_envs not in (None, cohorts * size):
            raise UserError(
                f"num_envs cannot be {recipe.num_envs}: each cohort is one vector environment of {size}. Remove it, or "
                "let the function take a num_envs argument."
            )
        return [size] * cohorts
    cohorts = recipe.cohorts or (
        DETERMINISTIC_COHORTS if recipe.deterministic else max(1, recipe.worker_range[1])
    )
    return even_shares(recipe.num_envs or 1, cohorts)


def _eval_world(recipe: ControlRecipe, world: EnvFactory) -> EnvFactory:
    if not (recipe.eval_env or recipe.eval_env_args):
        return world
    return fitting_world(recipe.part(TrialSettings).environment(world.settings), world.teams)


def fitting_world(settings: EnvSettings, teams: Mapping[str, Team]) -> EnvFactory:
    """One in which these teams' actors can act. They need none of the privileged parts."""
    unprivileged = settings.model_copy(update={"privileged": [], "central_critic": False})
    world = survey(unprivileged)
    refuse_misfit(teams, world.teams, "The policy", "in the evaluation's environment")
    own = {
        name: replace(team, observations=teams[name].observations)
        for name, team in world.teams.items()
    }
    return replace(world, teams=own)
