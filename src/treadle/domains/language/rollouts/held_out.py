"""Finds the rows that must not be trained on, so that their episodes can be marked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from treadle.config.files import read_recipe
from treadle.config.recipe import LanguageRecipe
from treadle.config.validation import validate
from treadle.domains.language.inputs import held_out_by_recipe
from treadle.domains.language.picking import with_picks
from treadle.domains.language.rollouts.planning import RolloutPlan
from treadle.domains.language.trained_rows import TrainedRows, run_holding, union
from treadle.domains.language.usage import usage_of
from treadle.errors import UserError
from treadle.runtime.settings import user_path


def held_out_rows(plan: RolloutPlan, models: Sequence[str], notices: list[str]) -> np.ndarray:
    """Return the identities of the rows that the recipe holds out, or any run behind the models."""
    identities = []
    if plan.as_trained:
        with _noting_errors("the recipe", notices):
            recipe = with_picks(plan.as_trained, usage_of(plan.as_trained.model)).recipe
            identities.append(held_out_by_recipe(recipe))

    runs = [plan.run, *(run_holding(user_path(model)) for model in models)]
    for run in {run.path.resolve(): run for run in runs if run}.values():
        record = TrainedRows.read(run) or TrainedRows()
        identities += [record.withheld, record.set_aside.identities]
        with _noting_errors(str(run.path), notices):
            # Its record has the rows that it set aside, so only its `eval_data` is read.
            stored = validate(LanguageRecipe, read_recipe(run.recipe) | {"holdout": 0})
            identities.append(held_out_by_recipe(stored))
    return union(identities)


@contextmanager
def _noting_errors(owner: str, notices: list[str]) -> Iterator[None]:
    """Go on with a warning, since the command may be on other rows than files that are gone."""
    try:
        yield
    except UserError as error:
        notices.append(
            f"The rows that {owner} holds out cannot be read, so they are not marked. {error}"
        )
