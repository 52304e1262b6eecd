"""Makes and tries a run's environments, reads its logs, and fills in the defaults that follow. It needs no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.control.clip import check_format
from treadle.control.defaults import DEFAULTS, defaults_for, is_set
from treadle.control.description import Description, refuse_misfit
from treadle.control.envs.subprocesses import even_shares
from treadle.control.envs.trying import Trial, survey, try_out
from treadle.control.envs.world import World
from treadle.control.logs.log import Log
from treadle.control.logs.reading import read_log
from treadle.control.settings import OFFLINE, EnvSettings, LogSettings, NetworkSettings, TrialSettings
from treadle.control.spaces import SOLO, Team
from treadle.errors import UserError
from treadle.launch.control.starts import Planned, check_advisers, described, inherited_settings, refuse_another_order
from treadle.launch.recipe import ControlRecipe

TRIAL_STEPS, TRIAL_SECONDS = 10, 1.0
DETERMINISTIC_COHORTS = 4


@dataclass(frozen=True)
class Inputs:
    recipe: ControlRecipe  # with nothing left open that applies
    teams: Mapping[str, Team]
    log: Log | None
    trial_world: World | None
    world: World | None = None  # to collect in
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
    planned: dict[str, Description] = {}
    for name, recipe in stages.items():
        recipe = recipe.model_copy(update=recipe.following(next(reversed(planned)))) if planned else recipe
        try:
            yield name, (inputs := checked_control(recipe, planned))
        except UserError as error:
            raise UserError(f"The stage {name}: {error}" if name else str(error)) from None
        planned[f"the stage {name}"] = Description(inputs.teams, inputs.recipe.part(NetworkSettings))


def checked_control(recipe: ControlRecipe, planned: Planned, *, has_weights: bool = False) -> Inputs:
    """A run that `has_weights` of its own can do without its `model`."""
    if recipe.video:
        check_format(".gif")
    start = described(recipe.model, "model", planned, may_be_gone=has_weights) if recipe.model else None
    recipe = _filled(recipe, {"central_critic": DEFAULTS[recipe.algorithm].get("central_critic")})
    world = survey(recipe.part(EnvSettings)) if recipe.env else None
    teams, log = world.teams if world else start.teams if start else {}, None
    if any(team.agents for team in teams.values()):
        for key in filter(lambda key: is_set(getattr(recipe, key)), ("data", "guide", "teacher")):
            raise UserError(f"{key} is for environments with one agent, and this is one of PettingZoo's. Remove it.")
    if recipe.data is not None:
        log = read_log(recipe.part(LogSettings), teams.get(SOLO), recipe.privileged, imitates=recipe.algorithm == "bc")
        teams, recipe = {SOLO: log.team}, _as_read(recipe, log)
    defaults = defaults_for(dict(recipe), teams) | (inherited_settings(recipe, start, teams) if start else {})
    defaults |= ({"env_steps": None} if recipe.steps else {}) | (
        {"num_envs": None} if world and world.fixed_size else {}
    )
    recipe = _filled(recipe, defaults)
    check_advisers(recipe, teams, planned)
    inputs = Inputs(recipe, teams, log, _trial_world(recipe, world) if world and recipe.eval_episodes else None)
    if recipe.algorithm in OFFLINE:
        return inputs
    assert world
    if recipe.env_processes and recipe.env_processes > 1 and not world.can_split:
        raise UserError("A vector environment cannot be split over processes. Set env_processes to 1, or use workers.")
    trial = None if recipe.control_rate else try_out(world, TRIAL_STEPS, TRIAL_SECONDS)  # not at random on a machine
    return replace(inputs, world=world, trial=trial, cohort_sizes=tuple(_cohort_sizes(recipe, world)))


def _as_read(recipe: ControlRecipe, log: Log) -> ControlRecipe:
    """With what a table decided, so that the policy's inputs and actions mean the same when the run goes on."""
    if not log.columns:
        return recipe
    columns, space = {role: log.columns[role] for role in (*log.team.parts, "action")}, log.team.actions
    refuse_another_order(recipe, columns)
    pairs = [] if recipe.env or space.kind == "choice" else zip(space.low, space.high, strict=True)
    action_range = recipe.action_range or [bound for pair in pairs for bound in pair]
    return recipe.model_copy(update={"columns": recipe.columns | columns, "action_range": action_range})


def _filled(recipe: ControlRecipe, defaults: Mapping[str, Any]) -> ControlRecipe:
    return recipe.model_copy(update={key: value for key, value in defaults.items() if getattr(recipe, key) is None})


def _cohort_sizes(recipe: ControlRecipe, world: World) -> list[int]:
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
    cohorts = recipe.cohorts or (DETERMINISTIC_COHORTS if recipe.deterministic else max(1, recipe.worker_range[1]))
    return even_shares(recipe.num_envs or 1, cohorts)


def _trial_world(recipe: ControlRecipe, world: World) -> World:
    if not (recipe.eval_env or recipe.eval_env_args):
        return world
    return fitting_world(recipe.part(TrialSettings).environment(world.settings), world.teams)


def fitting_world(settings: EnvSettings, teams: Mapping[str, Team]) -> World:
    """One in which these teams' actors can act. They need none of the privileged parts."""
    unprivileged = settings.model_copy(update={"privileged": [], "central_critic": False})
    world = survey(unprivileged)
    refuse_misfit(teams, world.teams, "The policy", "in the evaluation's environment")
    own = {name: replace(team, observations=teams[name].observations) for name, team in world.teams.items()}
    return replace(world, teams=own)
