"""How long a language run is, and how much of its work goes into scoring held-out rows."""

import math

from treadle.config.recipe import LanguageRecipe, RunLength, imitates
from treadle.domains.language.holdout import has_eval_data
from treadle.domains.language.inputs import Examples
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.metrics.stopping import USUAL_ROWS_PER_STEP

# A run that stops by itself takes at most this many epochs, within these bounds on its steps.
MAX_EPOCHS = 20
LIMIT_FOR_FEW_ROWS = 100
LIMIT_FOR_MANY_ROWS = 500
# Scoring a row costs about this share of training on it: by sampling, and by imitating.
SCORING_COST = 1 / 3
SCORING_COST_BESIDE_IMITATION = 2 / 3
# Validation takes at most about this share of the work of training, and less as a run goes on.
VALIDATION_SHARE = 0.2
# Over fewer steps than this, a score says little that the last one did not.
MIN_INTERVAL = 8


def stops_by_itself(recipe: LanguageRecipe, examples: Examples) -> bool:
    """Say whether it is the validation rows that end the run."""
    return VALIDATION in examples and recipe.steps is None and recipe.epochs is None


def run_length(recipe: LanguageRecipe, examples: Examples) -> RunLength:
    """Return how long a run is. For one that stops by itself, this is the limit."""
    rows = len(examples.get(TRAIN, ()))
    if not stops_by_itself(recipe, examples):
        return recipe.length(rows)
    # Small steps learn less each, so a run may take more of them.
    stretch = max(1, USUAL_ROWS_PER_STEP / recipe.prompts_per_step)
    steps = MAX_EPOCHS * rows / recipe.prompts_per_step
    steps = min(max(steps, LIMIT_FOR_FEW_ROWS * stretch), LIMIT_FOR_MANY_ROWS * stretch)
    return RunLength(math.ceil(steps), epochs=None)


def validation_interval(recipe: LanguageRecipe, examples: Examples) -> int:
    """Return the fewest steps from one validation to the next. No clock has a part in it."""
    cost = SCORING_COST_BESIDE_IMITATION if imitates(recipe) else SCORING_COST
    scored_episodes = len(examples[VALIDATION]) * recipe.eval.samples
    steps_of_work = cost * scored_episodes / recipe.prompts_per_step
    return max(MIN_INTERVAL, round(steps_of_work / VALIDATION_SHARE))


def step_range(recipe: LanguageRecipe, examples: Examples) -> list[int]:
    """Return the steps of a run that learns quickly, and the most that it can take."""
    most = run_length(recipe, examples).steps
    if not stops_by_itself(recipe, examples):
        return [most, most]
    return [min(most, 2 * validation_interval(recipe, examples)), most]


def scored_rows(recipe: LanguageRecipe, examples: Examples, steps: int) -> int:
    """Estimate how many held-out rows a run of that length scores, in all of its evaluations."""
    test_rows = sum(len(rows) for name, rows in examples.items() if name not in (TRAIN, VALIDATION))
    evaluations = 2
    if recipe.eval_every and has_eval_data(recipe):
        evaluations = max(2, 1 + steps // recipe.eval_every)
    if VALIDATION not in examples:
        return evaluations * test_rows

    interval = validation_interval(recipe, examples)
    if recipe.eval_every and not has_eval_data(recipe):
        interval = recipe.eval_every
    validations = 1 + math.ceil(steps / interval)
    return evaluations * test_rows + validations * len(examples[VALIDATION])
