"""Chooses a recipe's methods, and refuses those that cannot work before any weight is loaded."""

from contextlib import ExitStack

from treadle.config.policies import policies_of
from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.inputs import Examples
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


def checked_methods(
    recipe: LanguageRecipe, examples: Examples, code: UserCode
) -> tuple[list[Strategy], RunContext]:
    for name, member in policies_of(recipe).items():
        try:
            if isinstance(member.recipe, LanguageRecipe):
                checked_methods(member.recipe, examples, code)
        except UserError as error:
            raise UserError(f"policies.{name}: {error}") from None
    chosen = chosen_methods(recipe, recipe.max_tokens)
    strategies = choose_strategies(recipe.part(StrategySettings), recipe.method_options)
    names = chosen.names + [strategy.name for strategy in strategies]
    for name in recipe.method_options.keys() - set(names):
        raise UserError(
            f"method_options: this run has no method '{name}'.{did_you_mean(name, names)} It has: {', '.join(names)}."
        )
    if "scope_rl" in names:
        _check_chain_rewards(recipe, code)
    for strategy in (
        strategies if all(scorer.names == ["none"] for scorer in code.scorers.values()) else ()
    ):
        if strategy.needs_rewards:
            raise UserError(
                f"{strategy.name} goes by rewards, and this run has none. Set --reward, or remove it."
            )
    thresholds = {
        task: scorer.pass_threshold(recipe.pass_threshold) for task, scorer in code.scorers.items()
    }
    rows = examples.get(TRAIN, [])
    sizes = recipe.prompts_per_step, recipe.group_size, recipe.temperature, recipe.max_tokens
    limits = {name: member.recipe.max_tokens for name, member in policies_of(recipe).items()}
    run_context = RunContext(
        rows, thresholds, *sizes, recipe.length(len(rows))[0], recipe.seed, limits
    )
    for strategy in strategies:
        strategy.run_context = run_context
        strategy.prepare()
    try:
        try_methods(recipe, recipe.max_tokens)
        some = [row for row, own in enumerate(rows[:100]) if own.task == rows[0].task]
        for selector in (strategy for strategy in strategies if strategy.key == "select"):
            selector.weigh(Candidates(run_context.history, some))
    except RunFailed as failure:
        raise UserError(f"{failure}\nThis was in a small trial, before the run.") from None
    return strategies, run_context


def open_added_strategies(recipe: LanguageRecipe, warn: Warn, stack: ExitStack) -> list[Strategy]:
    """Start the experimental strategies that settings of their own turn on. `stack` closes them."""
    entries = extensions("added_strategy")
    openers = dict.fromkeys(entries[key] for key in entries if getattr(recipe, key))
    return [open_strategy(recipe, warn, stack) for open_strategy in openers]


def describe_method(recipe: LanguageRecipe) -> str:
    """The algorithm, and where the run departs from its preset."""
    usual, changes = LanguageRecipe(algorithm=recipe.algorithm), []
    for key in dict.fromkeys(
        [*PARTS, *NOT_FOR_SFT, *PRESETS[recipe.algorithm], "minibatches", "update_epochs"]
    ):
        if (value := getattr(recipe, key)) != getattr(usual, key):
            shown = (
                " and ".join(map(name_of, as_list(value))) or "nothing"
                if key in (*PARTS, *SEAMS)
                else value
            )
            changes.append(f"{key} {shown}")
    changes += [
        f"{name}.{key} {value}"
        for name, own in recipe.method_options.items()
        for key, value in own.items()
    ]
    return f"{recipe.algorithm} with {', '.join(changes)}" if changes else recipe.algorithm


def _check_chain_rewards(recipe: LanguageRecipe, code: UserCode) -> None:
    if recipe.pass_threshold is not None and recipe.pass_threshold <= 0:
        raise UserError("scope_rl pays shares of pass_threshold, which must therefore be above 0.")
    for scorer in code.scorers.values():
        if scorer.rewards and not any(
            {*code.pool.signatures[own].names} & {*ANSWER_NAMES} for own in scorer.rewards
        ):
            raise UserError(
                f"{scorer.names[0]} does not take `answer`, so it cannot judge scope_rl's sub-questions."
            )
