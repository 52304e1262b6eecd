"""Makes and tries a run's environments, and fills in the defaults that follow from them. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from treadle.control.clip import check_format
from treadle.control.defaults import DEFAULTS, defaults_for, refuse_idle_settings
from treadle.control.envs.subprocesses import even_shares
from treadle.control.envs.trying import Trial, survey, try_out
from treadle.control.envs.world import World
from treadle.control.settings import EnvSettings, TrialSettings
from treadle.control.spaces import Team
from treadle.errors import UserError
from treadle.launch.recipe import ControlRecipe

TRIAL_STEPS, TRIAL_SECONDS = 10, 1.0
DETERMINISTIC_COHORTS = 4


@dataclass(frozen=True)
class Environments:
    recipe: ControlRecipe  # with nothing left open that applies
    world: World
    trial_world: World | None
    trial: Trial
    cohort_sizes: list[int]

    @property
    def env_steps_per_step(self) -> int:
        return sum(self.cohort_sizes) * (self.recipe.rollout_steps or 0)

    def total_steps(self, steps_done: int = 0, env_steps_done: int = 0) -> int:
        remaining = max(0, (self.recipe.env_steps or 0) - env_steps_done)
        return self.recipe.steps or steps_done - (-remaining // self.env_steps_per_step)


def checked_environments(recipe: ControlRecipe) -> Environments:
    refuse_idle_settings(recipe.algorithm, dict(recipe))
    if recipe.video:
        if not recipe.eval_episodes:
            raise UserError("video films the evaluations, and eval_episodes = 0 turns those off. Remove one of them.")
        check_format(".gif")
    if recipe.central_critic is None:
        recipe = recipe.model_copy(update={"central_critic": DEFAULTS[recipe.algorithm].get("central_critic")})
    world = survey(recipe.part(EnvSettings))
    defaults = defaults_for(recipe.algorithm, world.teams)
    if recipe.steps:
        del defaults["env_steps"]
    if world.fixed_size:
        del defaults["num_envs"]
    recipe = recipe.model_copy(update={key: value for key, value in defaults.items() if getattr(recipe, key) is None})
    if recipe.env_processes and recipe.env_processes > 1 and not world.can_split:
        raise UserError("A vector environment cannot be split over processes. Set env_processes to 1, or use workers.")
    sizes, trial = _cohort_sizes(recipe, world), try_out(world, TRIAL_STEPS, TRIAL_SECONDS)
    return Environments(recipe, world, _trial_world(recipe, world) if recipe.eval_episodes else None, trial, sizes)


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
    for name, team in teams.items():
        other = world.teams.get(name)
        if not other or len(world.teams) != len(teams):
            raise UserError(f"The policy plays {', '.join(teams)}, and this environment has {', '.join(world.teams)}.")
        for key, part in (team.observations | {"": team.actions}).items():
            found = other.observations.get(key) if key else other.actions
            same_choices = found and (part.kind != "choice" or found.choices == part.choices)
            if not (found and same_choices and (found.kind, found.shape) == (part.kind, part.shape)):
                raise UserError(
                    f"The policy's {f'input {key!r}' if key else 'action space'} is {part.text}, and in the "
                    f"evaluation's environment it is {found.text if found else 'missing'}."
                )
    own = {name: replace(team, observations=teams[name].observations) for name, team in world.teams.items()}
    return replace(world, teams=own)
