"""Works out what all trials of a search share, and checks its space before anything trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.recipe import AUTO_HOLDOUT, ControlRecipe, LanguageRecipe, Recipe
from treadle.control.settings import OFFLINE, ON_POLICY, TrialSettings
from treadle.errors import UserError
from treadle.launch.first_checks import check_run_settings
from treadle.launch.recipes import load_recipes
from treadle.launch.studies.default_spaces import default_space
from treadle.launch.studies.given import STUDY_SETTINGS
from treadle.launch.studies.space import Choices, Dimension, Space, nested, value_at
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.settings import omit

# How long a trial is, unless the recipe gives a length.
ON_POLICY_ENV_STEPS = 100_000
DQN_ENV_STEPS = 50_000
OFF_POLICY_ENV_STEPS = 10_000
LANGUAGE_STEPS = 40
# Unless the recipe says otherwise: the episodes in each validation of a trial, and those in the
# validations and the test of a run on a fresh seed.
TRIAL_EPISODES = 20
VALIDATION_EPISODES = 10
TEST_EPISODES = 30
# With `eval_data` in the recipe, trials set this share of `data` aside. A third is for validation.
HOLDOUT_BESIDE_EVAL_DATA = 0.3

# Trials that differ in one of these could not be compared.
NOT_SEARCHED = {
    *("steps", "epochs", "env_steps", "seed", "stages", *STUDY_SETTINGS),
    *("data", "eval_data", "holdout", "eval", "eval_every", "tasks", "cost_limit"),
    *("env", "wrappers", "max_episode_steps", "observation_noise", "reward", "task", "command"),
    *("reward_weights", "reward_options", "task_options", "failure_reward", "answer_column"),
    *TrialSettings.model_fields,
}


class TrialSetup(NamedTuple):
    """What the trials of one search share."""

    # The user's settings, with a fixed length. The test on fresh seeds trains these.
    values: dict[str, Any]
    # The same, as trials are trained.
    trial_values: dict[str, Any]
    # The recipe with its defaults filled in, which is the first trial.
    defaults: Recipe
    # A language model's training rows.
    rows: int = 0


def load_recipe(values: Mapping[str, Any]) -> Recipe:
    """Return the checked recipe of a run without stages."""
    (recipe,) = load_recipes(None, values).values()
    check_run_settings(recipe)
    return recipe


def set_up_trials(values: Mapping[str, Any]) -> TrialSetup:
    """Read the recipe's inputs, and refuse it if its trials would have no validation score."""
    recipe = load_recipe(values)
    if isinstance(recipe, ControlRecipe):
        return _control_setup(dict(values), recipe)
    if isinstance(recipe, LanguageRecipe):
        return _language_setup(dict(values), recipe)
    raise UserError("This kind of run cannot be tuned.")


def _control_setup(values: dict[str, Any], recipe: ControlRecipe) -> TrialSetup:
    from treadle.domains.control.inputs import checked_inputs

    inputs = checked_inputs(recipe, {})
    if not inputs.eval_env_factory:
        raise UserError(
            "Trials are compared by the episodes that they play, so tuning needs --env, "
            "and eval_episodes above 0."
        )
    if recipe.algorithm in OFFLINE:
        length = {"steps": recipe.steps}
    elif recipe.steps:
        # Trials may differ in the size of their steps.
        length = {"env_steps": recipe.steps * inputs.env_steps_per_step}
    else:
        length = {"env_steps": recipe.env_steps or _default_env_steps(recipe.algorithm)}
    values = overlay(values, length)
    if recipe.cost_limit is not None:
        # A limit brings many validation episodes with it.
        return TrialSetup(values, values, inputs.recipe)

    # A trial's own evaluations serve as its validation, since fresh seeds bring new episodes.
    episodes = values.get("validation_episodes") or values.get("eval_episodes") or TRIAL_EPISODES
    trial_values = values | {"eval_episodes": episodes, "validation_episodes": 0}
    # As a trial does, a run of the result delivers its best policy, and not just its last.
    values = {"eval_episodes": TEST_EPISODES, "validation_episodes": VALIDATION_EPISODES} | values
    return TrialSetup(values, trial_values, inputs.recipe)


def _default_env_steps(algorithm: str) -> int:
    if algorithm in ON_POLICY:
        return ON_POLICY_ENV_STEPS
    if algorithm == "dqn":
        return DQN_ENV_STEPS
    return OFF_POLICY_ENV_STEPS


def _language_setup(values: dict[str, Any], recipe: LanguageRecipe) -> TrialSetup:
    from treadle.domains.language.holdout import has_eval_data
    from treadle.domains.language.inputs import checked_inputs
    from treadle.domains.language.learner_inputs import DEFAULT_ADAPTER_LR, DEFAULT_LR
    from treadle.domains.language.picking import with_picks
    from treadle.domains.language.usage import usage_of

    if recipe.steps is None and recipe.epochs is None:
        values["steps"] = LANGUAGE_STEPS
    # The user's own test rows must not choose anything, so no trial sees them.
    trial_values = omit(values, ["eval_data"])
    if recipe.tasks:
        tasks = tables_in(values).items()
        trial_values["tasks"] = {name: omit(task, ["eval_data"]) for name, task in tasks}
    if has_eval_data(recipe) and recipe.holdout == AUTO_HOLDOUT:
        trial_values["holdout"] = HOLDOUT_BESIDE_EVAL_DATA

    trial_recipe = load_recipe(trial_values)
    assert isinstance(trial_recipe, LanguageRecipe)
    picked = with_picks(trial_recipe, usage_of(recipe.model)).recipe
    with checked_inputs(picked) as (examples, _):
        if VALIDATION not in examples:
            raise UserError(
                "Trials are compared on validation rows that a reward scores, and this recipe sets "
                f"none aside. Give a --holdout, such as 0.3. {examples.about_holdout}".strip()
            )
        rows = len(examples[TRAIN])
    if recipe.lr is None:
        rate = DEFAULT_ADAPTER_LR if recipe.lora_rank else DEFAULT_LR
        recipe = recipe.model_copy(update={"lr": rate})
    return TrialSetup(values, trial_values, recipe, rows)


def checked_space(given: Space, setup: TrialSetup) -> Space:
    """Return the space to search, if the recipe takes every choice and both ends of each range."""
    if given:
        return {name: _checked(name, dimension, setup) for name, dimension in given.items()}
    space = {}
    for name, dimension in default_space(setup.defaults).items():
        try:
            space[name] = _checked(name, dimension, setup)
        except UserError:
            # The user's other settings rule this one out.
            continue
    return space


def _checked(name: str, dimension: Dimension, setup: TrialSetup) -> Dimension:
    _refuse_if_it_changes_the_score(name, setup.defaults)
    if isinstance(dimension, Choices):
        # As the recipe has read them, they can be compared with its own value.
        values = [_as_read(name, value, setup) for value in dimension.values]
        return Choices(tuple(values))
    low = _as_read(name, dimension.low, setup)
    high = _as_read(name, dimension.high, setup)
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        raise UserError(f"search: {name} is no single number, so it has no range. Give choices.")
    return replace(dimension, is_whole=isinstance(low, int) and isinstance(high, int))


def _as_read(name: str, value: Any, setup: TrialSetup) -> Any:
    try:
        recipe = load_recipe(overlay(setup.trial_values, nested({name: value})))
    except UserError as error:
        raise UserError(f"search: {name} = {value!r}: {error}") from None
    read = value_at(recipe, name)
    if callable(read):
        raise UserError(f"search: name the functions for {name} as FILE.py:FUNCTION.")
    return read


def _refuse_if_it_changes_the_score(name: str, recipe: Recipe) -> None:
    key, _, argument = name.partition(".")
    if key in NOT_SEARCHED:
        raise UserError(
            f"search: {name} has to be the same in all trials, or their scores could not be "
            "compared. Set it to one value."
        )
    if isinstance(recipe, ControlRecipe) and key in ("env_args", "env_ranges"):
        if recipe.eval_env or argument in recipe.eval_env_args:
            return
        raise UserError(
            f"search: {name} would change the environment that scores the trials. "
            f"Hold it still there, with --set eval_env_args.{argument}=VALUE."
        )
