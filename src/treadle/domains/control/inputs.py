"""Makes and tries a run's environments, reads its logs, and fills in the defaults that follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.config.files import read_recipe
from treadle.config.recipe import ControlRecipe
from treadle.control.clip import check_format
from treadle.control.defaults import (
    DEFAULTS,
    MOST_CHOICES,
    MOST_ENV_STEPS,
    PLANNING_LAGS,
    defaults_for,
    is_set,
)
from treadle.control.description import PolicyDescription, check_spaces_match
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.subprocesses import even_shares
from treadle.control.envs.trial import EnvTrial, inspect_env, run_random_trial
from treadle.control.history import with_lags
from treadle.control.logs.columns import TIME
from treadle.control.logs.log import Log
from treadle.control.logs.reading import read_log
from treadle.control.names import named_by_columns
from treadle.control.rate_limit import with_rate_limit
from treadle.control.reordering import refuse_reordered
from treadle.control.settings import (
    OFFLINE,
    PLANNING,
    EnvSettings,
    LogSettings,
    NetworkSettings,
    TrialSettings,
)
from treadle.control.spaces import SOLO, Team
from treadle.domains.control import starts
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.control.held_out import with_holdout
from treadle.domains.control.starts import PlannedModels, StartingPolicy
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder

# An environment is played at random for this long, to see how fast it is.
TRIAL_STEPS = 10
TRIAL_SECONDS = 1.0
DETERMINISTIC_COHORTS = 4


@dataclass(frozen=True)
class ControlInputs:
    """All that a control run is given, read and checked."""

    # Every setting that applies has a value in it.
    recipe: ControlRecipe
    teams: Mapping[str, Team]
    log: Log | None
    # The policy of a warm start.
    model: SavedPolicy | None
    eval_env_factory: EnvFactory | None
    # The rest is for runs that collect experience.
    env_factory: EnvFactory | None = None
    trial: EnvTrial | None = None
    # The number of environments in each cohort.
    cohort_sizes: tuple[int, ...] = (0,)

    @property
    def env_steps_per_step(self) -> int:
        """Return how many environment steps are collected for each training step."""
        return sum(self.cohort_sizes) * (self.recipe.rollout_steps or 0)

    def total_steps(self, steps_done: int = 0, env_steps_done: int = 0) -> int:
        """Return the run's length in training steps, given how far it has come."""
        if self.recipe.steps:
            return self.recipe.steps
        env_steps_left = max(0, (self.recipe.env_steps or MOST_ENV_STEPS) - env_steps_done)
        return steps_done + math.ceil(env_steps_left / self.env_steps_per_step)


def checked_stages(stages: Mapping[str, ControlRecipe]) -> dict[str, ControlInputs]:
    """Check each stage before any has run, against the model that the one before will leave."""
    planned: dict[str, StartingPolicy] = {}
    checked = {}
    for name, recipe in stages.items():
        if planned:
            previous_model = list(planned)[-1]
            recipe = recipe.model_copy(update=recipe.following(previous_model))
        try:
            inputs = checked_inputs(recipe, planned)
        except UserError as error:
            if not name:
                raise
            raise UserError(f"The stage {name}: {error}") from None
        checked[name] = inputs
        description = PolicyDescription(inputs.teams, inputs.recipe.part(NetworkSettings))
        planned[f"the stage {name}"] = StartingPolicy(description, inputs.recipe.columns)
    return checked


def checked_inputs(
    recipe: ControlRecipe, planned: PlannedModels, *, has_weights: bool = False
) -> ControlInputs:
    """Read and check a run's inputs. One that `has_weights` of its own can do without `model`."""
    if recipe.video:
        check_format(".gif")
    start = None
    if recipe.model:
        start = starts.find_start(recipe.model, "model", planned, may_be_gone=has_weights)
    # This default comes first, since it decides what the environment is asked for.
    recipe = _filled(recipe, {"central_critic": DEFAULTS[recipe.algorithm].get("central_critic")})

    # What the policies see and do follows from the data, the environment or the model.
    env_factory = None
    teams: Mapping[str, Team] = {}
    if recipe.env:
        env_factory = inspect_env(recipe.part(EnvSettings))
        teams = env_factory.teams
    elif start:
        teams = {name: team.unlimited for name, team in start.description.teams.items()}
    _refuse_single_agent_settings(recipe, teams)
    recipe = starts.with_models_lags(recipe, start)
    if recipe.algorithm in PLANNING:
        can_have_lags = not (start or any(team.has_images for team in teams.values()))
        recipe = _filled(recipe, {"lags": PLANNING_LAGS if can_have_lags else 0})
    log = None
    if recipe.data is not None:
        if has_weights:
            recipe = _reading_as_before(recipe)
        log = read_log(
            recipe.part(LogSettings),
            teams.get(SOLO),
            recipe.privileged,
            imitates=recipe.algorithm == "bc",
            most_choices=MOST_CHOICES.get(recipe.algorithm, 0),
            may_lack_rewards=recipe.algorithm in PLANNING,
        )
        if recipe.env:
            as_logged = named_by_columns(log.team, log.spelled_columns, keeps_names=False)
            refuse_reordered({SOLO: as_logged}, teams, "The log", "in the environment")
        teams = {
            SOLO: named_by_columns(log.team, log.spelled_columns, keeps_names=bool(recipe.env))
        }
        recipe = _with_columns_as_read(recipe, log)
        recipe = with_holdout(recipe, log, has_weights=has_weights)

    teams = {name: with_lags(own, recipe.lags) for name, own in teams.items()}
    recipe = starts.with_models_rate_limit(recipe, start)
    if recipe.max_action_change:
        teams = {
            name: with_rate_limit(own, recipe.max_action_change) for name, own in teams.items()
        }

    defaults = _defaults(recipe, teams, start, env_factory, has_weights=has_weights)
    recipe = _filled(recipe, defaults)
    starts.check_experts(recipe, teams, planned)

    eval_env_factory = None
    if env_factory and recipe.eval_episodes:
        eval_env_factory = _eval_env_factory(recipe, env_factory)
    model = start.saved if start else None
    inputs = ControlInputs(recipe, teams, log, model, eval_env_factory)
    if recipe.algorithm in OFFLINE:
        return inputs
    assert env_factory
    return _with_collection(inputs, env_factory)


def _refuse_single_agent_settings(recipe: ControlRecipe, teams: Mapping[str, Team]) -> None:
    if not any(team.agents for team in teams.values()):
        return
    for key in ("data", "guide", "teacher", "cost_limit"):
        if is_set(getattr(recipe, key)):
            raise UserError(
                f"{key} is for environments with one agent, and this is one of PettingZoo's. "
                "Remove it."
            )


def _defaults(
    recipe: ControlRecipe,
    teams: Mapping[str, Team],
    start: StartingPolicy | None,
    env_factory: EnvFactory | None,
    *,
    has_weights: bool,
) -> dict[str, Any]:
    """Return the algorithm's defaults, as far as the model and the environment leave them."""
    inherited = {}
    if start:
        starts.refuse_another_order(start, recipe.columns)
        inherited = starts.inherited_settings(recipe, start, teams)
    # Other defaults follow from what is inherited, and it may conflict with what was given.
    with_inherited = _filled(recipe, inherited)
    if with_inherited.smoothness and with_inherited.recurrent:
        raise UserError(
            f"The model ({recipe.model}) is recurrent, and smoothness compares actions without "
            "the policy's memory. Remove smoothness."
        )
    defaults = defaults_for(dict(with_inherited), teams) | inherited
    if has_weights:
        # A run that goes on keeps the normalisers that it began with, whatever their defaults are.
        assert recipe.out
        stored = read_recipe(RunFolder(user_path(recipe.out)).recipe)
        for key in normaliser_settings(recipe):
            if key in defaults:
                defaults[key] = stored.get(key, False)
    if recipe.steps:
        defaults["env_steps"] = None
    if env_factory and env_factory.fixed_size:
        defaults["num_envs"] = None
    return defaults


def _with_collection(inputs: ControlInputs, env_factory: EnvFactory) -> ControlInputs:
    """Add what a run needs that collects experience of its own."""
    recipe = inputs.recipe
    if recipe.env_processes and recipe.env_processes > 1 and not env_factory.can_split:
        raise UserError(
            "A vector environment cannot be split over processes. "
            "Set env_processes to 1, or use workers."
        )
    # A real machine is never driven at random.
    trial = None
    if not recipe.control_rate:
        trial = run_random_trial(env_factory, inputs.teams, TRIAL_STEPS, TRIAL_SECONDS)
    cohort_sizes = tuple(_cohort_sizes(recipe, env_factory))
    if recipe.replay_size and not recipe.joins:
        _refuse_a_huge_replay(recipe.ranks * recipe.replay_size, inputs.teams)
    return replace(inputs, env_factory=env_factory, trial=trial, cohort_sizes=cohort_sizes)


def normaliser_settings(recipe: ControlRecipe) -> list[str]:
    """Return the settings that decide which running statistics a run's checkpoints hold."""
    keys = ["normalise_observations", "normalise_images"]
    if "replay_size" in DEFAULTS[recipe.algorithm]:
        keys.append("normalise_rewards")
    return keys


def _refuse_a_huge_replay(transitions: int, teams: Mapping[str, Team]) -> None:
    # These import torch, which is slow, so this check comes last.
    from treadle.control.learners.replay import bytes_of_a_transition
    from treadle.runtime.system.machine import main_memory

    needed = transitions * sum(map(bytes_of_a_transition, teams.values()))
    total = main_memory().total
    if needed > total:
        raise UserError(
            f"The replay buffer can grow to {needed / 1e9:.1f} GB, "
            f"and this machine has {total / 1e9:.1f} GB. Lower replay_size."
        )


def _reading_as_before(recipe: ControlRecipe) -> ControlRecipe:
    """Make a run that goes on read its table as it did, also if its command is given again."""
    assert recipe.out
    folder = RunFolder(user_path(recipe.out))
    stored = read_recipe(folder.recipe)
    if not stored.get("columns"):
        return recipe
    columns = recipe.columns
    if folder.was_begun_in_release_1_0:
        # That release did not read times, and took every number as true.
        recipe = recipe.model_copy(update={"keep_sentinels": True})
        columns = {TIME: [], **columns}
    action_range = recipe.action_range or stored.get("action_range", [])
    return recipe.model_copy(update={"columns": columns, "action_range": action_range})


def _with_columns_as_read(recipe: ControlRecipe, log: Log) -> ControlRecipe:
    """Record what a table decided, so that inputs and actions mean the same after a resume."""
    if not log.columns:
        return recipe
    columns = {role: log.columns[role] for role in (*log.team.unlimited.parts, "action")}
    actions = log.team.actions
    action_range = list(recipe.action_range)
    if not (action_range or recipe.env or actions.kind == "choice"):
        for low, high in zip(actions.low, actions.high, strict=True):
            action_range += [low, high]
    changes = {"columns": recipe.columns | columns, "action_range": action_range}
    return recipe.model_copy(update=changes)


def _filled(recipe: ControlRecipe, defaults: Mapping[str, Any]) -> ControlRecipe:
    missing = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    return recipe.model_copy(update=missing)


def _cohort_sizes(recipe: ControlRecipe, env_factory: EnvFactory) -> list[int]:
    """Return the number of environments in each cohort."""
    vector_size = env_factory.fixed_size
    # A deterministic run's cohorts must not follow the number of workers.
    if not recipe.deterministic:
        _, most_workers = recipe.worker_range
        default_cohorts = max(1, most_workers)
    elif vector_size:
        default_cohorts = 1
    else:
        default_cohorts = DETERMINISTIC_COHORTS
    if not vector_size:
        return even_shares(recipe.num_envs or 1, recipe.cohorts or default_cohorts)

    if recipe.num_envs and recipe.num_envs >= vector_size:
        default_cohorts = recipe.num_envs // vector_size
    cohorts = recipe.cohorts or default_cohorts
    if recipe.num_envs not in (None, cohorts * vector_size):
        raise UserError(
            f"num_envs cannot be {recipe.num_envs}: each cohort is one vector environment of "
            f"{vector_size}. Remove it, or let the function take a num_envs argument."
        )
    return [vector_size] * cohorts


def _eval_env_factory(recipe: ControlRecipe, env_factory: EnvFactory) -> EnvFactory:
    if not (recipe.eval_env or recipe.eval_env_args):
        return env_factory
    settings = recipe.part(TrialSettings).environment(env_factory.settings)
    return env_factory_for_actors(settings, env_factory.teams)


def env_factory_for_actors(settings: EnvSettings, teams: Mapping[str, Team]) -> EnvFactory:
    """Return a factory of environments in which these teams' actors can act.

    They need none of the parts that only a critic sees.
    """
    unprivileged = settings.model_copy(update={"privileged": [], "central_critic": False})
    factory = inspect_env(unprivileged)
    check_spaces_match(teams, factory.teams, "The policy", "in the evaluation's environment")
    refuse_reordered(teams, factory.teams, "The policy", "in the evaluation's environment")
    seeing_as_trained = {
        name: replace(team, observations=teams[name].unlimited.observations)
        for name, team in factory.teams.items()
    }
    return replace(factory, teams=seeing_as_trained)
