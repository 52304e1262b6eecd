"""How a run samples its training rows, and what it records beside their tokens."""

from treadle.config.policies import policies_of
from treadle.config.recipe import LanguageRecipe
from treadle.lm.engine.requests import Sampling
from treadle.lm.learner.loss import Objective

# The default number of candidates for a loss that asks for them.
LOSS_CANDIDATES = 8
# The default `top_k` with `top_p`. The learner has to be told of every token that the sampler kept,
# and a nucleus can hold most of the vocabulary.
NUCLEUS_CANDIDATES = 64


def training_sampling(recipe: LanguageRecipe) -> Sampling:
    """Return how the training rows are sampled."""
    if recipe.limits_tokens:
        kept = recipe.top_k or NUCLEUS_CANDIDATES
        return Sampling(recipe.temperature, recipe.top_p, top_k=kept, candidates=kept)
    candidates = recipe.candidates
    if candidates is None:
        are_needed = _a_loss_needs_candidates(recipe) or may_branch(recipe)
        candidates = LOSS_CANDIDATES if are_needed else 0
    return Sampling(recipe.temperature, is_checkable=recipe.verifies, candidates=candidates)


def may_branch(recipe: LanguageRecipe) -> bool:
    """Say whether `widen` may begin a reply with another one's tokens and a candidate.

    Verification accepts only tokens that were drawn.
    """
    return "widen" in recipe.sampling and not recipe.verifies


def _a_loss_needs_candidates(recipe: LanguageRecipe) -> bool:
    recipes = [policy.recipe for policy in policies_of(recipe).values()]
    for own in recipes or [recipe]:
        if isinstance(own, LanguageRecipe) and Objective(own).needs_candidates:
            return True
    return False
