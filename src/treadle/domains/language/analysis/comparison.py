"""Compares two models on the same rows, by the same reward."""

from collections.abc import Mapping
from typing import Any

from treadle.algorithms.estimates import TOLERANCE, estimate, paired_estimate
from treadle.config.files import StrPath
from treadle.config.recipe import EvalRecipe, ProviderSettings
from treadle.domains.language.analysis.errors import varied
from treadle.domains.language.evaluation import Evaluation, plan_evaluation
from treadle.domains.language.scored_rows import ScoredEpisode, ScoredRows
from treadle.domains.language.usage import usage_of
from treadle.errors import UserError
from treadle.lm.model.usage import PROMPT_KEYS, SAMPLING_KEYS
from treadle.runtime.settings import omit, pick
from treadle.tasks.settings import DataSettings, RewardSettings

PROMPT_COLUMN_KEYS = ("prompt_column", "prompt_template")
# These decide which rows are scored, and how. They are the same for both models.
SHARED_KEYS = {
    *DataSettings.model_fields,
    *RewardSettings.model_fields,
    "test_rows_of",
    "pass_threshold",
    "samples",
    "seed",
    "max_calls",
} - {*PROMPT_COLUMN_KEYS}
PROMPTING_KEYS = (*PROMPT_KEYS, *SAMPLING_KEYS, "max_tokens", "max_context", "image_hosts")


def plan_second(model: StrPath, first: EvalRecipe, given: Mapping[str, Any]) -> Evaluation:
    """Plan to score another model on the rows of the one that was scored first.

    A trained model keeps its own prompt. Any other gets the first one's, as at the start of a run.
    """
    # A provider serves only the model that is named first.
    settings = omit(given, ProviderSettings.model_fields) | {"data": first.data}
    if usage_of(model) is None:
        settings |= pick(dict(first), [*PROMPTING_KEYS, *PROMPT_COLUMN_KEYS])
    return plan_evaluation(model, settings, fixed=pick(dict(first), SHARED_KEYS))


def on_common_rows(after: ScoredRows, before: ScoredRows) -> tuple[ScoredRows, ScoredRows]:
    """Leave out each row that one of the models was not scored on, since it trained on that."""
    places = {example.place for example in after.examples}
    places &= {example.place for example in before.examples}
    if not places:
        raise UserError(
            "Each of the rows is a training row of one of the models. Name new rows with --data."
        )
    return after.at_places(places), before.at_places(places)


def comparison(after: ScoredRows, before: ScoredRows, limit: int) -> dict[str, Any]:
    """Return the earlier model's score, the gain over it, and the rows that changed most."""
    pairs = zip(before.row_rewards, after.row_rewards, strict=True)
    gains = [new - old for old, new in pairs]
    by_size = sorted(range(len(gains)), key=lambda row: -abs(gains[row]))
    fixed = [row for row in by_size if gains[row] > TOLERANCE]
    broke = [row for row in by_size if gains[row] < -TOLERANCE]

    def changes(rows: list[int]) -> list[dict[str, Any]]:
        shown = varied([after.episodes[row][0] for row in rows])[:limit]
        return [_change(episode, after, before) for episode in shown]

    return {
        "before": estimate({"": before.row_rewards})._asdict(),
        "before_had_training_rows": "trained_rows" in before.overlap,
        "gain": paired_estimate({"": gains})._asdict(),
        "fixed_rows": len(fixed),
        "broken_rows": len(broke),
        "fixed": changes(fixed),
        "broken": changes(broke),
    }


def _change(episode: ScoredEpisode, after: ScoredRows, before: ScoredRows) -> dict[str, Any]:
    row = episode.row
    return {
        **pick(episode._asdict(), ["row", "place", "prompt", "answer", "reply"]),
        "reward": after.row_rewards[row],
        "reply_before": before.episodes[row][0].reply,
        "reward_before": before.row_rewards[row],
    }
