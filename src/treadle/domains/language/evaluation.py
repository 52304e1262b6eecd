"""Scores a language model on rows."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from statistics import fmean
from typing import TYPE_CHECKING, Any

from treadle.algorithms.statistics import interval, pass_at
from treadle.config.files import StrPath, read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.recipe import EvalRecipe
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.domains.language.inputs import EVAL, Examples, checked_inputs
from treadle.domains.language.policies import as_trained, local_models
from treadle.domains.language.usage import as_scored, for_evaluation, usage_of, with_dtype
from treadle.errors import RunFailed, UserError
from treadle.lm.metrics.reporting import metrics
from treadle.lm.settings import EngineSettings, PromptSettings
from treadle.lm.trajectory import scored
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.held_out import counting_excluded, filled, lowest_reward
from treadle.runtime.settings import user_path

if TYPE_CHECKING:
    from treadle.lm.rollout.sampler import Sampler

ROWS_PER_VERDICT = 8  # stands in for a step's rows when failures are judged


def evaluate_model(model: StrPath, settings: Mapping[str, Any]) -> Metrics:
    stored, settings = _settings_of_run(model, settings)
    values = overlay(stored, settings) | ({} if stored.get("policies") else {"model": model})
    refuse_placeholders(values)
    recipe = validate(EvalRecipe, values)
    _check_model(recipe, is_run=bool(stored))
    if recipe.data is None:
        raise UserError(
            f"{model} is not a run folder, so it brings no rows. Check the path, or pass --data FILE."
        )
    if recipe.base_url:
        return _evaluate(recipe, RunFolder(user_path(model)) if stored else None)
    warn = Terminal().warn
    if not stored:
        return _evaluate(for_evaluation(recipe, warn))
    if not recipe.policies:
        recipe = _with_model(recipe, os.fspath(as_scored(model)), keeps_dtype="dtype" in settings)
    return _evaluate(with_dtype(recipe, warn))


def held_out_sets(run: RunFolder) -> dict[str, dict[str, Any]]:
    """Return, by name, the settings that make an evaluation of the run score each of its held-out sets."""
    stored = read_recipe(run.recipe)
    if tasks := stored.get("tasks"):
        return {name: {"task": name} for name, task in tasks.items() if task.get("eval_data")}
    held_out = stored.get("eval_data")
    if isinstance(held_out, dict):
        return {name: {"data": data} for name, data in held_out.items()}
    return {EVAL: {}} if held_out else {}


def score_in_its_run(
    model: str, run: RunFolder, policy: str, settings: Mapping[str, Any]
) -> Metrics:
    """Score a model in the place of a run's own, or of one of its policies."""
    stored, settings = _settings_of_run(run.path, settings)
    values = overlay(stored, settings)
    refuse_placeholders(values)
    if policy:
        values = overlay(values, {"policies": {policy: {"model": model}}})
        recipe = validate(EvalRecipe, values)
    else:
        recipe = _with_model(validate(EvalRecipe, values), model, keeps_dtype=False)
    return _evaluate(with_dtype(recipe, Terminal().warn), run)


def _with_model(recipe: EvalRecipe, model: str, *, keeps_dtype: bool) -> EvalRecipe:
    """A model that needs float32 gets it, even if its run computed in bfloat16: its adapter was not merged then."""
    usage = usage_of(model)
    needs_float32 = usage is not None and usage.dtype == "float32" and not keeps_dtype
    return recipe.model_copy(
        update={"model": model, "dtype": "float32" if needs_float32 else recipe.dtype}
    )


def _evaluate(recipe: EvalRecipe, origin: RunFolder | None = None) -> Metrics:
    """`origin` is the run whose training rows are left out, for a model that is not in its folder."""
    with (
        checked_inputs(recipe, origin=origin) as (examples, code),
        Terminal() as terminal,
        ExitStack() as stack,
    ):
        for notice in examples.notices:
            terminal.warn(notice)
        terminal.show_activity("loading the model")
        from treadle.lm.metrics.diagnoses import (
            Diagnoses,  # slow, so these come after the checks that need no model
        )
        from treadle.lm.rollout.worker import LanguageWorker, Split
        from treadle.runtime.rollouts import RolloutManager

        sampler, name, said = (
            _remote(recipe, stack) if recipe.base_url else _local(recipe, examples, terminal, stack)
        )
        split = Split.for_evaluation(recipe)
        rows = examples[EVAL]
        terminal.say(f"Evaluating {name}: {count(len(rows), 'row')}")
        worker = LanguageWorker(
            sampler,
            code,
            {EVAL: split},
            seed=recipe.seed,
            total_steps=0,
            max_calls=recipe.max_calls,
        )
        worker.refresh_weights()
        diagnoses = Diagnoses(
            terminal.warn,
            examples,
            rows_per_step=ROWS_PER_VERDICT,
            is_task=code.is_task,
            already_said=said,
        )
        rollouts = RolloutManager(
            worker,
            example_of=lambda work: rows[work.row],
            on_progress=terminal.show_activity,
            on_group=diagnoses.observe_group,
        )
        groups = rollouts.evaluate(EVAL, len(rows), 0, math.inf)
    threshold = code.scorers[""].pass_threshold(recipe.pass_threshold)
    method = {
        "samples": recipe.samples,
        "temperature": split.sampling.temperature,
        "pass_threshold": threshold,
    }
    return method | examples.overlap | _result(groups, recipe.samples, threshold)


def _check_model(recipe: EvalRecipe, *, is_run: bool) -> None:
    if not recipe.base_url:
        if recipe.provider_model:
            raise UserError(
                "provider_model applies only with base_url. Remove it, or pass --base-url."
            )
        local_models(recipe)
    elif not recipe.base_url.startswith(("http://", "https://")):
        raise UserError(f"base_url must start with http:// or https://, and is {recipe.base_url}.")
    elif is_run and not recipe.provider_model:
        raise UserError(
            f"{recipe.model} supplies the task and rows. Name the provider's model with --provider-model."
        )
    elif recipe.has_server:
        raise UserError("With base_url the provider samples, so engine does not apply. Remove it.")
    elif recipe.top_k:
        raise UserError("top_k cannot be sent to another provider. Remove it.")


def _local(
    recipe: EvalRecipe, examples: Examples, terminal: Terminal, stack: ExitStack
) -> tuple["Sampler", str, list[str]]:
    """And its name, and the kinds of warning that were given already."""
    from treadle.domains.language.multi_policy import plan_models
    from treadle.runtime.weights import Weights

    policy = plan_models(recipe, examples, terminal.warn)
    loaded = policy.load(recipe.seed, terminal.warn, stack)
    (weights := Weights(loaded.info.hardware.dtype)).publish(0, {})
    return loaded.sampler(weights), policy.describe(loaded.info), policy.warned_of


def _remote(recipe: EvalRecipe, stack: ExitStack) -> tuple["Sampler", str, list[str]]:
    from treadle.lm.rollout.provider import RemoteSampler
    from treadle.tasks.provider import Provider

    name = str(recipe.provider_model or recipe.model)
    provider = Provider(str(recipe.base_url), os.getenv("OPENAI_API_KEY"))
    sampler = stack.enter_context(
        closing(RemoteSampler(provider, name, recipe.part(PromptSettings)))
    )
    return sampler, f"{name} at {recipe.base_url}", []


def _settings_of_run(
    model: StrPath, given: Mapping[str, Any]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """And the given ones, without a `task` that only picks one of a mix."""
    if (
        not isinstance(model, str | os.PathLike)
        or not (folder := RunFolder(user_path(model))).is_run()
    ):
        return {}, given
    stored = read_recipe(folder.recipe)
    if stored.get("policies"):
        stored["policies"] = as_trained(stored, folder)
    if tasks := stored.get("tasks"):
        if given.get("task") in tasks:
            stored, given = (
                overlay(stored, tasks[given["task"]]),
                {key: given[key] for key in given.keys() - {"task"}},
            )
        elif "data" not in given:
            raise UserError(
                f"The run {model} has several tasks. Pick one with --task: {', '.join(tasks)}."
            )
    held_out = stored.get("eval_data")
    if "data" not in given and (held_out is None or isinstance(held_out, dict)):
        problem = (
            f"several held-out sets ({', '.join(map(str, held_out.values()))})"
            if held_out
            else "no eval_data"
        )
        raise UserError(
            f"{'That task of the' if tasks else 'The'} run {model} has {problem}. Name the rows to score with --data."
        )
    own = {
        "temperature",
        *EngineSettings.model_fields,
    }  # a run may be scored where its engine is not installed
    shared = {key: stored[key] for key in stored.keys() & EvalRecipe.model_fields.keys() - own}
    return shared | stored.get("eval", {}) | {"data": held_out}, given


def _result(groups: list[Group], samples: int, threshold: float) -> Metrics:
    """An excluded episode counts as the lowest reward and as no pass, so that losing hard rows raises no score."""
    scores = [
        [episode.reward for episode in scored(group) if episode.reward is not None]
        for group in groups
    ]
    if not any(scores):
        raise RunFailed("No episode could be scored. See the warnings above.")
    rewards = [[*row, *[None] * (samples - len(row))] for row in scores]
    by_row = {"reward": [fmean(row) for row in filled(rewards, lowest_reward(rewards))]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        by_row[f"pass@{k}"] = [
            pass_at(k, samples, sum(score >= threshold for score in row)) for row in scores
        ]
    return {
        "rows": len(groups),
        "scored_rows": sum(map(bool, scores)),
        **counting_excluded(metrics(groups), rewards),
        **{key: fmean(values) for key, values in by_row.items()},
        "intervals": {key: interval(values) for key, values in by_row.items()},
    }
