"""What the setting `holdout` means for one run: whether it sets rows aside, and what they are for.

Test rows give the summary's figures, unless the user has named others as `eval_data`. Validation
rows choose the model, and decide when the run stops. `set_aside` chooses both.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from treadle.config.recipe import AUTO_HOLDOUT, LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.console.text import count
from treadle.domains.language.held_out import EVAL, IdentifiedRows, Splits
from treadle.domains.language.set_aside import MIN_ROWS, choose, examples_of, leave_out, one_of_each
from treadle.domains.language.trained_rows import SetAside, TrainedRows
from treadle.errors import UserError
from treadle.runtime.groups import VALIDATION
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.examples import Example, ExampleSequence

# It raises a UserError unless the recipe's rewards can score the examples.
CheckScoring = Callable[[LanguageRecipe, Sequence[Example]], None]


def has_eval_data(recipe: LanguageRecipe) -> bool:
    """Say whether the user has named held-out rows, for the run or for any task of its mix."""
    tables = [dict(recipe), *recipe.tasks.values()]
    return any(table.get("eval_data") is not None for table in tables)


def wants_rows_set_aside(recipe: LanguageRecipe) -> bool:
    """Say whether a new run sets rows aside, if it has enough."""
    if recipe.holdout == 0 or not _can_score_its_rows(recipe):
        return False
    has_length = recipe.steps is not None or recipe.epochs is not None
    return not (has_eval_data(recipe) and has_length and recipe.holdout == AUTO_HOLDOUT)


def _can_score_its_rows(recipe: LanguageRecipe) -> bool:
    tasks = tasks_of(recipe).values()
    # Transcripts are not the rows that a task plays.
    if imitates(recipe) and (recipe.tasks or recipe.task or recipe.command):
        return False
    return all(task.task or task.reward not in ([], ["none"]) for task in tasks)


def plan_set_aside(
    recipe: LanguageRecipe,
    training: Sequence[IdentifiedRows],
    unavailable: np.ndarray,
    check_scoring: CheckScoring,
) -> tuple[SetAside, str]:
    """Choose the rows that a new run sets aside. If there are none, also return why."""
    if not training:
        return SetAside(), ""
    about_episodes = training[0].about_episodes
    if about_episodes:
        why = "rows that a model has already solved are no fair test"
        return SetAside(), f"{about_episodes} {_without_rows(recipe, why)}"
    if not wants_rows_set_aside(recipe):
        if recipe.holdout in (0, AUTO_HOLDOUT):
            return SetAside(), ""
        return SetAside(), _without_rows(recipe, "no reward can score this run's own rows")

    wants_test = not has_eval_data(recipe)
    try:
        set_aside = choose(training, recipe.holdout, unavailable, wants_test=wants_test)
        # Transcripts need not have what the reward needs, or a prompt and a reply to tell apart.
        if imitates(recipe) and set_aside.validation:
            for part in (set_aside.test, set_aside.validation):
                for examples in examples_of(training, part).values():
                    check_scoring(recipe, examples)
    except UserError as error:
        if recipe.holdout != AUTO_HOLDOUT or not imitates(recipe):
            raise
        why = "the reward cannot score these transcripts"
        return SetAside(), f"{_without_rows(recipe, why)} {error}"
    if set_aside.validation:
        return set_aside, ""
    why = f"that takes {MIN_ROWS} different ones that the model has not been trained on"
    return set_aside, _without_rows(recipe, why)


def _without_rows(recipe: LanguageRecipe, why: str) -> str:
    consequences = []
    if recipe.steps is None and recipe.epochs is None:
        consequences.append("lasts one epoch")
    if not has_eval_data(recipe):
        consequences.append("cannot tell how well its model does on new rows")
    sentence = f"No rows are set aside, since {why}."
    if not consequences:
        return sentence
    return f"{sentence} So the run {', and '.join(consequences)}."


def take_set_aside(
    training: Sequence[IdentifiedRows], set_aside: SetAside, splits: Splits
) -> dict[str, ExampleSequence]:
    """Take the rows out of the `training` sets, and return them as splits by name."""
    identities = set_aside.identities
    if not len(identities):
        return {}
    given = ExampleSequence.joined(rows.examples for rows in training)
    splits.before_setting_aside = given

    parts = {}
    # A resume may have brought `eval_data`, which then takes the place of the test rows.
    if not splits.has_eval_data:
        for task, examples in examples_of(training, set_aside.test).items():
            parts[task or EVAL] = examples
    test_rows = sum(map(len, parts.values()))
    validation = ExampleSequence.joined(examples_of(training, set_aside.validation).values())
    if validation:
        parts[VALIDATION] = validation

    leave_out(training, identities)
    left_out = len(given) - sum(len(rows.examples) for rows in training)
    splits.about_holdout = _describe(len(given), left_out, test_rows, len(validation))
    return parts


def _describe(given: int, left_out: int, test: int, validation: int) -> str:
    if not left_out:
        return ""
    uses = []
    if test:
        uses.append(f"{test:,} to test the model")
    if validation:
        uses.append(f"{validation:,} to validate it as it trains")
    others = left_out - test - validation
    if others > 0:
        uses.append(f"{others:,} as copies of such rows or for a later stage")
    rows = count(given, "row")
    return f"Set aside {left_out:,} of {rows}: {', '.join(uses)}. --holdout 0 trains on all."


def refuse_settings_without_rows(recipe: LanguageRecipe, splits: Splits) -> None:
    """Refuse the settings that need held-out rows, in a run that has none."""
    if splits.has_eval_data or VALIDATION in splits:
        return
    needs_rows = {
        "eval_every": recipe.eval_every > 0,
        "keep_best": recipe.keep_best not in (None, LAST),
    }
    for key, is_set in needs_rows.items():
        if is_set:
            raise UserError(
                f"{key} needs held-out rows. Set --eval-data. {splits.about_holdout}".strip()
            )


def tasks_with_test_rows(run: RunFolder) -> Mapping[str, np.ndarray]:
    """Return the identities of the test rows that a run has set aside, by their task's name."""
    record = TrainedRows.read(run) or TrainedRows()
    return record.set_aside.test


def keep_only_test_rows(rows: IdentifiedRows, run: str) -> None:
    """Reduce a set to the test rows that a run has set aside from it."""
    tests = tasks_with_test_rows(RunFolder(user_path(run)))
    if not tests:
        raise UserError(f"test_rows_of: {run} is not a run that has set test rows aside.")

    def fit(identities: np.ndarray) -> tuple[float, int]:
        """Rank a task of a mix by how wholly its test rows are in the set."""
        return float(np.isin(identities, rows.identities).mean()), len(identities)

    is_test_row = one_of_each(rows, max(tests.values(), key=fit))
    if not is_test_row.any():
        raise UserError(
            f"None of the test rows that {run} set aside is in {rows.name}. Put back the data that "
            "it was trained with, or name other rows to score with --data."
        )
    rows.leave_out(~is_test_row)
