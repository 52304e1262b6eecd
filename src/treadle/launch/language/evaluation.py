"""Scores a language model on rows."""

import math
import os
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from treadle.algorithms.statistics import interval, pass_at
from treadle.errors import RunFailed, UserError
from treadle.launch.language.inputs import EVAL, checked_inputs, model_name
from treadle.launch.recipe import EvalRecipe, overlay, validate
from treadle.launch.recipe_file import StrPath, read_recipe, refuse_placeholders
from treadle.launch.terminal import Terminal
from treadle.launch.text import count
from treadle.lm.episodes import scored
from treadle.lm.reporting import figures
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.settings import user_path

ROWS_PER_VERDICT = 8  # stands in for a step's rows when failures are judged


def evaluate_model(model: StrPath, settings: Mapping[str, Any]) -> Metrics:
    values = overlay(_settings_of_run(model, settings), settings) | {"model": model}
    refuse_placeholders(values)
    recipe = validate(EvalRecipe, values)
    model_name(recipe.model)
    if recipe.data is None:
        raise UserError(f"{model} is not a run folder, so it brings no rows. Check the path, or pass --data FILE.")
    with checked_inputs(recipe, {EVAL: recipe.data}) as (examples, code), Terminal() as terminal:
        terminal.show_activity("loading the model")
        from treadle.launch.language.wiring import (  # slow, so it comes after the checks that need no model
            LoadedModel,
            Policy,
            describe,
            diagnoses_for,
        )
        from treadle.lm.worker import Split
        from treadle.runtime.rollouts import Rollouts
        from treadle.runtime.weights import Weights

        policy = Policy(recipe, examples, terminal.warn)
        loaded, weights = LoadedModel(policy, recipe.seed, terminal.warn), Weights(policy.hardware.dtype)
        weights.publish(0, {})
        split = Split.for_evaluation(examples[EVAL], recipe)
        terminal.say(f"Evaluating {describe(policy, loaded.facts)}: {count(len(split.examples), 'row')}")
        worker = loaded.worker(weights, {EVAL: split}, code, total_steps=0)
        diagnoses = diagnoses_for(policy, loaded.facts, examples, code, terminal.warn, ROWS_PER_VERDICT, steps=0)
        rollouts = Rollouts(worker, terminal.show_activity, diagnoses.hear_group)
        groups = rollouts.evaluate(EVAL, len(split.examples), 0, math.inf)
    full_marks = math.fsum(weight for weight in code.weights if weight > 0)
    threshold = full_marks if recipe.pass_threshold is None else recipe.pass_threshold
    method = {"samples": recipe.samples, "temperature": split.sampling.temperature, "pass_threshold": threshold}
    return method | _result(groups, recipe.samples, threshold)


def _settings_of_run(model: StrPath, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(model, str | os.PathLike) or not (folder := RunFolder(user_path(model))).is_run():
        return {}
    stored = read_recipe(folder.recipe)
    held_out = stored.get("eval_data")
    if "data" not in given and (held_out is None or isinstance(held_out, dict)):
        problem = f"several held-out sets ({', '.join(map(str, held_out.values()))})" if held_out else "no eval_data"
        raise UserError(f"The run {model} has {problem}. Name the rows to score with --data.")
    shared = {key: stored[key] for key in stored.keys() & EvalRecipe.model_fields.keys() - {"temperature"}}
    return shared | stored.get("eval", {}) | {"data": held_out}


def _result(groups: list[Group], samples: int, threshold: float) -> Metrics:
    rewards = [row for group in groups if (row := [e.reward for e in scored(group) if e.reward is not None])]
    if not rewards:
        raise RunFailed("No episode could be scored. See the warnings above.")
    by_row = {"reward": [fmean(row) for row in rewards]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        # A row with excluded samples stands in for the k that it still has enough of.
        if chances := [pass_at(k, len(row), sum(r >= threshold for r in row)) for row in rewards if len(row) >= k]:
            by_row[f"pass@{k}"] = chances
    return {
        "rows": len(groups),
        "scored_rows": len(rewards),
        **figures(groups),
        **{key: fmean(values) for key, values in by_row.items()},
        "intervals": {key: interval(values) for key, values in by_row.items()},
    }
