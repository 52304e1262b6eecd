"""Scores a language model on rows.

The modules that sample import torch, which is slow. They are imported after the checks of the
settings, the rows and the rewards.
"""

import math
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.algorithms.statistics import interval, pass_at
from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath, read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.recipe import EvalRecipe
from treadle.config.validation import validate
from treadle.console.picks import pick_lines
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.domains.language.held_out import EVAL
from treadle.domains.language.holdout import tasks_with_test_rows
from treadle.domains.language.inputs import Examples, checked_inputs
from treadle.domains.language.picking import PickedRecipe, with_picks
from treadle.domains.language.policies import local_models, policies_as_trained
from treadle.domains.language.usage import (
    Warn,
    as_scored,
    for_evaluation,
    needs_float32,
    usage_of,
    with_dtype,
)
from treadle.errors import RunFailed, UserError
from treadle.lm.metrics.reporting import metrics
from treadle.lm.settings import EngineSettings, PromptSettings
from treadle.lm.trajectory import scored
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.metrics.held_out import (
    fill_missing_rewards,
    include_excluded_episodes,
    lowest_reward,
)
from treadle.runtime.settings import omit, pick, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.scoring import UserCode

if TYPE_CHECKING:
    from treadle.lm.rollout.sampler import Sampler

# Whether too many episodes fail is judged over so many rows, as it is over a step's in training.
ROWS_PER_VERDICT = 8


class _ScoredModel(NamedTuple):
    """The model of an evaluation, ready to sample."""

    sampler: "Sampler"
    description: str
    # The kinds of warning that need not be given again.
    warnings_given: Collection[str] = ()


def evaluate_model(model: StrPath, settings: Mapping[str, Any]) -> Metrics:
    """Score a model, an adapter or a run. A run supplies the settings that are not given."""
    # With a provider there may be no model at all. Anything else is refused by the recipe below.
    run = None
    if isinstance(model, str | os.PathLike) and RunFolder(user_path(model)).is_run():
        run = RunFolder(user_path(model))
    is_run = run is not None
    values = _with_settings_of_run(model, settings) if is_run else dict(settings)
    if not is_run and settings.get("test_rows_of"):
        values = overlay(_columns_of_run(settings["test_rows_of"]), values)
    # A run of several policies has a model for each, which its settings now name.
    if not (run and read_recipe(run.recipe).get("policies")):
        values["model"] = model
    refuse_placeholders(values)
    recipe = validate(EvalRecipe, values)
    _check_settings(recipe, is_run=is_run)

    warn = Terminal().warn
    if not is_run:
        return _evaluate(_with_picks_and_usage(recipe, warn))
    if recipe.base_url:
        return _evaluate(PickedRecipe(recipe), origin=run)
    if not recipe.policies:
        recipe = _with_model(recipe, os.fspath(as_scored(model)), keeps_dtype="dtype" in settings)
    recipe = with_dtype(recipe, warn)
    # A run that only imitated may have no reward.
    if not (recipe.reward or recipe.task):
        return _evaluate(with_picks(recipe, usage_of(recipe.model)))
    return _evaluate(PickedRecipe(recipe))


def _columns_of_run(run: StrPath) -> dict[str, Any]:
    """Return the setting that says where a run's rows have their answers, if it has one."""
    folder = RunFolder(user_path(run))
    if not folder.is_run():
        return {}
    return pick(read_recipe(folder.recipe), ["answer_column"])


def _with_picks_and_usage(recipe: EvalRecipe, warn: Warn) -> PickedRecipe[EvalRecipe]:
    """Fill in what the settings leave unset: from the model, or else from the rows."""
    if recipe.base_url:
        return with_picks(recipe)
    picked = with_picks(recipe, usage_of(recipe.model))
    picked.recipe = for_evaluation(picked.recipe, warn)
    return picked


def held_out_sets(run: RunFolder) -> dict[str, dict[str, Any]]:
    """Return, for each of a run's held-out sets, the settings that make an evaluation score it."""
    stored = read_recipe(run.recipe)
    tasks = stored.get("tasks")
    set_aside = tasks_with_test_rows(run)
    if tasks:
        names = [name for name, task in tasks.items() if task.get("eval_data") or name in set_aside]
        return {name: {"task": name} for name in names}
    held_out = stored.get("eval_data")
    if isinstance(held_out, dict):
        return {name: {"data": data} for name, data in held_out.items()}
    if held_out or set_aside:
        return {EVAL: {}}
    return {}


def score_in_its_run(
    model: str, run: RunFolder, policy: str, settings: Mapping[str, Any]
) -> Metrics:
    """Score a model in the place of a run's own, or of one of its policies."""
    values = _with_settings_of_run(run.path, settings)
    refuse_placeholders(values)
    if policy:
        values = overlay(values, {"policies": {policy: {"model": model}}})
        recipe = validate(EvalRecipe, values)
    else:
        recipe = _with_model(validate(EvalRecipe, values), model, keeps_dtype=False)
    return _evaluate(PickedRecipe(with_dtype(recipe, Terminal().warn)), origin=run)


def _with_settings_of_run(run: StrPath, given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the given settings over those with which a run evaluates."""
    folder = RunFolder(user_path(run))
    stored = read_recipe(folder.recipe)
    if stored.get("policies"):
        stored["policies"] = policies_as_trained(stored, folder)

    tasks = stored.get("tasks", {})
    task_name = ""
    if tasks and given.get("task") in tasks:
        task_name = given["task"]
        # Here `task` only picks one of the mix.
        stored = overlay(stored, tasks[given["task"]])
        given = omit(given, ["task"])
    elif tasks and "data" not in given:
        raise UserError(
            f"The run {run} has several tasks. Pick one with --task: {', '.join(tasks)}."
        )

    held_out = stored.get("eval_data")
    if "data" not in given and held_out is None and task_name in tasks_with_test_rows(folder):
        held_out = stored.get("data")
        stored["test_rows_of"] = str(folder.path)
    if "data" not in given and (held_out is None or isinstance(held_out, dict)):
        subject = "That task of the run" if tasks else "The run"
        problem = "no eval_data"
        if held_out:
            problem = f"several held-out sets ({', '.join(map(str, held_out.values()))})"
        raise UserError(f"{subject} {run} has {problem}. Name the rows to score with --data.")

    # Evaluation has its own sampling, and may run where the run's engine is not installed.
    training_only = {"temperature", "top_p", "top_k", "device_memory", *EngineSettings.model_fields}
    # An adapter says itself how its base is quantised, and a merged model is not quantised again.
    training_only.add("quantize")
    values = pick(stored, EvalRecipe.model_fields.keys() - training_only)
    values |= stored.get("eval", {})
    values["data"] = held_out
    return overlay(values, given)


def _check_settings(recipe: EvalRecipe, *, is_run: bool) -> None:
    refuse_conflicts(recipe, Scope.EVALUATION)
    refuse_conflicts(recipe, Scope.SCORING)
    if not recipe.base_url:
        # This refuses a model whose folder does not exist.
        local_models(recipe)
    elif not recipe.base_url.startswith(("http://", "https://")):
        raise UserError(f"base_url must start with http:// or https://, and is {recipe.base_url}.")
    elif is_run and not recipe.provider_model:
        raise UserError(
            f"{recipe.model} supplies the task and rows. "
            "Name the provider's model with --provider-model."
        )
    if recipe.data is None:
        raise UserError(
            f"{recipe.model} is not a run folder, so it brings no rows. "
            "Check the path, or pass --data FILE."
        )


def _with_model(recipe: EvalRecipe, model: str, *, keeps_dtype: bool) -> EvalRecipe:
    """Put another model into a run's settings.

    One that needs float32 gets it, even if its run computed in bfloat16 with the adapter unmerged.
    """
    changes = {"model": model}
    if needs_float32(model) and not keeps_dtype:
        changes["dtype"] = "float32"
    return recipe.model_copy(update=changes)


def _evaluate(picked: PickedRecipe[EvalRecipe], origin: RunFolder | None = None) -> Metrics:
    """Score the recipe's model. `origin` is the run whose training rows are left out."""
    with (
        checked_inputs(picked.recipe, origin=origin) as (examples, code),
        Terminal() as terminal,
        ExitStack() as stack,
    ):
        for notice in [*picked.warnings, *examples.notices]:
            terminal.warn(notice)
        picked.add_length_limit(examples)
        for line in pick_lines(picked.values, picked.unused_columns):
            terminal.say(line)
        recipe = picked.recipe
        terminal.show_activity("loading the model")
        if recipe.base_url:
            model = _connect_to_provider(recipe, stack)
        else:
            model = _load_model(recipe, examples, terminal, stack)
        terminal.say(f"Evaluating {model.description}: {count(len(examples[EVAL]), 'row')}")
        groups = _roll_out(recipe, model, examples, code, terminal)

    threshold = code.reward_specs[""].pass_threshold(recipe.pass_threshold)
    method = {
        "samples": recipe.samples,
        "temperature": recipe.temperature_in_effect,
        "pass_threshold": threshold,
    }
    return method | examples.overlap | _summarise(groups, recipe.samples, threshold)


def _load_model(
    recipe: EvalRecipe, examples: Examples, terminal: Terminal, stack: ExitStack
) -> _ScoredModel:
    from treadle.domains.language.build import RunSetup
    from treadle.domains.language.multi_policy import plan_models
    from treadle.runtime.system.machine import ProcessRole
    from treadle.runtime.weights import Weights

    plan = plan_models(recipe, examples, terminal.warn)
    loaded = plan.load(ProcessRole(), RunSetup(recipe.seed), terminal.warn, stack)
    terminal.say(loaded.info.describe_compute_paths())
    # The only version has no trained tensors, so the model is sampled as it was loaded.
    weights = Weights(loaded.dtype)
    weights.publish(0, {})
    sampler = loaded.build_sampler(weights)
    return _ScoredModel(sampler, plan.describe(loaded.info), plan.warnings_given)


def _connect_to_provider(recipe: EvalRecipe, stack: ExitStack) -> _ScoredModel:
    from treadle.lm.rollout.provider import RemoteSampler
    from treadle.tasks.provider import Provider

    name = str(recipe.provider_model or recipe.model)
    provider = Provider(str(recipe.base_url), os.getenv("OPENAI_API_KEY"))
    sampler = RemoteSampler(provider, name, recipe.part(PromptSettings))
    stack.enter_context(closing(sampler))
    return _ScoredModel(sampler, f"{name} at {recipe.base_url}")


def _roll_out(
    recipe: EvalRecipe, model: _ScoredModel, examples: Examples, code: UserCode, terminal: Terminal
) -> list[Group]:
    """Sample and score every row, with the same worker as in training."""
    from treadle.lm.metrics.diagnoses import Diagnoses
    from treadle.lm.rollout.worker import LanguageWorker, Split
    from treadle.runtime.rollouts import RolloutManager

    splits = {EVAL: Split.for_evaluation(recipe)}
    worker = LanguageWorker(
        model.sampler, code, splits, seed=recipe.seed, total_steps=0, max_calls=recipe.max_calls
    )
    worker.refresh_weights()
    diagnoses = Diagnoses(
        terminal.warn,
        examples,
        rows_per_step=ROWS_PER_VERDICT,
        is_task=code.is_task,
        already_said=model.warnings_given,
    )
    rows = examples[EVAL]
    rollouts = RolloutManager(
        worker,
        example_of=lambda work: rows[work.row],
        on_progress=terminal.show_activity,
        on_group=diagnoses.observe_group,
    )
    return rollouts.evaluate(EVAL, len(rows), 0, math.inf)


def _summarise(groups: list[Group], samples: int, threshold: float) -> Metrics:
    """Return the mean reward and pass@k, each with its interval over the rows.

    An excluded episode counts as the lowest reward and as no pass, so that losing the hard rows
    raises no score.
    """
    # For each row: its rewards with None for an excluded episode, and how many of them pass.
    rewards: list[list[float | None]] = []
    passes = []
    scored_rows = 0
    for group in groups:
        row = [episode.reward for episode in scored(group) if episode.reward is not None]
        rewards.append([*row, *[None] * (samples - len(row))])
        passes.append(len([reward for reward in row if reward >= threshold]))
        if row:
            scored_rows += 1
    if not scored_rows:
        raise RunFailed("No episode could be scored. See the warnings above.")

    by_row = {
        "reward": [fmean(row) for row in fill_missing_rewards(rewards, lowest_reward(rewards))]
    }
    powers_of_two = [2**power for power in range(samples.bit_length())]
    for k in sorted({samples, *powers_of_two}):
        by_row[f"pass@{k}"] = [pass_at(k, samples, passed) for passed in passes]
    return {
        "rows": len(groups),
        "scored_rows": scored_rows,
        **include_excluded_episodes(metrics(groups), rewards),
        **{key: fmean(values) for key, values in by_row.items()},
        "intervals": {key: interval(values) for key, values in by_row.items()},
    }
