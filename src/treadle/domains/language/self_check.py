"""Works out from a run's settings and rows how it uses its validation rows."""

import math
from collections.abc import Iterable

from treadle.config.recipe import LanguageRecipe, imitates
from treadle.domains.language.commonest_answers import RARE_SHARE, CommonestAnswer
from treadle.domains.language.held_out import Splits
from treadle.domains.language.run_length import stops_by_itself, validation_interval
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.metrics.stopping import StoppingRule
from treadle.runtime.validated_training import ValidationPlan


def plan_validation(
    recipe: LanguageRecipe,
    examples: Splits,
    full_marks: float,
    commonest: Iterable[CommonestAnswer],
) -> ValidationPlan | None:
    """Return what a run does with its validation rows, if it has any."""
    if VALIDATION not in examples:
        return None
    rows = len(examples[VALIDATION])
    last_measured_step = math.inf
    if imitates(recipe):
        # The loss on rows that have been seen falls without end, as they are learned by heart.
        last_measured_step = len(examples[TRAIN]) / recipe.prompts_per_step
    rare_shares = [answer.share_of_others for answer in commonest if answer.are_others_rare]
    rule = StoppingRule(
        interval=validation_interval(recipe, examples),
        rows_per_step=recipe.prompts_per_step,
        full_marks=full_marks,
        trains_on_rewards=not imitates(recipe),
        row_worth=min(rare_shares, default=RARE_SHARE) / RARE_SHARE,
    )

    asks_for_the_best = bool(recipe.eval_every) or recipe.keep_best not in (None, LAST)
    return ValidationPlan(
        rows,
        rule,
        may_stop=stops_by_itself(recipe, examples),
        chooses_model=not (examples.has_eval_data and asks_for_the_best),
        last_measured_step=last_measured_step,
    )
