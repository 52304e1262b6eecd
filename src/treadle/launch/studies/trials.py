"""One trial of a search: a run with some settings changed, which ends early if it falls behind."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from treadle.config.recipe import ControlRecipe, LanguageRecipe, Recipe
from treadle.control.costs import MEAN_COST
from treadle.errors import RunFailed
from treadle.launch.single_run import train_run
from treadle.launch.studies.seeds import finite_or_none
from treadle.launch.studies.trial_setup import load_recipe
from treadle.runtime.groups import Metrics
from treadle.runtime.storage.folder import RunFolder

# A trial is validated after each of this many equal parts of its length.
PARTS = 5
# It can be pruned from the end of this part on, once this many trials have finished.
FIRST_PRUNED_PART = 2
TRIALS_BEFORE_PRUNING = 3

# The states of a trial.
RUNNING = "running"
COMPLETE = "complete"
PRUNED = "pruned"
FAILED = "failed"

# A trial's validation score after each part so far.
Curve = Sequence[float]


def run_trial(values: Mapping[str, Any], rows: int, rivals: Sequence[Curve]) -> dict[str, Any]:
    """Train one trial, and return its result. `rivals` are the finished trials that can prune it.

    This is a job. `rows` is the number of a language model's training rows.
    """
    steps = _total_steps(load_recipe(values), rows)
    part_steps = max(1, steps // PARTS)
    recipe = load_recipe({**values, "eval_every": part_steps})
    # The validations that lie nearest to the ends of all parts but the last.
    marks = [
        part_steps * max(1, round(part * steps / PARTS / part_steps)) for part in range(1, PARTS)
    ]
    assert recipe.out
    folder = RunFolder(Path(recipe.out))
    is_pruned = False

    def end_if_behind(line: Metrics) -> bool:
        nonlocal is_pruned
        if line["step"] in marks and line["step"] < steps:
            is_pruned = is_behind(_curve(folder, marks), rivals)
        return is_pruned

    train_run({"": recipe}, end_if_behind)
    curve = _curve(folder, marks)
    if is_pruned:
        return {"state": PRUNED, "curve": curve}

    record = folder.model_metrics()
    score = _validation_score(record)
    if score is None:
        raise RunFailed("Its model has no validation score.")
    result = {"state": COMPLETE, "curve": curve, "score": score}
    if getattr(recipe, "cost_limit", None) is not None:
        result["within_limit"] = folder.verdict().get("within_limit") is True
        result["cost"] = finite_or_none(record.get(f"eval_{MEAN_COST}"))
    return result


def is_behind(curve: Curve, rivals: Sequence[Curve]) -> bool:
    """Say whether a curve's best score is below the median of the rivals' at the same part."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, n_warmup_steps=FIRST_PRUNED_PART)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for rival in rivals:
        # The pruner does not look at the value with which a trial has finished.
        study.add_trial(optuna.create_trial(value=0, intermediate_values=by_part(rival)))
    trial = optuna.create_trial(state=TrialState.RUNNING, intermediate_values=by_part(curve))
    return pruner.prune(study, trial)


def by_part(curve: Curve) -> dict[int, float]:
    """Return a curve's scores by the number of their part, from 1."""
    return dict(enumerate(curve, start=1))


def _total_steps(recipe: Recipe, rows: int) -> int:
    if isinstance(recipe, LanguageRecipe):
        return recipe.length(rows).steps
    from treadle.domains.control.inputs import checked_inputs

    assert isinstance(recipe, ControlRecipe)
    return checked_inputs(recipe, {}).total_steps()


def _curve(folder: RunFolder, marks: Sequence[int]) -> list[float]:
    """Read the curve from the run's log, which also has the parts from before a resume."""
    lines = {line["step"]: line for line in folder.metrics.read()}
    scores = [_validation_score(lines[step]) for step in marks if step in lines]
    return [score for score in scores if score is not None]


def _validation_score(line: Metrics) -> float | None:
    # A control trial without a cost limit has only its evaluations.
    return finite_or_none(line.get("validation_reward", line.get("eval_reward")))
