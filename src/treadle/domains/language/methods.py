"""Chooses a recipe's methods, and refuses those that cannot work before any weight is loaded."""

from contextlib import ExitStack

from treadle.config.policies import policies_of
from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.answer_uses import answer_use
from treadle.domains.language.inputs import Examples
from treadle.domains.language.policies import errors_of_policy
from treadle.domains.language.reward_traits import RewardTrial, find_full_marks
from treadle.domains.language.run_length import run_length
from treadle.domains.language.sampling import may_branch
from treadle.errors import RunFailed, UserError, did_you_mean
from treadle.lm.learner.trial import chosen_methods, try_methods
from treadle.lm.presets import NOT_FOR_SFT, PARTS, PRESETS, SEAMS
from treadle.lm.settings import StrategySettings
from treadle.lm.strategies.base import RunContext, Strategy
from treadle.lm.strategies.history import Candidates
from treadle.lm.strategies.tables import choose_strategies
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import TRAIN
from treadle.runtime.settings import as_list
from treadle.tasks.functions import name_of
from treadle.tasks.rewards.calling import ANSWER_NAMES
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import Function

# Selectors are tried on the rows of one task, among this many of the first.
TRIAL_ROWS = 100


def checked_methods(
    recipe: LanguageRecipe, examples: Examples, code: UserCode
) -> tuple[list[Strategy], RunContext]:
    """Check the recipe's methods and its policies', and return its strategies, ready to plan."""
    for name, policy in policies_of(recipe).items():
        if not isinstance(policy.recipe, LanguageRecipe):
            continue  # it is not trained
        with errors_of_policy(name):
            checked_methods(policy.recipe, examples, code)

    names = chosen_methods(recipe, recipe.max_tokens).names
    strategies = choose_strategies(recipe.part(StrategySettings), recipe.method_options)
    names += [strategy.name for strategy in strategies]
    _refuse_unused_options(recipe, names)
    if "scope_rl" in names:
        _check_chain_rewards(recipe, code)
    _refuse_without_rewards(strategies, code)

    run_context = _run_context(recipe, examples, code)
    _try_rewards(recipe, run_context, code)
    for strategy in strategies:
        strategy.run_context = run_context
        strategy.prepare()
    try:
        try_methods(recipe, recipe.max_tokens)
        _try_selectors(strategies, run_context)
    except RunFailed as failure:
        raise UserError(f"{failure}\nThis was in a small trial, before the run.") from None
    return strategies, run_context


def open_added_strategies(recipe: LanguageRecipe, warn: Warn, stack: ExitStack) -> list[Strategy]:
    """Start the experimental strategies that settings of their own turn on. `stack` closes them."""
    entries = extensions("added_strategy")
    # Several settings may turn on the same strategy.
    openers = dict.fromkeys(entries[key] for key in entries if getattr(recipe, key))
    return [open_strategy(recipe, warn, stack) for open_strategy in openers]


def describe_method(recipe: LanguageRecipe) -> str:
    """Return the algorithm's name, and where the run departs from its preset."""
    preset = LanguageRecipe(algorithm=recipe.algorithm)
    keys = [*PARTS, *NOT_FOR_SFT, *PRESETS[recipe.algorithm], "minibatches", "update_epochs"]
    changes = []
    for key in dict.fromkeys(keys):
        value = getattr(recipe, key)
        if value == getattr(preset, key):
            continue
        if key in (*PARTS, *SEAMS):
            value = _names_of(value)
        changes.append(f"{key} {value}")
    for name, options in recipe.method_options.items():
        changes += [f"{name}.{option} {value}" for option, value in options.items()]

    if not changes:
        return recipe.algorithm
    return f"{recipe.algorithm} with {', '.join(changes)}"


def _names_of(functions: Function | list[Function]) -> str:
    names = [name_of(function) for function in as_list(functions)]
    if not names:
        return "nothing"
    return " and ".join(names)


def _refuse_unused_options(recipe: LanguageRecipe, names: list[str]) -> None:
    for name in recipe.method_options:
        if name not in names:
            raise UserError(
                f"method_options: this run has no method '{name}'.{did_you_mean(name, names)} "
                f"It has: {', '.join(names)}."
            )


def _check_chain_rewards(recipe: LanguageRecipe, code: UserCode) -> None:
    """Refuse rewards that cannot score the sub-questions of `scope_rl`."""
    if recipe.pass_threshold is not None and recipe.pass_threshold <= 0:
        raise UserError("scope_rl pays shares of pass_threshold, which must therefore be above 0.")
    for reward_spec in code.reward_specs.values():
        parameters: set[str] = set()
        for reward in reward_spec.rewards:
            parameters.update(code.pool.signatures[reward].names)
        if reward_spec.rewards and parameters.isdisjoint(ANSWER_NAMES):
            raise UserError(
                f"{reward_spec.names[0]} does not take `answer`, so it cannot judge scope_rl's "
                "sub-questions."
            )


def _refuse_without_rewards(strategies: list[Strategy], code: UserCode) -> None:
    has_rewards = any(reward_spec.names != ["none"] for reward_spec in code.reward_specs.values())
    for strategy in strategies:
        if strategy.needs_rewards and not has_rewards:
            raise UserError(
                f"{strategy.name} goes by rewards, and this run has none. Set --reward, or "
                "remove it."
            )


def _run_context(recipe: LanguageRecipe, examples: Examples, code: UserCode) -> RunContext:
    rows = examples.get(TRAIN, [])
    pass_thresholds = {
        task: reward_spec.pass_threshold(recipe.pass_threshold)
        for task, reward_spec in code.reward_specs.items()
    }
    limits = {name: policy.recipe.max_tokens for name, policy in policies_of(recipe).items()}
    return RunContext(
        examples=rows,
        pass_thresholds=pass_thresholds,
        rows_per_step=recipe.prompts_per_step,
        group_size=recipe.group_size,
        temperature=recipe.temperature,
        max_tokens=recipe.max_tokens,
        total_steps=run_length(recipe, examples).steps,
        seed=recipe.seed,
        policies_max_tokens=limits,
        full_marks=find_full_marks(recipe, examples, code),
        may_branch=may_branch(recipe),
    )


def _try_rewards(recipe: LanguageRecipe, run_context: RunContext, code: UserCode) -> None:
    """Tell the strategies of `auto` what each task's rewards are like."""
    imitates_replies = "answers" in recipe.supervise or "trim" in recipe.supervise
    if not (imitates_replies or "widen" in recipe.sampling):
        return
    for task in code.reward_specs:
        trial = RewardTrial(recipe, run_context.examples, code, task)
        if trial.may_compare_replies():
            run_context.comparing_tasks.add(task)
        elif imitates_replies:
            run_context.answer_uses[task] = answer_use(recipe, trial)


def _try_selectors(strategies: list[Strategy], run_context: RunContext) -> None:
    examples = run_context.examples[:TRIAL_ROWS]
    rows = [row for row, example in enumerate(examples) if example.task == examples[0].task]
    for strategy in strategies:
        if strategy.key == "select":
            strategy.weigh(Candidates(run_context.history, rows))
