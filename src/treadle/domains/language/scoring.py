"""Samples a language model's replies to some rows, and scores them.

The modules that sample import torch, which is slow. They are imported after the checks of the
settings, the rows and the rewards.
"""

import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from treadle.config.recipe import EvalRecipe
from treadle.console.picks import pick_lines
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.domains.language.held_out import EVAL
from treadle.domains.language.inputs import Examples, checked_inputs
from treadle.domains.language.picking import PickedRecipe
from treadle.domains.language.scored_rows import ScoredRows
from treadle.lm.settings import PromptSettings
from treadle.runtime.groups import Group
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.examples import Example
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


def score_rows(
    picked: PickedRecipe[EvalRecipe],
    origin: RunFolder | None = None,
    check_rows: Callable[[Sequence[Example]], None] | None = None,
) -> ScoredRows:
    """Score the recipe's model.

    `origin` is the run whose training rows are left out. `check_rows` sees the rows before the
    model is loaded.
    """
    with (
        checked_inputs(picked.recipe, origin=origin) as (examples, code),
        Terminal() as terminal,
        ExitStack() as stack,
    ):
        for notice in [*picked.warnings, *examples.notices]:
            terminal.warn(notice)
        if check_rows:
            check_rows(examples[EVAL])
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
    return ScoredRows(recipe, examples[EVAL], groups, threshold, examples.overlap)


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
    weights = Weights.as_loaded(loaded.dtype)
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
