"""Swarms: runs that learn from each other's replies to the same prompts (SAPO)."""

from contextlib import ExitStack, closing

from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.inputs import model_files, model_name
from treadle.lm.strategies.swarm import Swarm
from treadle.remote.swarm import Exchange


def join_swarm(recipe: LanguageRecipe, warn: Warn, stack: ExitStack) -> Swarm:
    """Start to exchange groups with the recipe's peers, until `stack` closes."""
    exchange = stack.enter_context(closing(Exchange(recipe, warn)))
    tokenizer = model_files(model_name(recipe.model)).tokenizer
    uses_logprobs = recipe.correction == "f_tis"
    return Swarm(exchange, tokenizer, recipe.foreign_share, uses_logprobs=uses_logprobs)
